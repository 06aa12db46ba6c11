// The transport's own policy on a virtual clock, so that a simulation stripes as a job would.
#pragma once

#include <vector>

#include "../transport/policy.h"

namespace gpupath::flow {

// The bytes that each path takes of one message. Paths begin idle, and keep their rates.
std::vector<double> stripe(std::vector<transport::PathState> paths, size_t message_bytes);

}  // namespace gpupath::flow
