#include "end.h"

#include <algorithm>
#include <bit>

// Verbs want their records zeroed, though some of their enums have no zero.
// NOLINTBEGIN(bugprone-invalid-enum-default-initialization)
namespace gpupath::traffic {
namespace {

constexpr uint8_t kAckTimeout = 17;  // Half a second, so that a busy host does not resend.
constexpr uint8_t kForever = 7;
constexpr uint8_t kHopLimit = 64;

void require(bool holds, const std::string& lack) {
  if (!holds) throw Error("the device " + lack);
}

}  // namespace

End::End(const Plan& plan)
    : plan_(plan),
      largest_bytes_(std::ranges::max(plan.sizes)),
      context_(open_device(plan.device)),
      domain_(own(VERB(ibv_alloc_pd)(context_.get()), VERB(ibv_dealloc_pd), "ibv_alloc_pd")),
      regions_(plan, domain_.get()),
      header_region_(own(VERB(ibv_reg_mr)(domain_.get(), route_header_.data(), route_header_.size(),
                                          IBV_ACCESS_LOCAL_WRITE),
                         VERB(ibv_dereg_mr), "registering memory")) {
  succeed(VERB(ibv_query_device)(context_.get(), &device_), "ibv_query_device");
  auto* older_layout = reinterpret_cast<_compat_ibv_port_attr*>(&port_);
  succeed(VERB(ibv_query_port)(context_.get(), plan.port, older_layout), "ibv_query_port");
  require(plan.mtu <= 128U << port_.active_mtu, "has a smaller MTU");
  require(!plan.is_datagram() || largest_bytes_ <= plan.mtu, "sends no datagram over its MTU");
  require(!plan.is_atomic() || device_.atomic_cap != IBV_ATOMIC_NONE, "has no atomics");
  const uint64_t each = plan.posts ? plan.depth : plan.receives() ? plan.recv_depth : 0;
  const uint64_t entries =
      std::max<uint64_t>(each * ((plan.qps + plan.threads - 1) / plan.threads), 1);
  require(entries <= static_cast<uint64_t>(device_.max_cqe), "has no completion queue so long");
  for (uint32_t thread = 0; thread < plan.threads; ++thread) {
    ibv_cq* const queue =
        VERB(ibv_create_cq)(context_.get(), static_cast<int>(entries), nullptr, nullptr, 0);
    completions_.push_back(own(queue, VERB(ibv_destroy_cq), "making a completion queue"));
  }
  while (pairs_.size() < plan.qps) add_pair();
}

void End::add_pair() {
  ibv_qp_init_attr wishes{};
  wishes.send_cq = wishes.recv_cq = completions_[pairs_.size() % plan_.threads].get();
  wishes.cap = {plan_.posts ? plan_.depth : 1,
                plan_.receives() ? std::max(plan_.recv_depth, 1U) : 1, plan_.sges,
                plan_.sges + plan_.is_datagram(), 0};
  wishes.qp_type = plan_.is_datagram() ? IBV_QPT_UD : plan_.is_reliable() ? IBV_QPT_RC : IBV_QPT_UC;
  auto pair =
      own(VERB(ibv_create_qp)(domain_.get(), &wishes), VERB(ibv_destroy_qp), "making a queue pair");

  ibv_qp_attr state{};
  state.qp_state = IBV_QPS_INIT;
  state.port_num = plan_.port;
  state.qkey = kQueueKey;
  state.qp_access_flags = plan_.is_atomic()      ? IBV_ACCESS_REMOTE_ATOMIC
                          : plan_.verb == "read" ? IBV_ACCESS_REMOTE_READ
                                                 : IBV_ACCESS_REMOTE_WRITE;
  const int own_field = plan_.is_datagram() ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
  succeed(VERB(ibv_modify_qp)(pair.get(), &state,
                              IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | own_field),
          "starting a queue pair");
  // Pairs begin at different places, so that together they use all regions at once.
  pairs_.push_back({std::move(pair), 0, pairs_.size() * std::max(plan_.mrs / plan_.qps, 1U)});
}

Card End::card() const {
  Card card{{}, port_.lid, regions_.address(0), {}, {}};
  checked(VERB(ibv_query_gid)(context_.get(), plan_.port, plan_.gid_index, &card.gid),
          "ibv_query_gid");
  for (const Pair& pair : pairs_) card.queue_pairs.push_back(pair.verbs->qp_num);
  for (size_t region = 0; region < plan_.mrs; ++region) card.keys.push_back(regions_[region].rkey);
  return card;
}

ibv_ah_attr End::path_to_peer(uint32_t index) const {
  const bool is_roce = port_.link_layer == IBV_LINK_LAYER_ETHERNET;
  ibv_ah_attr path{};
  path.dlid = peer_.lid;
  path.port_num = plan_.port;
  path.is_global = is_roce;
  path.sl = is_roce ? 0 : plan_.traffic_class % 16;
  path.grh = {peer_.gid, index, static_cast<uint8_t>(plan_.gid_index), kHopLimit,
              static_cast<uint8_t>(plan_.traffic_class)};
  return path;
}

void End::connect(Card peer) {
  if (peer.queue_pairs.size() != plan_.qps || peer.keys.size() != plan_.mrs)
    throw Error("the other end has another shape");
  peer_ = std::move(peer);
  if (plan_.is_datagram()) {
    ibv_ah_attr path = path_to_peer(0);
    peer_handle_ = own(VERB(ibv_create_ah)(domain_.get(), &path), VERB(ibv_destroy_ah),
                       "finding the other end");
  }
  Scratch scratch;
  for (uint32_t index = 0; index < plan_.qps; ++index) {
    while (plan_.receives() && post_receives(index, scratch)) continue;
    connect_pair(index);
  }
}

void End::connect_pair(uint32_t index) {
  ibv_qp_attr state{};
  state.path_mtu = static_cast<ibv_mtu>(std::countr_zero(plan_.mtu / 128));
  state.dest_qp_num = peer_.queue_pairs[index];
  state.ah_attr = path_to_peer(index);
  state.max_dest_rd_atomic = std::min(device_.max_qp_rd_atom, 16);
  state.max_rd_atomic = std::min(device_.max_qp_init_rd_atom, 16);
  state.min_rnr_timer = plan_.rnr_timer;
  state.timeout = kAckTimeout;
  state.retry_cnt = state.rnr_retry = kForever;
  const auto become = [&](ibv_qp_state next, int fields, int if_reliable) {
    state.qp_state = next;
    fields |= IBV_QP_STATE | (plan_.is_reliable() ? if_reliable : 0);
    succeed(VERB(ibv_modify_qp)(pairs_[index].verbs.get(), &state, fields),
            "connecting to the other end");
  };
  become(IBV_QPS_RTR,
         plan_.is_datagram() ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
         IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  become(IBV_QPS_RTS, IBV_QP_SQ_PSN,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

}  // namespace gpupath::traffic
// NOLINTEND(bugprone-invalid-enum-default-initialization)
