// Kernels are registered, loaded and launched. A launch is checked against the device's limits and recorded.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "standin.hpp"

namespace {

// The names of torch's own kernels, by the address of their host function.
struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> names;
};

// Made on first use, since other libraries register their kernels before this one's globals exist.
Registry& registry() {
  static auto& only = *new Registry;
  return only;
}

const char* name_of(const void* function) {
  if (!standin::is_recording()) return "";
  std::scoped_lock lock(registry().mutex);
  const char* name = registry().names[function];
  return name ? name : "";
}

bool launch(const char* name, dim3 grid, dim3 block, size_t shared_bytes) {
  const unsigned threads = block.x * block.y * block.z;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0 || grid.y > 65535 || grid.z > 65535) return false;
  if (threads == 0 || threads > 1024 || shared_bytes > 227 << 10) return false;
  standin::record({"kernel", name});
  return true;
}

// What `kernel<<<...>>>` hands to the kernel's host function.
thread_local cudaLaunchConfig_t pending;

}  // namespace

extern "C" {

// The runtime's side, which code from nvcc calls.

void** __cudaRegisterFatBinary(void*) { return standin::new_handle<void**>(); }

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  std::scoped_lock lock(registry().mutex);
  registry().names[function] = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pending = {grid, block, shared_bytes, stream, nullptr, 0};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pending.gridDim;
  *block = pending.blockDim;
  *shared_bytes = pending.dynamicSmemBytes;
  *stream = pending.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t shared_bytes,
                             cudaStream_t) {
  const bool valid = launch(name_of(function), grid, block, shared_bytes);
  return valid ? cudaSuccess : standin::fail(cudaErrorInvalidConfiguration);
}

cudaError_t __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* call, const void* function, void** arguments) {
  return cudaLaunchKernel(function, call->gridDim, call->blockDim, arguments, call->dynamicSmemBytes,
                          nullptr);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  // Not the whole struct, whose size differs between CUDA's releases.
  attributes->sharedSizeBytes = 0;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// The driver's side, which Triton and Transformer Engine call. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  standin::record({"load", ""});
  *module = standin::new_handle<CUmodule>();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = 2;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream,
                        void**, void**) {
  const bool valid = launch(reinterpret_cast<const char*>(function), {grid_x, grid_y, grid_z},
                            {block_x, block_y, block_z}, shared_bytes);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                   unsigned block_x, unsigned block_y, unsigned block_z,
                                   unsigned shared_bytes, CUstream stream, void** arguments) {
  return cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream,
                        arguments, nullptr);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* call, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, call->gridDimX, call->gridDimY, call->gridDimZ, call->blockDimX,
                        call->blockDimY, call->blockDimZ, call->sharedMemBytes, nullptr, arguments, extra);
}
}
