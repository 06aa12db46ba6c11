// Max-min fair rates for flows that share links.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace gpupath::flow {

// Path p crosses links[offsets[p]] to links[offsets[p + 1] - 1]. A flow of rate r on it takes
// r * weights[i] of links[i], so one path can stand for all the hops of a ring.
struct Paths {
  std::span<const int64_t> offsets;
  std::span<const int64_t> links;
  std::span<const double> weights;

  [[nodiscard]] size_t size() const { return offsets.size() - 1; }

  // Throws std::invalid_argument unless the arrays agree and stay within `link_count` links.
  void check(size_t link_count) const;
};

struct Demand {
  int64_t path;
  double limit;      // The flow takes no more, even if its links have room. May be infinite.
  int64_t priority;  // A lower class gets only what the higher ones leave.
};

// Throws std::invalid_argument with `message` unless `holds`.
void require(bool holds, const char* message);

// Keeps its work space between calls, so that a call costs only the links that its flows cross.
class FairShare {
 public:
  // Both are borrowed. `capacity` may change between calls.
  FairShare(std::span<const double> capacity, Paths paths);

  // The rate of each demand. They must come highest priority first.
  const std::vector<double>& solve(std::span<const Demand> demands);

 private:
  struct Link {
    double room = 0;
    double weight = 0;  // Of the flows whose rates still rise.
    uint32_t rising = 0;
    uint32_t first_flow = 0;  // Its flows are flows_by_link_[first_flow] up to [end_flow].
    uint32_t end_flow = 0;
    uint64_t solve_seen = 0;

    // The common rate at which its rising flows would fill it.
    [[nodiscard]] double level() const { return room > 0 ? room / weight : 0; }
  };
  using Level = std::pair<double, uint32_t>;

  void index_class(std::span<const Demand> demands, uint32_t begin, uint32_t end);
  void fill_class(std::span<const Demand> demands);
  void settle(uint32_t flow, int64_t path, double rate);

  std::span<const double> capacity_;
  Paths paths_;
  uint64_t solves_ = 0;
  std::vector<Link> links_;
  std::vector<uint32_t> used_links_;
  std::vector<uint32_t> flows_by_link_;
  std::vector<Level> link_levels_;  // A heap, lowest first.
  std::vector<Level> flow_limits_;  // Sorted, lowest last.
  std::vector<double> rates_;
};

}  // namespace gpupath::flow
