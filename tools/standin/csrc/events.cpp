// The log of what the device was asked to do, which Python switches on and reads.
#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "standin.hpp"

namespace {

std::atomic<bool> recording;
std::mutex mutex;
std::string lines;

// The collective that a stream ends with, or that one of CUDA's events stands for.
std::mutex ends_mutex;
std::unordered_map<const void*, standin::Event> ends;

}  // namespace

bool standin::is_recording() { return recording; }

void standin::record(const Event& event) {
  if (!recording) return;
  std::scoped_lock lock(mutex);
  lines.append(event.kind).append("\t").append(event.name);
  for (size_t count : {event.bytes, event.flops, event.accumulated_bytes}) {
    lines.append("\t").append(std::to_string(count));
  }
  lines.append("\n");
}

void standin::record_collective(const char* name, size_t bytes, cudaStream_t stream) {
  record({"collective", name, bytes});
  std::scoped_lock lock(ends_mutex);
  ends[stream] = {"join", name, bytes};
}

extern "C" {

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::scoped_lock lock(ends_mutex);
  ends.erase(event);
  if (const auto end = ends.find(stream); end != ends.end()) ends.emplace(event, end->second);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) {
  std::scoped_lock lock(ends_mutex);
  if (const auto end = ends.extract(event)) standin::record(end.mapped());
  return cudaSuccess;
}

void standin_set_recording(bool on) { recording = on; }

// The events since the last call, one a line. The text is valid until this thread calls again.
const char* standin_take_events() {
  thread_local std::string taken;
  std::scoped_lock lock(mutex);
  taken = std::exchange(lines, {});
  return taken.c_str();
}
}
