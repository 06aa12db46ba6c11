#pragma once

#include <cstdint>

namespace vgpu {

// Whether this thread is inside code that is no part of a step, such as an import or a compiler.
bool is_python_set_aside();
uint64_t python_calls_of_thread();

}  // namespace vgpu
