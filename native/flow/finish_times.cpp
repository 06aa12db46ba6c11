#include "finish_times.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

#include "sharing.h"

namespace gpupath::flow {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// Flows whose ends differ by less than this share end together, so that rounding adds no events.
constexpr double kTie = 1e-14;

void check(size_t link_count, Paths paths, std::span<const Flow> flows,
           std::span<const LinkChange> changes) {
  require(paths.size() >= flows.size() && paths.size() % flows.size() == 0,
          "every flow needs the same number of paths");
  for (const Flow& flow : flows) {
    require(flow.start_s >= 0 && std::isfinite(flow.start_s), "a flow must start at 0 or later");
    require(flow.bytes >= 0 && std::isfinite(flow.bytes), "a flow's size must be 0 or more");
    require(flow.limit >= 0, "a flow's limit must be 0 or more");
  }
  for (const LinkChange& change : changes) {
    require(change.link >= 0 && std::cmp_less(change.link, link_count),
            "a change names an unknown link");
    require(change.time_s >= 0 && change.capacity >= 0 && std::isfinite(change.capacity),
            "a change's time and capacity must be 0 or more");
  }
}

// The distinct priorities, highest first.
std::vector<int64_t> priorities_of(std::span<const Flow> flows) {
  std::vector<int64_t> priorities;
  for (const Flow& flow : flows) {
    if (std::ranges::count(priorities, flow.priority) == 0) priorities.push_back(flow.priority);
    require(priorities.size() <= kMaxPriorities, "flows may have at most 16 distinct priorities");
  }
  std::ranges::sort(priorities, std::greater{});
  return priorities;
}

class Run {
 public:
  Run(std::span<const double> capacity, Paths paths, std::span<const Flow> flows,
      std::span<const LinkChange> changes)
      : paths_(paths),
        flows_(flows),
        changes_(changes.begin(), changes.end()),
        priorities_(priorities_of(flows)),
        sharing_(capacity, paths, flows.size(), priorities_.size()),
        arrivals_(flows.size()),
        progress_(flows.size()),
        finish_s_(flows.size(), kNever) {
    std::iota(arrivals_.begin(), arrivals_.end(), 0);
    std::ranges::stable_sort(arrivals_, {}, [&](size_t flow) { return flows[flow].start_s; });
    std::ranges::stable_sort(changes_, {}, &LinkChange::time_s);
  }

  std::vector<double> finish() && {
    while (now_s_ != kNever) {
      retire_flows();
      change_links();
      admit_flows();
      for (const size_t flow : sharing_.settle()) repace(flow);
      now_s_ = next_event_s();
    }
    return std::move(finish_s_);
  }

 private:
  // Brought up to date only when the rate changes.
  struct Progress {
    double since_s;
    double bytes_left;
    double rate;
  };

  void retire_flows() {
    std::erase_if(active_, [&](size_t flow) {
      const bool ends = finish_s_[flow] <= now_s_ * (1 + kTie);
      if (ends) sharing_.remove(flow);
      return ends;
    });
  }

  void change_links() {
    const size_t first = next_change_;
    for (; next_change_ < changes_.size(); ++next_change_) {
      const LinkChange& change = changes_[next_change_];
      if (change.time_s > now_s_) break;
      sharing_.set_capacity(change.link, change.capacity);
    }
    if (next_change_ == first) return;
    for (const size_t flow : active_) {
      if (route(flow) == sharing_.path(flow)) continue;
      sharing_.remove(flow);
      place(flow);
    }
  }

  void admit_flows() {
    for (; next_arrival_ < arrivals_.size(); ++next_arrival_) {
      const size_t flow = arrivals_[next_arrival_];
      if (flows_[flow].start_s > now_s_) break;
      progress_[flow] = {now_s_, flows_[flow].bytes, 0};
      active_.push_back(flow);
      place(flow);
    }
  }

  void place(size_t flow) {
    const auto priority = std::ranges::find(priorities_, flows_[flow].priority);
    sharing_.add(flow, route(flow), priority - priorities_.begin(), flows_[flow].limit);
  }

  // Only the flows of a failed path move, as under resilient hashing.
  [[nodiscard]] size_t route(size_t flow) const {
    const size_t count = paths_.size() / flows_.size();
    const uint64_t hash = flows_[flow].hash;
    const size_t hashed = flow * count + hash % count;
    if (is_up(hashed)) return hashed;
    std::vector<size_t> others;
    for (size_t path = flow * count; path < (flow + 1) * count; ++path) {
      if (is_up(path)) others.push_back(path);
    }
    return others.empty() ? hashed : others[hash / count % others.size()];
  }

  [[nodiscard]] bool is_up(size_t path) const {
    return std::ranges::all_of(
        paths_.hops(path), [&](size_t hop) { return sharing_.capacity(paths_.links[hop]) > 0; });
  }

  void repace(size_t flow) {
    const Progress before = progress_[flow];
    const double bytes_left = before.bytes_left - before.rate * (now_s_ - before.since_s);
    const double rate = sharing_.rate(flow);
    progress_[flow] = {now_s_, bytes_left, rate};
    finish_s_[flow] = bytes_left > 0 ? now_s_ + bytes_left / rate : now_s_;
  }

  [[nodiscard]] double next_event_s() const {
    double time_s = kNever;
    if (next_arrival_ < arrivals_.size()) time_s = flows_[arrivals_[next_arrival_]].start_s;
    if (next_change_ < changes_.size()) time_s = std::min(time_s, changes_[next_change_].time_s);
    for (const size_t flow : active_) time_s = std::min(time_s, finish_s_[flow]);
    return time_s;
  }

  Paths paths_;
  std::span<const Flow> flows_;
  std::vector<LinkChange> changes_;  // By time.
  std::vector<int64_t> priorities_;
  Sharing sharing_;
  std::vector<size_t> arrivals_;  // Flows, by start.
  std::vector<size_t> active_;
  std::vector<Progress> progress_;
  std::vector<double> finish_s_;  // For an active flow, if its rate holds.
  size_t next_arrival_ = 0;
  size_t next_change_ = 0;
  double now_s_ = 0;
};

}  // namespace

std::vector<double> finish_times(std::span<const double> capacity, Paths paths,
                                 std::span<const Flow> flows, std::span<const LinkChange> changes) {
  if (flows.empty()) return {};
  check_network(capacity, paths);
  check(capacity.size(), paths, flows, changes);
  return Run(capacity, paths, flows, changes).finish();
}

}  // namespace gpupath::flow
