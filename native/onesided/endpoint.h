// One rank's windows, and one-sided operations on its peers'. The proxy and NCCL's RMA plugin both
// stand on it. Every call needs the transport's lock.
//
// The transport's signal comes once, and after all earlier writes of its context on every path. So
// each of ours is strong, unless the scrambler is at work.
#pragma once

#include "../device/gpupath/records.h"
#include "scrambler.h"

namespace gpupath::onesided {

using device::Fate;
using device::Verb;

// All that it takes to reach an endpoint.
struct Calling {
  Card card;
  Context context;
};

struct Place {
  uint32_t window = device::kNone;
  uint64_t offset = 0;
};

struct Operation {
  Verb verb;
  int peer;
  unsigned context;
  Place local = {};  // Its offset is the value of a kPutValue.
  Place remote = {};
  uint64_t bytes = 0;
  Place signal = {};  // A word of 8 bytes at the peer.
  uint64_t add = 0;
  bool is_strong = true;
};

class Endpoint final : Listener, Pinned {
 public:
  // A peer that leaves a ping unanswered for `patience` is given up.
  Endpoint(Transport& transport, Duration patience, std::optional<uint64_t> scramble_seed = {});
  ~Endpoint() override;

  Calling calling() const { return {transport_.card(), own_context_}; }
  void meet(const std::vector<Calling>& ranks, int rank);

  // All ranks add their windows in one order. Each is usable once nobody is `unheard_about` it.
  uint32_t add_window(std::shared_ptr<Region> region);
  std::optional<int> unheard_about(uint32_t window) const;
  void remove_window(uint32_t window);
  // 0 if there is no such window.
  uint64_t bytes_of_window(uint32_t window, int rank) const;

  // `done` is called once the source is free or a get has landed, or with false if the peer has
  // gone. It throws Error, having done nothing, if a place is outside its window. Small operations
  // wait for `send_batches`.
  void post(const Operation& operation, const std::function<void(bool)>& done);
  void send_batches();
  // Too much waits for this peer. It never holds of one that has gone.
  bool is_clogged(int peer) const;

  // Finds out who lives.
  void ping_all();
  Fate fate_of(int rank) const { return peers_[rank].fate; }
  // Such as "rank 3 has exited or died".
  std::string describe(int rank) const;
  bool is_settled() const;
  // Once it is settled, this tells the others that they need not miss it.
  void say_goodbye();

  std::function<void(int rank)> on_fate;
  std::function<void()> on_failure;
  std::optional<std::string> failure;  // After which nothing more is received.

 private:
  enum class Say : uint32_t { kData, kGet, kGot, kWindow, kGoodbye };

  // A note is any number of these, each followed by its `bytes` if it is kData or kWindow.
  struct Message {
    Say say;
    uint32_t window = device::kNone;
    uint64_t offset = 0;
    uint64_t bytes = 0;
    // Of the signal, or where the bytes of a get go.
    uint64_t second_window = device::kNone;
    uint64_t second_offset = 0;
    uint64_t number = 0;  // What the signal adds, a get's ticket, or a window's size.
  };

  struct Remote {
    Target target;
    uint64_t bytes;
  };

  struct Peer {
    Calling calling;
    Fate fate = Fate::kAlive;
    size_t backlog_bytes = 0;
    std::optional<Moment> pinged_at = {};  // While that is unanswered.
    std::map<uint32_t, Remote> windows = {};
    std::map<uint64_t, std::function<void(bool)>> gets = {};
  };

  void on_signal(PeerId sender, std::string_view note) override;
  bool on_tick(Moment now) override;

  const std::shared_ptr<Region>& own(Place place, uint64_t bytes) const;
  Target at_peer(int peer, Place place, uint64_t bytes) const;
  void hear(int peer, const Message& message, std::string_view body);
  void raise_signal(Place place, uint64_t add);
  void send(int peer, Write write);
  void seal(int peer, Fate fate);

  Transport& transport_;
  const Duration patience_;
  const Context own_context_ = random_value<Context>();  // For what may come before `meet`.
  Context first_lane_ = 0;
  std::optional<Scrambler> scrambler_;
  int rank_ = -1;
  std::vector<Peer> peers_;
  std::map<PeerId, int> rank_of_;
  std::vector<std::pair<PeerId, std::string>> before_meeting_;

  std::map<uint32_t, std::pair<std::shared_ptr<Region>, RegionKey>> windows_;
  uint32_t next_window_ = 0;
  int rdma_gpu_ = kOnHost;  // One whose memory a NIC writes.
  std::map<std::pair<int, Context>, std::string> batches_;
  uint64_t last_ticket_ = 0;
  Moment watched_at_;
};

}  // namespace gpupath::onesided
