// Copies and fills. All are recorded; the small ones happen, and with real memory all do.
#include <cstring>

#include "../control.h"
#include "../json.h"
#include "device.h"
#include "memory.h"
#include "peers.h"
#include "recorder.h"
#include "streams.h"

namespace vgpu {
namespace {

constexpr size_t kUnobservedLimitBytes = size_t{256} << 10;
// A pageable copy to the GPU returns at once if it fits the driver's staging buffer.
constexpr size_t kStagingBytes = size_t{1} << 20;

bool is_real(size_t bytes) {
  if (sheet().has_real_memory) return true;
  const GpupathObserver* observer = gpupath_observer();
  return bytes <= (observer != nullptr ? observer->real_copy_limit_bytes() : kUnobservedLimitBytes);
}

}  // namespace

VGPU_API Status cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  if (bytes == 0) return CUDA_SUCCESS;
  const auto lock = lock_driver();
  const MemoryType source = memory_type(from);
  const MemoryType target = memory_type(to);
  const bool from_device = source == CU_MEMORYTYPE_DEVICE;
  const bool to_device = target == CU_MEMORYTYPE_DEVICE;
  const bool on_host = !from_device && !to_device;
  if (on_host || is_real(bytes)) std::memmove(to, from, bytes);
  if (on_host) return CUDA_SUCCESS;

  const std::string* pulled_from = peer_behind(from);
  if (const std::string* peer = pulled_from != nullptr ? pulled_from : peer_behind(to)) {
    const std::string fields = json::fields(json::Raw{*peer}, pulled_from != nullptr, bytes);
    gpupath_submit(stream, "peer_copy", fields.c_str());
    return CUDA_SUCCESS;
  }
  const char* direction = !to_device ? "to_host" : from_device ? "on_device" : "to_device";
  const bool is_pageable = source == kPageable || target == kPageable;
  gpupath_submit(stream, "copy", json::fields(direction, bytes, is_pageable).c_str());
  const bool blocks = is_pageable && (from_device || bytes > kStagingBytes);
  return blocks ? cuStreamSynchronize(stream) : CUDA_SUCCESS;
}

VGPU_API Status cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
  if (bytes == 0) return CUDA_SUCCESS;
  if (is_real(bytes)) std::memset(to, value, bytes);
  gpupath_submit(stream, "memset", json::fields(bytes).c_str());
  return CUDA_SUCCESS;
}

}  // namespace vgpu
