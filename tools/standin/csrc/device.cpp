// What the device says of itself, and its streams, events and errors.
#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "standin.hpp"

using standin::new_handle;

namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;
std::atomic<cudaError_t> lasting_error = cudaSuccess;

// The H100 SXM of NVIDIA's data sheet, and compute capability 9.0 of the CUDA programming guide.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return 9;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return 1024;
    case cudaDevAttrMaxBlockDimZ:
      return 64;
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 64 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 228 << 10;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    case cudaDevAttrClockRate:
      return 1'980'000;
    case cudaDevAttrMemoryClockRate:
      return 2'619'000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    default:
      return 0;
  }
}

int device_count() {
  const char* count = std::getenv("STANDIN_GPUS");
  return count ? std::atoi(count) : 1;
}

template <class Value>
cudaError_t give(Value* out, Value value) {
  *out = value;
  return cudaSuccess;
}

cudaError_t wait_for(const char* what) {
  standin::record({"wait", what});
  return lasting_error;
}

}  // namespace

cudaError_t standin::fail(cudaError_t error) { return last_error = error; }

void* standin::next_handle() {
  static std::atomic<uintptr_t> next = 1 << 20;
  return reinterpret_cast<void*>(next += 64);
}

extern "C" {

// As after a kernel's bad address: every later launch and wait of the process fails. Tests plant this.
void standin_kill_context() { lasting_error = cudaErrorIllegalAddress; }

cudaError_t cudaGetLastError() {
  return lasting_error ? lasting_error.load() : std::exchange(last_error, cudaSuccess);
}
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, device_count()); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }

cudaError_t cudaSetDevice(int device) {
  return device < device_count() ? give(&current_device, device) : standin::fail(cudaErrorInvalidDevice);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return give(value, attribute(which));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  *gpu = {};
  std::snprintf(gpu->name, sizeof gpu->name, "NVIDIA H100 80GB HBM3 (stand-in)");
  gpu->totalGlobalMem = standin::kDeviceBytes;
  gpu->major = attribute(cudaDevAttrComputeCapabilityMajor);
  gpu->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  gpu->warpSize = attribute(cudaDevAttrWarpSize);
  gpu->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  gpu->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  gpu->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  gpu->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  gpu->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  gpu->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  gpu->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  gpu->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  gpu->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  gpu->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; ++axis) {
    gpu->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    gpu->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int room, int device) {
  std::snprintf(text, room, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return give(stream, new_handle<cudaStream_t>()); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return give(event, new_handle<cudaEvent_t>()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

// Autotuners repeat a kernel until a time is up, so a long time keeps them short.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return give(milliseconds, 50.0f);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaDeviceSynchronize() { return wait_for("device"); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for("stream"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for("event"); }

// Triton, Transformer Engine and torch's compiled code call the driver directly.

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// NVRTC asks for the driver's private cache of compiled kernels, and does without.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static const auto only = new_handle<CUcontext>();
  *context = only;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream, CUcontext* context) { return cuCtxGetCurrent(context); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "invalid argument";
  return CUDA_SUCCESS;
}
}
