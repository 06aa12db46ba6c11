#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include <limits>
#include <random>
#include <stdexcept>
#include <vector>

#include "fair_rates.h"
#include "finish_times.h"
#include "sharing.h"

namespace gpupath::flow {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();
using Numbers = std::vector<double>;

struct OwnedPaths {
  std::vector<int64_t> offsets{0};
  std::vector<int64_t> links;
  Numbers weights;

  OwnedPaths(std::initializer_list<std::vector<int64_t>> routes) {
    for (const auto& route : routes) add(route, Numbers(route.size(), 1));
  }

  void add(std::span<const int64_t> route, std::span<const double> route_weights) {
    links.insert(links.end(), route.begin(), route.end());
    weights.insert(weights.end(), route_weights.begin(), route_weights.end());
    offsets.push_back(static_cast<int64_t>(links.size()));
  }

  [[nodiscard]] Paths view() const { return {offsets, links, weights}; }
};

Flow flow_of(double bytes, double start_s = 0, int64_t priority = 0) {
  return {start_s, bytes, kUnlimited, priority, 0};
}

TEST_CASE("a flow that is held elsewhere leaves its share to the others") {
  const OwnedPaths paths{{0}, {0, 1}, {0}};
  const std::vector<int64_t> same(3);
  CHECK(fair_rates(Numbers{12, 2}, paths.view(), Numbers(3, kUnlimited), same) == Numbers{5, 2, 5});
  CHECK(fair_rates(Numbers{12, 2}, paths.view(), Numbers{1, 9, 99}, same) == Numbers{1, 2, 9});
}

TEST_CASE("a lower priority gets what the higher one leaves") {
  const OwnedPaths paths{{0}, {0, 1}};
  const std::vector<int64_t> priorities{0, 1};
  CHECK(fair_rates(Numbers{12, 8}, paths.view(), Numbers(2, kUnlimited), priorities) ==
        Numbers{4, 8});
}

TEST_CASE("flows speed up as others end, and wait for a higher priority") {
  const OwnedPaths paths{{0}, {0}};
  CHECK(finish_times(Numbers{10}, paths.view(), std::vector{flow_of(10), flow_of(30)}, {}) ==
        Numbers{2, 4});
  CHECK(finish_times(Numbers{10}, paths.view(), std::vector{flow_of(20), flow_of(10, 1, 5)}, {}) ==
        Numbers{3, 2});
}

TEST_CASE("a flow leaves a failed path, and with none left never ends") {
  const OwnedPaths two_paths{{0}, {1}};
  const std::vector flows{flow_of(20)};
  const std::vector<LinkChange> both_fail{{1, 0, 0}, {2, 1, 0}};
  CHECK(finish_times(Numbers{10, 5}, two_paths.view(), flows, std::span(both_fail).first(1)) ==
        Numbers{3});
  CHECK(finish_times(Numbers{10, 5}, two_paths.view(), flows, both_fail) == Numbers{kUnlimited});
}

TEST_CASE("a path over an unknown link is refused") {
  const OwnedPaths paths{{1}};
  CHECK_THROWS_AS(finish_times(Numbers{10}, paths.view(), std::vector{flow_of(1)}, {}),
                  std::invalid_argument);
}

// Small whole numbers make many ties, which are what could keep Sharing from settling.
TEST_CASE("rates that are kept up to date equal rates solved afresh") {
  constexpr size_t kFlows = 60;
  constexpr size_t kLinks = 14;
  for (uint32_t seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto below = [&](size_t count) { return static_cast<int64_t>(random() % count); };
    const auto one_to = [&](size_t most) { return static_cast<double>(1 + below(most)); };

    Numbers capacity(kLinks);
    for (double& rate : capacity) rate = 6 * one_to(3);
    OwnedPaths paths{};
    Numbers limits;
    std::vector<int64_t> priorities;
    for (size_t flow = 0; flow < kFlows; ++flow) {
      const std::vector route{below(kLinks), below(kLinks), below(kLinks)};
      paths.add(route, Numbers{one_to(2), 1, seed % 2 == 0 ? 1 : one_to(1000) / 100});
      limits.push_back(below(4) == 0 ? one_to(3) : kUnlimited);
      priorities.push_back(-below(1 + seed % 3));
    }

    Sharing sharing(capacity, paths.view(), kFlows, 3);
    Numbers running(kFlows, 0);  // A flow's limit while it runs, else 0.
    for (int event = 0; event < 200; ++event) {
      const size_t flow = below(kFlows);
      if (event % 10 == 0) {
        const size_t link = below(kLinks);
        capacity[link] = 6 * (one_to(4) - 1);
        sharing.set_capacity(link, capacity[link]);
      }
      if (running[flow] > 0) {
        sharing.remove(flow);
      } else {
        sharing.add(flow, flow, -priorities[flow], limits[flow]);
      }
      running[flow] = running[flow] > 0 ? 0 : limits[flow];
      if (below(3) == 0) continue;  // Sometimes several changes come at once.

      sharing.settle();
      const Numbers expected = fair_rates(capacity, paths.view(), running, priorities);
      for (size_t each = 0; each < kFlows; ++each) {
        if (running[each] == 0) continue;
        REQUIRE(sharing.rate(each) == doctest::Approx(expected[each]).epsilon(1e-8));
      }
    }
  }
}

}  // namespace
}  // namespace gpupath::flow
