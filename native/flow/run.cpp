#include "run.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

namespace gpupath::flow {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// Flows that end within this share of a step end together, so that rounding adds no events.
constexpr double kTie = 1e-12;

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

class Run {
 public:
  Run(std::span<const double> capacity, Paths paths, std::span<const Flow> flows,
      std::span<const LinkChange> changes)
      : capacity_(capacity.begin(), capacity.end()),
        paths_(paths),
        flows_(flows),
        changes_(changes.begin(), changes.end()),
        fair_share_(capacity_, paths),
        arrivals_(flows.size()),
        finish_s_(flows.size(), kNever) {
    std::iota(arrivals_.begin(), arrivals_.end(), 0);
    std::ranges::stable_sort(arrivals_, {}, [&](size_t flow) { return flows[flow].start_s; });
    std::ranges::stable_sort(changes_, {}, &LinkChange::time_s);
  }

  std::vector<double> finish() && {
    do {
      change_links();
      admit_flows();
    } while (advance());
    return std::move(finish_s_);
  }

 private:
  struct Progress {
    size_t flow;
    double bytes_left;
  };

  [[nodiscard]] bool is_up(int64_t path) const {
    for (int64_t hop = paths_.offsets[path]; hop < paths_.offsets[path + 1]; ++hop) {
      if (capacity_[paths_.links[hop]] == 0) return false;
    }
    return true;
  }

  // Only the flows of a failed path move, as under resilient hashing.
  [[nodiscard]] int64_t route(size_t flow) const {
    const uint64_t count = paths_.size() / flows_.size();
    const uint64_t hash = flows_[flow].hash;
    const auto path = [&](uint64_t choice) { return static_cast<int64_t>(flow * count + choice); };
    if (is_up(path(hash % count))) return path(hash % count);
    std::vector<int64_t> others;
    for (uint64_t choice = 0; choice < count; ++choice) {
      if (is_up(path(choice))) others.push_back(path(choice));
    }
    return others.empty() ? path(hash % count) : others[hash / count % others.size()];
  }

  void change_links() {
    const size_t first = next_change_;
    for (; next_change_ < changes_.size(); ++next_change_) {
      const LinkChange& change = changes_[next_change_];
      if (change.time_s > now_s_) break;
      capacity_[change.link] = change.capacity;
    }
    if (next_change_ == first) return;
    for (size_t i = 0; i < active_.size(); ++i) demands_[i].path = route(active_[i].flow);
  }

  void admit_flows() {
    for (; next_arrival_ < arrivals_.size(); ++next_arrival_) {
      const size_t id = arrivals_[next_arrival_];
      const Flow& flow = flows_[id];
      if (flow.start_s > now_s_) break;
      const auto place =
          std::ranges::upper_bound(demands_, flow.priority, std::greater{}, &Demand::priority);
      active_.insert(active_.begin() + (place - demands_.begin()), {id, flow.bytes});
      demands_.insert(place, {route(id), flow.limit, flow.priority});
    }
  }

  [[nodiscard]] double next_outside_event_s() const {
    double time_s = kNever;
    if (next_arrival_ < arrivals_.size()) time_s = flows_[arrivals_[next_arrival_]].start_s;
    if (next_change_ < changes_.size()) time_s = std::min(time_s, changes_[next_change_].time_s);
    return time_s;
  }

  // Moves to the next event, and retires the flows that end there. False if there is none.
  bool advance() {
    const std::vector<double>& rates = fair_share_.solve(demands_);
    const auto needs_s = [&](size_t i) {
      return active_[i].bytes_left > 0 ? active_[i].bytes_left / rates[i] : 0;
    };
    double step_s = kNever;
    for (size_t i = 0; i < active_.size(); ++i) step_s = std::min(step_s, needs_s(i));
    const double outside_s = next_outside_event_s();
    if (step_s == kNever && outside_s == kNever) return false;

    if (now_s_ + step_s < outside_s) {
      now_s_ += step_s;
    } else {
      step_s = outside_s - now_s_;
      now_s_ = outside_s;
    }
    size_t kept = 0;
    for (size_t i = 0; i < active_.size(); ++i) {
      if (needs_s(i) <= step_s * (1 + kTie)) {
        finish_s_[active_[i].flow] = now_s_;
        continue;
      }
      active_[kept] = {active_[i].flow, active_[i].bytes_left - rates[i] * step_s};
      demands_[kept++] = demands_[i];
    }
    active_.resize(kept);
    demands_.resize(kept);
    return true;
  }

  std::vector<double> capacity_;
  Paths paths_;
  std::span<const Flow> flows_;
  std::vector<LinkChange> changes_;  // By time.
  FairShare fair_share_;
  std::vector<size_t> arrivals_;  // Flows, by start.
  std::vector<double> finish_s_;
  std::vector<Progress> active_;  // In step with demands_, highest priority first.
  std::vector<Demand> demands_;
  size_t next_arrival_ = 0;
  size_t next_change_ = 0;
  double now_s_ = 0;
};

}  // namespace

std::vector<double> finish_times(std::span<const double> capacity, Paths paths,
                                 std::span<const Flow> flows, std::span<const LinkChange> changes) {
  if (flows.empty()) return {};
  check(capacity.size(), paths, flows, changes);
  return Run(capacity, paths, flows, changes).finish();
}

}  // namespace gpupath::flow
