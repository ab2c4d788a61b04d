// A stand-in for CUDA's driver and runtime, cuBLAS, cuDNN and NCCL, which claims to be an H100 and runs no
// kernel. It is preloaded, so that torch's CUDA build does all of its host work: it checks arguments,
// allocates, compiles and launches. This header has what the stand-in's files share.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string_view>

// The headers of CUDA's narrow floats need one that torch's wheels lack. Only pointers to them are used, so
// those headers are marked as read. This file must therefore come before cuBLAS's and NCCL's.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
struct __half;
struct __nv_bfloat16;

namespace standin {

// One thing that the device was asked to do. events.py reads these and explains the fields.
struct Event {
  std::string_view kind;
  std::string_view name;
  size_t bytes = 0;
  size_t flops = 0;
  size_t accumulated_bytes = 0;
};

bool is_recording();
void record(const Event& event);

// Also notes that `stream` ends with it, so that a later wait for the stream is recorded as a join.
void record_collective(const char* name, size_t bytes, cudaStream_t stream);

// Returns `error`, and keeps it for this thread's next cudaGetLastError.
cudaError_t fail(cudaError_t error);

bool is_on_device(const void* address);

// NVIDIA's libraries hand out opaque pointers. Ours are distinct, not null, and point at nothing.
void* next_handle();

template <class Handle>
Handle new_handle() {
  return static_cast<Handle>(next_handle());
}

// An H100 with 80 GB, as CUDA reports it.
constexpr size_t kDeviceBytes = size_t{81079} << 20;

}  // namespace standin
