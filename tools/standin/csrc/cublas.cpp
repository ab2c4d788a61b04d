// A GEMM is checked against the rules that cuBLAS's manual gives for Hopper, and recorded with its work.
#include "standin.hpp"
// Only now, as that header explains.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string>

namespace {

// Column-major, as cuBLAS has it.
struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
  int64_t leading;
  int32_t batches = 1;
};

struct Operation {
  cublasOperation_t a = CUBLAS_OP_N, b = CUBLAS_OP_N;
  int8_t sums_fast = 0;  // in fewer bits, which only FP8 can
};

bool is_fp8(cudaDataType type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }

size_t width(cudaDataType type) {
  if (is_fp8(type)) return 1;
  return type == CUDA_R_16BF || type == CUDA_R_16F ? 2 : 4;
}

size_t bytes(const Layout& matrix) {
  return matrix.rows * matrix.columns * matrix.batches * width(matrix.type);
}

// D = op(A) op(B) + beta C
struct Gemm {
  Operation operation;
  Layout a, b, c, d;

  uint64_t depth() const { return operation.a == CUBLAS_OP_N ? a.columns : a.rows; }

  // Why cuBLAS would refuse it, or null.
  const char* fault() const {
    const bool plain_b = operation.b == CUBLAS_OP_N;
    if ((operation.a == CUBLAS_OP_N ? a.rows : a.columns) != d.rows ||
        (plain_b ? b.columns : b.rows) != d.columns || (plain_b ? b.rows : b.columns) != depth() ||
        c.rows != d.rows || c.columns != d.columns) {
      return "the shapes do not agree";
    }
    for (const Layout& matrix : {a, b, c, d}) {
      if (matrix.leading < static_cast<int64_t>(matrix.rows)) return "a leading dimension is too short";
      if (is_fp8(a.type) && matrix.leading * width(matrix.type) % 16) return "FP8 needs 16-byte columns";
    }
    if (!is_fp8(a.type) || !is_fp8(b.type)) return a.type == b.type ? nullptr : "A and B differ in type";
    if (operation.a != CUBLAS_OP_T || !plain_b) return "FP8 needs A transposed and B not";
    if (a.type == CUDA_R_8F_E5M2 && b.type == CUDA_R_8F_E5M2) return "A and B cannot both be E5M2";
    return is_fp8(d.type) || c.type == d.type ? nullptr : "C and D differ in type";
  }

