// What all of one transport's connections have in common.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "board.h"
#include "poller.h"
#include "regions.h"
#include "relay.h"
#include "verbs.h"

namespace gpupath::transport {

struct Settings {
  bool shares_memory = true;  // With peers on this host.
  bool borrows_nics = true;   // If not, other NICs serve only when a rank's own has failed.
  RelayKind relay = RelayKind::kCopy;
};

struct Nic {
  std::string address;
  VerbsPort verbs = {};
  int gpu = kOnHost;  // The GPU nearest to it, if that is known.
};

// Payload that has been acknowledged.
struct Counters {
  uint64_t shared_memory_bytes = 0;
  std::array<uint64_t, kMostNics> nic_bytes = {};
  uint64_t placed_bytes = 0;  // Written into the target by a NIC or GPU.
  uint64_t staged_bytes = 0;  // GPU memory that went through the host's.
  uint64_t resent_bytes = 0;
  uint64_t lost_paths = 0;
  uint64_t refused_callers = 0;
};

struct Local {
  struct OpenNic {
    std::shared_ptr<VerbsNic> verbs;  // Null for TCP.
    int gpu;
  };

  explicit Local(const Settings& chosen) : settings(chosen), relay(Relay::make(chosen.relay)) {}

  const Settings settings;
  Card card{random_value<PeerId>(), random_value<Key>(), this_host(), 0, 0, {}};
  std::vector<OpenNic> nics;
  Board board{card.host};
  Poller poller;
  Regions regions;
  const std::unique_ptr<Relay> relay;
  Counters counters;
  bool suspects_a_fault = false;  // A path fell silent here, or at a peer.
};

// A pair of NICs, one at each end.
struct Lane {
  static constexpr size_t kInMemory = SIZE_MAX;
  size_t from = kInMemory;
  size_t to = kInMemory;

  bool is_in_memory() const { return from == kInMemory; }
  bool operator==(const Lane&) const = default;
};

// Names one of a lane's equal-cost paths, by the address of the second router on it.
using Way = uint32_t;
constexpr Way kUnknownWay = 0;
constexpr Way kOnlyWay = UINT32_MAX;  // At most one router lies between the ends.

std::string dotted(uint32_t address);
uint32_t parse_address(const std::string& text);

}  // namespace gpupath::transport
