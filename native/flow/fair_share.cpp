#include "fair_share.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <stdexcept>

namespace gpupath::flow {
namespace {

constexpr double kRising = -1;  // In place of a rate that is not settled yet.

}  // namespace

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

void Paths::check(size_t link_count) const {
  constexpr size_t kMost = std::numeric_limits<uint32_t>::max();
  require(links.size() < kMost && offsets.size() < kMost && link_count < kMost,
          "the flow engine holds fewer than 2^32 links, paths and hops");
  require(!offsets.empty() && offsets.front() == 0 && std::ranges::is_sorted(offsets) &&
              std::cmp_equal(offsets.back(), links.size()),
          "offsets must rise from 0 to the number of hops");
  require(weights.size() == links.size(), "each hop needs one weight");
  for (const int64_t link : links) {
    require(link >= 0 && std::cmp_less(link, link_count), "a path crosses an unknown link");
  }
  for (const double weight : weights) {
    require(weight > 0 && std::isfinite(weight), "weights must be positive and finite");
  }
}

FairShare::FairShare(std::span<const double> capacity, Paths paths)
    : capacity_(capacity), paths_(paths), links_(capacity.size()) {
  paths.check(capacity.size());
  for (const double rate : capacity) {
    require(rate >= 0 && std::isfinite(rate), "capacities must be finite and not negative");
  }
}

const std::vector<double>& FairShare::solve(std::span<const Demand> demands) {
  ++solves_;
  rates_.assign(demands.size(), kRising);
  for (uint32_t begin = 0, end = 0; begin < demands.size(); begin = end) {
    while (end < demands.size() && demands[end].priority == demands[begin].priority) ++end;
    index_class(demands, begin, end);
    fill_class(demands);
  }
  return rates_;
}

// Lists the flows of one priority class by link, and the levels at which each must stop rising.
void FairShare::index_class(std::span<const Demand> demands, uint32_t begin, uint32_t end) {
  used_links_.clear();
  flow_limits_.clear();
  for (uint32_t flow = begin; flow < end; ++flow) {
    const auto [path, limit, priority] = demands[flow];
    const int64_t first_hop = paths_.offsets[path];
    const int64_t end_hop = paths_.offsets[path + 1];
    if (std::isfinite(limit) || first_hop == end_hop) flow_limits_.emplace_back(limit, flow);
    for (int64_t hop = first_hop; hop < end_hop; ++hop) {
      const auto id = static_cast<uint32_t>(paths_.links[hop]);
      Link& link = links_[id];
      if (link.rising++ == 0) {
        used_links_.push_back(id);
        link.weight = 0;
        if (std::exchange(link.solve_seen, solves_) != solves_) link.room = capacity_[id];
      }
      link.weight += paths_.weights[hop];
    }
  }
  std::ranges::sort(flow_limits_, std::greater{});

  link_levels_.clear();
  uint32_t hops = 0;
  for (const uint32_t id : used_links_) {
    Link& link = links_[id];
    link.first_flow = link.end_flow = hops;
    hops += link.rising;
    link_levels_.emplace_back(link.level(), id);
  }
  std::ranges::make_heap(link_levels_, std::greater{});

  flows_by_link_.resize(hops);
  for (uint32_t flow = begin; flow < end; ++flow) {
    const int64_t path = demands[flow].path;
    for (int64_t hop = paths_.offsets[path]; hop < paths_.offsets[path + 1]; ++hop) {
      flows_by_link_[links_[paths_.links[hop]].end_flow++] = flow;
    }
  }
}

// Progressive filling: all rates rise together, and each stops at its limit or its first full link.
void FairShare::fill_class(std::span<const Demand> demands) {
  while (!link_levels_.empty() || !flow_limits_.empty()) {
    if (!flow_limits_.empty() &&
        (link_levels_.empty() || flow_limits_.back().first <= link_levels_.front().first)) {
      const auto [limit, flow] = flow_limits_.back();
      flow_limits_.pop_back();
      settle(flow, demands[flow].path, limit);
      continue;
    }
    std::ranges::pop_heap(link_levels_, std::greater{});
    const auto [noted_level, id] = link_levels_.back();
    link_levels_.pop_back();
    Link& link = links_[id];
    if (link.rising == 0) continue;

    // Settling a flow only ever raises a level, so the heap may be corrected this late.
    const double level = link.level();
    if (level > noted_level) {
      link_levels_.emplace_back(level, id);
      std::ranges::push_heap(link_levels_, std::greater{});
      continue;
    }
    for (uint32_t i = link.first_flow; i < link.end_flow; ++i) {
      settle(flows_by_link_[i], demands[flows_by_link_[i]].path, level);
    }
    link.room = 0;  // Rounding must leave no crumbs for a lower class.
  }
}

void FairShare::settle(uint32_t flow, int64_t path, double rate) {
  if (rates_[flow] != kRising) return;
  rates_[flow] = rate;
  for (int64_t hop = paths_.offsets[path]; hop < paths_.offsets[path + 1]; ++hop) {
    Link& link = links_[paths_.links[hop]];
    link.room -= rate * paths_.weights[hop];
    link.weight -= paths_.weights[hop];
    --link.rising;
  }
}

}  // namespace gpupath::flow
