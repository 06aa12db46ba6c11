#include "sharing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gpupath::flow {
namespace {

// A smaller relative change of rate is rounding, which tied links would pass back and forth.
constexpr double kNoise = 1e-12;

}  // namespace

Sharing::Sharing(std::span<const double> capacity, Paths paths, size_t flows, size_t classes)
    : capacity_(capacity.begin(), capacity.end()),
      paths_(paths),
      flows_(flows),
      lanes_(classes * capacity.size()) {}

void Sharing::add(size_t id, size_t path, size_t priority_class, double limit) {
  note_change(id);
  Flow& flow = flows_[id];
  flow = {.path = path, .priority_class = priority_class, .limit = limit, .changed = true};
  const auto hops = paths_.hops(path);
  if (hops.empty()) {
    flow.rate = limit;
    return;
  }
  for (const size_t hop : hops) {
    lanes_[lane_of(flow, hop)].members.push_back({id, paths_.weights[hop]});
  }
  // It starts at rest, held by its first link. Levelling that one sets it going.
  flow.bottleneck = lane_of(flow, hops.front());
  enqueue(flow.bottleneck);
}

void Sharing::remove(size_t id) {
  for (const size_t hop : paths_.hops(flows_[id].path)) {
    const size_t lane_id = lane_of(flows_[id], hop);
    Lane& lane = lanes_[lane_id];
    *std::ranges::find(lane.members, id, &Member::flow) = lane.members.back();
    lane.members.pop_back();
    lane.used = lane.members.empty() ? 0 : lane.used - flows_[id].rate * paths_.weights[hop];
    check_from(lane_id);
  }
}

void Sharing::set_capacity(size_t link, double capacity) {
  capacity_[link] = capacity;
  check_from(link);
}

std::vector<size_t> Sharing::settle() {
  while (!tasks_.empty()) {
    const size_t lane = std::get<2>(tasks_.top());
    tasks_.pop();
    relevel(lane);
    lanes_[lane].queued = false;  // Only now, as it need not answer its own changes.
    check_from(lane + capacity_.size());
  }
  for (const size_t flow : changed_) flows_[flow].changed = false;
  return std::exchange(changed_, {});
}

size_t Sharing::lane_of(const Flow& flow, size_t hop) const {
  return flow.priority_class * capacity_.size() + paths_.links[hop];
}

// What the earlier classes leave of the link.
double Sharing::room(size_t lane) const {
  double taken = 0;
  while (lane >= capacity_.size()) {
    lane -= capacity_.size();
    if (lanes_[lane].level != kNoLevel) return 0;
    taken += lanes_[lane].used;
  }
  return std::max(capacity_[lane] - taken, 0.0);
}

// How fast the flow could go if this lane did not hold it.
Sharing::Bound Sharing::bound_without(const Flow& flow, size_t lane) const {
  if (flow.bottleneck != lane) return {flow.rate, flow.bottleneck};
  Bound bound{flow.limit, kNoLane};
  for (const size_t hop : paths_.hops(flow.path)) {
    const size_t other = lane_of(flow, hop);
    if (other != lane && lanes_[other].level < bound.rate) bound = {lanes_[other].level, other};
  }
  return bound;
}

// Members that are bound below the level leave more for the others, which raises it; so repeat.
double Sharing::find_level(size_t lane) const {
  const std::vector<Member>& members = lanes_[lane].members;
  const double lane_room = room(lane);
  for (double level = 0;;) {
    double left = lane_room;
    double weight = 0;
    for (size_t i = 0; i < members.size(); ++i) {
      if (bounds_[i].rate <= level) {
        left -= bounds_[i].rate * members[i].weight;
      } else {
        weight += members[i].weight;
      }
    }
    if (weight == 0) return kNoLevel;
    if (left / weight <= level) return level;
    level = left / weight;
  }
}

void Sharing::relevel(size_t lane_id) {
  Lane& lane = lanes_[lane_id];
  bounds_.clear();
  for (const Member& member : lane.members) {
    bounds_.push_back(bound_without(flows_[member.flow], lane_id));
  }
  lane.level = find_level(lane_id);
  for (size_t i = 0; i < bounds_.size(); ++i) {
    const Bound bound = bounds_[i].rate <= lane.level ? bounds_[i] : Bound{lane.level, lane_id};
    flows_[lane.members[i].flow].bottleneck = bound.lane;
    set_rate(lane.members[i].flow, bound.rate);
  }
}

void Sharing::set_rate(size_t id, double rate) {
  Flow& flow = flows_[id];
  const double rise = rate - flow.rate;
  if (std::abs(rise) <= kNoise * rate) return;
  flow.rate = rate;
  note_change(id);
  for (const size_t hop : paths_.hops(flow.path)) {
    const size_t lane = lane_of(flow, hop);
    lanes_[lane].used += rise * paths_.weights[hop];
    check_from(lane);
  }
}

void Sharing::note_change(size_t flow) {
  if (!std::exchange(flows_[flow].changed, true)) changed_.push_back(flow);
}

// Queues this lane, and those of later classes on its link, if a change may have unsettled them.
void Sharing::check_from(size_t lane) {
  for (; lane < lanes_.size(); lane += capacity_.size()) {
    if (lanes_[lane].level != kNoLevel || lanes_[lane].used > room(lane)) enqueue(lane);
  }
}

void Sharing::enqueue(size_t id) {
  Lane& lane = lanes_[id];
  if (std::exchange(lane.queued, true)) return;
  // The order decides only how much work is repeated, so a guess at the new level will do.
  const auto members = static_cast<double>(std::max<size_t>(lane.members.size(), 1));
  tasks_.emplace(id / capacity_.size(), lane.level == kNoLevel ? room(id) / members : lane.level,
                 id);
}

}  // namespace gpupath::flow
