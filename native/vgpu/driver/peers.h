#pragma once

#include <string>

namespace vgpu {

// If `pointer` stands for another rank's memory, the event's fields that say whose; else null.
// Callers hold the driver's lock.
const std::string* peer_behind(const void* pointer);

}  // namespace vgpu
