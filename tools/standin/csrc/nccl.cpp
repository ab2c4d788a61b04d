// Collectives are recorded, and nothing passes between the processes.
#include "standin.hpp"
// Only now, as that header explains.
#include <nccl.h>

namespace {

ncclResult_t collective(const char* name, size_t count, ncclDataType_t type, cudaStream_t stream) {
  size_t width = 1;
  if (type == ncclFloat16 || type == ncclBfloat16) width = 2;
  if (type == ncclFloat32 || type == ncclInt32 || type == ncclUint32) width = 4;
  if (type == ncclFloat64 || type == ncclInt64 || type == ncclUint64) width = 8;
  standin::record_collective(name, count * width, stream);
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int, ncclUniqueId, int) {
  *communicator = standin::new_handle<ncclComm_t>();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int, ncclUniqueId, int, ncclConfig_t*) {
  return ncclCommInitRank(communicator, 0, {}, 0);
}

ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t* communicator, ncclConfig_t*) {
  return ncclCommInitRank(communicator, 0, {}, 0);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t,
                           cudaStream_t stream) {
  return collective("all-reduce", count, type, stream);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t,
                               cudaStream_t stream) {
  return collective("reduce-scatter", count, type, stream);
}

ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t,
                           cudaStream_t stream) {
  return collective("all-gather", count, type, stream);
}

ncclResult_t ncclBcast(void*, size_t count, ncclDataType_t type, int, ncclComm_t, cudaStream_t stream) {
  return collective("broadcast", count, type, stream);
}

ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int, ncclComm_t, cudaStream_t stream) {
  return collective("send", count, type, stream);
}

ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int, ncclComm_t, cudaStream_t stream) {
  return collective("receive", count, type, stream);
}
}
