// Loads the plugin that NCCL_PROFILER_PLUGIN names, and reports to it as NCCL would, through
// version 5 of the interface: groups, operations and their kernels' channels.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "nccl.h"

namespace vgpu {

// `ranks` are its members' global ranks.
void profile_communicator(const Communicator& communicator, const std::vector<int>& ranks);
// Queue the event of one NCCL kernel, which runs `calls`.
void submit_kernel(std::span<const Call> calls, const char* tag, const std::string& fields);

}  // namespace vgpu