  cublasStatus_t run(const void* beta, std::initializer_list<const void*> matrices) const {
    const char* why = fault();
    for (const void* matrix : matrices) {
      if (!standin::is_on_device(matrix)) why = "a matrix is not on the device";
    }
    if (why) {
      std::fprintf(stderr, "stand-in: cuBLAS refuses a GEMM: %s\n", why);
      return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (!standin::is_recording()) return CUBLAS_STATUS_SUCCESS;
    const bool accumulates = standin::is_on_device(beta) || *static_cast<const float*>(beta) != 0;
    const std::string type = width(a.type) == 1 ? "fp8" : width(a.type) == 2 ? "bf16" : "fp32";
    const std::string name = type + " " + std::to_string(d.rows) + "x" + std::to_string(d.columns) + "x" +
                             std::to_string(depth()) + (accumulates ? " accumulating" : "") +
                             (is_fp8(a.type) && operation.sums_fast ? " fast" : "");
    standin::record({"gemm", name, bytes(a) + bytes(b) + bytes(d) + (accumulates ? bytes(c) : 0),
                     2 * d.rows * d.columns * depth() * d.batches, accumulates ? bytes(c) + bytes(d) : 0});
    return CUBLAS_STATUS_SUCCESS;
  }
};

Layout stored(cudaDataType type, cublasOperation_t operation, uint64_t rows, uint64_t columns, int leading,
              int batches) {
  if (operation == CUBLAS_OP_N) return {type, rows, columns, leading, batches};
  return {type, columns, rows, leading, batches};
}

Layout& layout(cublasLtMatrixLayout_t handle) { return *reinterpret_cast<Layout*>(handle); }
Operation& operation(cublasLtMatmulDesc_t handle) { return *reinterpret_cast<Operation*>(handle); }

template <class Value>
cublasStatus_t set(Value& target, const void* value, size_t size) {
  if (size != sizeof target) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&target, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Value>
cublasStatus_t give(Value* out, Value value) {
  *out = value;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return give(handle, standin::new_handle<cublasHandle_t>());
}

cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) {
  return give(mode, CUBLAS_DEFAULT_MATH);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t op_a, cublasOperation_t op_b,
                                          int m, int n, int k, const void*, const void* a,
                                          cudaDataType a_type, int lda, long long, const void* b,
                                          cudaDataType b_type, int ldb, long long, const void* beta, void* c,
                                          cudaDataType c_type, int ldc, long long, int batches,
                                          cublasComputeType_t, cublasGemmAlgo_t) {
  const Layout result = stored(c_type, CUBLAS_OP_N, m, n, ldc, batches);
  const Layout left = stored(a_type, op_a, m, k, lda, batches),
               right = stored(b_type, op_b, k, n, ldb, batches);
  return Gemm{{op_a, op_b}, left, right, result, result}.run(beta, {a, b, c});
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                            const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute, cublasGemmAlgo_t how) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
                                    beta, c, c_type, ldc, 0, 1, compute, how);
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a,
                                         cublasOperation_t op_b, int m, int n, int k, const float* alpha,
                                         const float* a, int lda, long long, const float* b, int ldb,
                                         long long, const float* beta, float* c, int ldc, long long,
                                         int batches) {
  return cublasGemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, a, CUDA_R_32F, lda, 0, b, CUDA_R_32F,
                                    ldb, 0, beta, c, CUDA_R_32F, ldc, 0, batches, CUBLAS_COMPUTE_32F,
                                    CUBLAS_GEMM_DEFAULT);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                           int n, int k, const float* alpha, const float* a, int lda, const float* b, int ldb,
                           const float* beta, float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0,
                                   1);
}

// Linear attention solves triangular systems.
cublasStatus_t cublasStrsm(cublasHandle_t, cublasSideMode_t, cublasFillMode_t, cublasOperation_t,
                           cublasDiagType_t, int, int, const float*, const float*, int, float*, int) {
  standin::record({"kernel", "trsm"});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasStrsmBatched(cublasHandle_t, cublasSideMode_t, cublasFillMode_t, cublasOperation_t,
                                  cublasDiagType_t, int, int, const float*, const float* const[], int,
                                  float* const[], int, int) {
  standin::record({"kernel", "trsm"});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return give(handle, standin::new_handle<cublasLtHandle_t>());
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return give(preference, standin::new_handle<cublasLtMatmulPreference_t>());
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* handle, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return give(handle, reinterpret_cast<cublasLtMatrixLayout_t>(new Layout{type, rows, columns, leading}));
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t which, const void* value,
                                                size_t size) {
  if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return set(layout(handle).batches, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  delete &layout(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* handle, cublasComputeType_t, cudaDataType_t) {
  return give(handle, reinterpret_cast<cublasLtMatmulDesc_t>(new Operation));
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t which, const void* value,
                                              size_t size) {
  if (which == CUBLASLT_MATMUL_DESC_TRANSA) return set(operation(handle).a, value, size);
  if (which == CUBLASLT_MATMUL_DESC_TRANSB) return set(operation(handle).b, value, size);
  if (which == CUBLASLT_MATMUL_DESC_FAST_ACCUM) return set(operation(handle).sums_fast, value, size);
  if (which == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER || which == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) {
    const void* scale = nullptr;
    const cublasStatus_t status = set(scale, value, size);
    return scale && !standin::is_on_device(scale) ? CUBLAS_STATUS_INVALID_VALUE : status;
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  delete &operation(handle);
  return CUBLAS_STATUS_SUCCESS;
}

// Whether cuBLAS has an algorithm for a GEMM that keeps the rules is not known here, so it always has one.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* found) {
  results[0] = {};
  return give(found, 1);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t handle, const void*, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void*, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*, void*, size_t,
                              cudaStream_t) {
  const Gemm gemm{operation(handle), layout(a_layout), layout(b_layout), layout(c_layout), layout(d_layout)};
  return gemm.run(beta, {a, b, d});
}
}
