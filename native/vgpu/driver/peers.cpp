// Ranges of device memory that stand for other ranks' symmetric memory.
#include "peers.h"

#include <map>

#include "../driver_api.h"
#include "recorder.h"

namespace vgpu {
namespace {

struct Window {
  size_t bytes;
  std::string peer;
};

std::map<const char*, Window>& windows() {
  static auto* instance = new std::map<const char*, Window>;
  return *instance;
}

}  // namespace

const std::string* peer_behind(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  auto after = windows().upper_bound(address);
  if (after == windows().begin()) return nullptr;
  const auto& [start, window] = *--after;
  return address < start + window.bytes ? &window.peer : nullptr;
}

VGPU_API void gpupath_open_window(const char* start, size_t bytes, const char* peer) {
  const auto lock = lock_driver();
  windows()[start] = {bytes, peer};
}

VGPU_API void gpupath_close_window(const char* start) {
  const auto lock = lock_driver();
  windows().erase(start);
}

}  // namespace vgpu
