// One end of a flow: its queue pairs, and what it knows of the other's.
#pragma once

#include "regions.h"

namespace gpupath::traffic {

constexpr uint32_t kQueueKey = 0x11111111;

struct Card {
  ibv_gid gid;
  uint32_t lid;
  uint64_t first_address;
  std::vector<uint32_t> queue_pairs, keys;
};

class End : Pinned {
 public:
  explicit End(const Plan& plan);

  Card card() const;
  void connect(Card peer);
  // Keeps that thread's queue pairs busy until the process ends.
  void pump(uint32_t thread, Tally& tally);
  Verified verify() const { return regions_.verify(); }

 private:
  struct Pair {
    Owned<ibv_qp> verbs;
    uint32_t in_flight = 0;
    uint64_t turn = 0;  // Picks the next request's size and place.
  };

  // The room that posting a batch takes, which each thread keeps.
  struct Scratch {
    std::vector<ibv_send_wr> sends;
    std::vector<ibv_recv_wr> receives;
    std::vector<ibv_sge> pieces;
  };

  void add_pair();
  void connect_pair(uint32_t index);
  ibv_ah_attr path_to_peer(uint32_t index) const;
  uint64_t offset_for(uint64_t turn) const;
  int scatter(ibv_sge* pieces, uint64_t turn, uint32_t bytes) const;
  bool post_sends(uint32_t index, Scratch& scratch);
  bool post_receives(uint32_t index, Scratch& scratch);

  const Plan& plan_;
  const uint32_t largest_bytes_;
  Owned<ibv_context> context_;
  ibv_device_attr device_{};
  ibv_port_attr port_{};  // NOLINT(bugprone-invalid-enum-default-initialization)
  Owned<ibv_pd> domain_;
  Regions regions_;
  std::array<char, 40> route_header_{};  // With which each datagram begins.
  Owned<ibv_mr> header_region_;
  std::vector<Owned<ibv_cq>> completions_;
  Owned<ibv_ah> peer_handle_{nullptr, nullptr};
  std::vector<Pair> pairs_;
  Card peer_{};
};

// Makes and frees regions until the process ends.
void churn(const Plan& plan, Tally& tally);

}  // namespace gpupath::traffic
