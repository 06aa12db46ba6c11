// Max-min fair rates that are kept up to date while flows come and go.
#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <queue>
#include <span>
#include <tuple>
#include <vector>

#include "paths.h"

namespace gpupath::flow {

// Every link has a level, and a flow runs at the lowest level on its path. The rates are max-min
// fair when each link is either exactly full at its level, or not overfull and without one. A
// change breaks that on a few links. Those are levelled anew, lowest first, and pass the work on
// only through the flows whose rates move; so an event costs what it changes, not what exists.
class Sharing {
 public:
  // Class 0 goes first, and each later one gets what is left. `paths` is borrowed.
  Sharing(std::span<const double> capacity, Paths paths, size_t flows, size_t classes);

  void add(size_t flow, size_t path, size_t priority_class, double limit);
  void remove(size_t flow);
  void set_capacity(size_t link, double capacity);

  // Brings all rates up to date, and returns the flows that were added or have changed rate.
  std::vector<size_t> settle();

  [[nodiscard]] double rate(size_t flow) const { return flows_[flow].rate; }
  [[nodiscard]] size_t path(size_t flow) const { return flows_[flow].path; }
  [[nodiscard]] double capacity(size_t link) const { return capacity_[link]; }

 private:
  static constexpr double kNoLevel = std::numeric_limits<double>::infinity();
  static constexpr size_t kNoLane = std::numeric_limits<size_t>::max();

  struct Bound {
    double rate;
    size_t lane;  // kNoLane if it is the flow's own limit.
  };
  struct Flow {
    double rate = 0;
    size_t bottleneck = kNoLane;
    size_t path = 0;
    size_t priority_class = 0;
    double limit = 0;
    bool changed = false;
  };
  struct Member {
    size_t flow;
    double weight;
  };
  // One class's part of one link.
  struct Lane {
    double level = kNoLevel;
    double used = 0;
    bool queued = false;
    std::vector<Member> members;
  };
  using Task = std::tuple<size_t, double, size_t>;  // Class, expected level, lane.

  [[nodiscard]] size_t lane_of(const Flow& flow, size_t hop) const;
  [[nodiscard]] double room(size_t lane) const;
  [[nodiscard]] Bound bound_without(const Flow& flow, size_t lane) const;
  [[nodiscard]] double find_level(size_t lane) const;
  void relevel(size_t lane);
  void set_rate(size_t flow, double rate);
  void note_change(size_t flow);
  void check_from(size_t lane);
  void enqueue(size_t lane);

  std::vector<double> capacity_;
  Paths paths_;
  std::vector<Flow> flows_;
  std::vector<Lane> lanes_;  // All links of class 0, then of class 1, and so on.
  std::priority_queue<Task, std::vector<Task>, std::greater<>> tasks_;
  std::vector<Bound> bounds_;  // Of the members of the lane being levelled.
  std::vector<size_t> changed_;
};

}  // namespace gpupath::flow
