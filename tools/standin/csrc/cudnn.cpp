// cuDNN's graph interface, which Transformer Engine's attention uses. Every graph gets one engine that needs
// no workspace, so only the checks in Transformer Engine and in cuDNN's front end are made.
#include <cudnn.h>

#include <cstdint>

#include "standin.hpp"

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = standin::new_handle<cudnnHandle_t>();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) {
  *stream = nullptr;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = standin::next_handle();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t which,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count,
                                       void* values) {
  const bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
  const bool is_one = which == CUDNN_ATTR_ENGINEHEUR_RESULTS || which == CUDNN_ATTR_ENGINECFG_ENGINE;
  if (count) *count = is_number || is_one;
  if (room > 0 && type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
  if (room > 0 && type == CUDNN_TYPE_INT64) {
    *static_cast<int64_t*>(values) = which == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  standin::record({"kernel", "cudnn"});
  return CUDNN_STATUS_SUCCESS;
}
}
