// Flows that start, share links and finish over time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "paths.h"

namespace gpupath::flow {

constexpr size_t kMaxPriorities = 16;  // Distinct ones, in one run.

struct Flow {
  double start_s;
  double bytes;
  double limit;
  int64_t priority;
  uint64_t hash;  // Picks among its equal-cost paths.
};

struct LinkChange {
  double time_s;
  int64_t link;
  double capacity;  // 0 is a failure.
};

// When each flow ends; infinity if it never does.
//
// Every flow has the same number k of equal-cost paths: flow f owns paths f * k to f * k + k - 1.
// It takes the one that its hash names. While a link of that one is down it takes another, and
// with none left it waits.
std::vector<double> finish_times(std::span<const double> capacity, Paths paths,
                                 std::span<const Flow> flows, std::span<const LinkChange> changes);

}  // namespace gpupath::flow
