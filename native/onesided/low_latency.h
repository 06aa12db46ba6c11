// The kernels of comm/moe/low_latency.py. All that changes from call to call is in the GPU's
// memory, so that a graph can replay them.
//
// In a round each rank sends each other one box: a head, and then that many slots. The window has
// two inboxes and two outboxes for each peer, which rounds use in turn. That is enough, since a
// rank begins a round only after all have begun the one before.
#pragma once

#include "rows.h"

namespace gpupath::kernels {

struct alignas(16) BoxHead {
  u32 slots;
  u32 is_dispatch;
};

struct RoundState {
  u64 round;
  u64 is_void;  // The round met a fault, and its other kernels do nothing.
};

// A token goes once to each rank that has any of its experts, with one of these for each choice.
struct Choice {
  int expert;  // Among that rank's, or -1.
  int slot;    // Of its result, in the box that comes back.
};

struct Round {
  Window window;
  RoundState* state;
  u32* masked;  // By rank.
  i64 masks_failures, box_bytes, experts, top_k, rows_of_expert;

  i64 slot_bytes, row_bytes, scale_bytes;
  Number number;
  i64 sent_rows;
  const char* sent;
  const char* sent_scales;
  i64* sent_places;
  u32* sent_slots;  // By rank.
  i64 made_rows, fan_in;
  char* made;
  char* made_scales;
  i64* made_places;
  const float* weights;  // Null for ones.
  char* terms;           // If not null, it gets the rows that were summed.

  // Only for a dispatch.
  const i64* chosen;
  i64* result_places;
  u32* results_awaited;  // By rank, as the next is.
  u32* results_owed;
  u32* expert_rows;

  GPUPATH_ANYWHERE i64 box(bool is_outbox, int ranks, int peer) const {
    return ((static_cast<i64>(state->round % 2) * 2 + is_outbox) * ranks + peer) * box_bytes;
  }

  // On this node, that is the peer's own inbox.
  GPUPATH_ANYWHERE char* box_to(const Comm& comm, int peer) const {
    char* const near = window.of(peer);
    return near != nullptr ? near + box(false, comm.size, comm.rank)
                           : window.own() + box(true, comm.size, peer);
  }

  GPUPATH_ANYWHERE const char* box_from(const Comm& comm, int peer) const {
    return window.own() + box(false, comm.size, peer);
  }

  GPUPATH_ANYWHERE BoxHead head_from(const Comm& comm, int peer) const {
    return *reinterpret_cast<const BoxHead*>(box_from(comm, peer));
  }

  GPUPATH_ANYWHERE i64 slot(i64 index) const { return i64{sizeof(BoxHead)} + index * slot_bytes; }
  GPUPATH_ANYWHERE i64 choices_offset() const { return slot_bytes - top_k * i64{sizeof(Choice)}; }
};

GPUPATH_ANYWHERE bool has_sound_choices(const Comm& comm, const Round& round, i64 token) {
  const i64* chosen = round.chosen + token * round.top_k;
  for (i64 choice = 0; choice < round.top_k; ++choice) {
    Fault fault{Cause::kExpert, kAnyRank, static_cast<u64>(chosen[choice]),
                static_cast<u64>(round.experts), static_cast<u64>(token)};
    if (chosen[choice] < -1 || chosen[choice] >= round.experts) return report(comm, fault);
    fault.cause = Cause::kExpertTwice;
    for (i64 earlier = 0; earlier < choice; ++earlier) {
      if (chosen[choice] >= 0 && chosen[earlier] == chosen[choice]) return report(comm, fault);
    }
  }
  return true;
}

// Gives the token a slot in the box to each of its ranks, and writes its choices there.
GPUPATH_ANYWHERE void route_token(const Comm& comm, const Round& round, i64 token) {
  const i64 own_experts = round.experts / comm.size;
  const i64 first = token * round.top_k;
  const i64* chosen = round.chosen + first;
  for (i64 choice = 0; choice < round.top_k; ++choice) {
    round.sent_places[first + choice] = round.result_places[first + choice] = -1;
  }
  for (i64 choice = 0; choice < round.top_k; ++choice) {
    if (chosen[choice] < 0 || round.result_places[first + choice] >= 0) continue;
    const auto peer = static_cast<int>(chosen[choice] / own_experts);
    if (round.masked[peer] != 0) continue;
    const u32 slot = fetch_add(&round.sent_slots[peer], 1);
    round.sent_places[first + choice] = place_of(peer, slot);
    auto* told = reinterpret_cast<Choice*>(round.box_to(comm, peer) + round.slot(slot) +
                                           round.choices_offset());
    for (i64 other = 0; other < round.top_k; ++other) {
      told[other] = {-1, 0};
      if (chosen[other] < 0 || chosen[other] / own_experts != peer) continue;
      const u32 back = fetch_add(&round.results_awaited[peer], 1);
      told[other] = {static_cast<int>(chosen[other] % own_experts), static_cast<int>(back)};
      round.result_places[first + other] = place_of(peer, back);
    }
  }
}

GPUPATH_KERNEL gpupath_begin_round(Comm comm, Round round) {
  if (Block::index() != 0) return;
  const i64 tokens = round.chosen != nullptr ? round.sent_rows / round.top_k : 0;
  bool is_sound = Block::rank() != 0 || load_acquire(&comm.board->is_alarmed) == 0;
  for (i64 token = Block::rank(); token < tokens; token += Block::size()) {
    is_sound = is_sound && has_sound_choices(comm, round, token);
  }
  is_sound = Block::agree(is_sound);
  if (Block::rank() == 0) *round.state = {round.state->round + is_sound, !is_sound};
  Block::agree();
  for (i64 token = Block::rank(); token < tokens && is_sound; token += Block::size()) {
    route_token(comm, round, token);
  }
}

GPUPATH_KERNEL gpupath_fill_boxes(Comm comm, Round round) {
  if (round.state->is_void != 0) return;
  const i64 fan_out = round.chosen != nullptr ? round.top_k : 1;
  for (i64 index = grid_index<Warp>(); index < round.sent_rows; index += grid_count<Warp>()) {
    const i64 place = round.sent_places[index];
    if (place < 0 || round.masked[rank_at(place)] != 0) continue;
    char* const slot = round.box_to(comm, rank_at(place)) + round.slot(row_at(place));
    const i64 row = index / fan_out;
    copy_row(slot, round.sent + row * round.row_bytes, round.row_bytes);
    if (round.scale_bytes == 0) continue;
    copy_row(slot + round.row_bytes, round.sent_scales + row * round.scale_bytes,
             round.scale_bytes);
  }
}

// A rank's signal counts its rounds. So that rounds land in order, those to one peer take one
// context.
GPUPATH_KERNEL gpupath_send_boxes(Comm comm, Round round) {
  if (round.state->is_void != 0) return;
  const Window& window = round.window;
  for (i64 step = grid_index<Thread>(); step < comm.size; step += grid_count<Thread>()) {
    const auto peer = static_cast<int>((comm.rank + step) % comm.size);
    if (round.masked[peer] != 0) continue;
    *reinterpret_cast<BoxHead*>(round.box_to(comm, peer)) = {round.sent_slots[peer],
                                                             round.chosen != nullptr};
    const Context context(comm, peer % comm.contexts);
    if (window.of(peer) == nullptr) {
      context.put(Thread{}, peer, window.at(round.box(false, comm.size, comm.rank)),
                  window.at(round.box(true, comm.size, peer)), round.slot(round.sent_slots[peer]),
                  strong(comm.rank));
    } else if (peer != comm.rank) {
      context.signal(Thread{}, peer, strong(comm.rank));
    }
  }
}

GPUPATH_KERNEL gpupath_await_boxes(Comm comm, Round round) {
  if (Block::index() != 0) return;
  const Context context(comm);
  const u64 awaited = round.state->round;
  bool is_well = round.state->is_void == 0;
  for (int peer = Block::rank(); peer < comm.size && is_well; peer += Block::size()) {
    if (peer == comm.rank || round.masked[peer] != 0) continue;
    if (round.masks_failures == 0) {
      is_well = context.wait_signal(Thread{}, peer, awaited, peer);
    } else if (!context.wait_signal_or_loss(Thread{}, peer, awaited, peer)) {
      is_well = is_gone(comm, peer);
      round.masked[peer] = is_well;
      continue;
    }
    if (is_well && (round.head_from(comm, peer).is_dispatch != 0) != (round.chosen != nullptr)) {
      is_well = report(comm, {Cause::kOtherCall, peer});
    }
  }
  if (!Block::agree(is_well) && Block::rank() == 0) round.state->is_void = 1;
}

// Gives each expert its tokens, one after another. Each row remembers where its result must go.
GPUPATH_KERNEL gpupath_deal_tokens(Comm comm, Round round) {
  if (round.state->is_void != 0) return;
  const i64 most_tokens = round.rows_of_expert / comm.size;
  for (i64 index = grid_index<Warp>(); index < round.rows_of_expert; index += grid_count<Warp>()) {
    const auto peer = static_cast<int>(index / most_tokens);
    const char* const box = round.box_from(comm, peer);
    if (round.masked[peer] != 0 || index % most_tokens >= round.head_from(comm, peer).slots)
      continue;
    char* const slot = const_cast<char*>(box) + round.slot(index % most_tokens);
    auto* const choices = reinterpret_cast<Choice*>(slot + round.choices_offset());
    // The slot that is told gives way to the row, for the whole warp to read.
    for (i64 choice = Warp::rank(); choice < round.top_k; choice += Warp::size()) {
      Choice& told = choices[choice];
      if (told.expert < 0) continue;
      const u32 row = fetch_add(&round.expert_rows[told.expert], 1);
      round.made_places[told.expert * round.rows_of_expert + row] = place_of(peer, told.slot);
      fetch_add(&round.results_owed[peer], 1);
      told.slot = static_cast<int>(row);
    }
    Warp::agree();
    for (i64 choice = 0; choice < round.top_k; ++choice) {
      if (choices[choice].expert < 0) continue;
      const i64 row = choices[choice].expert * round.rows_of_expert + choices[choice].slot;
      copy_row(round.made + row * round.row_bytes, slot, round.row_bytes);
      if (round.scale_bytes == 0) continue;
      copy_row(round.made_scales + row * round.scale_bytes, slot + round.row_bytes,
               round.scale_bytes);
    }
  }
}

GPUPATH_KERNEL gpupath_sum_results(Comm comm, Round round) {
  if (round.state->is_void != 0) return;
  for (i64 row = grid_index<Warp>(); row < round.made_rows; row += grid_count<Warp>()) {
    Terms terms;
    for (i64 index = row * round.fan_in; index < (row + 1) * round.fan_in; ++index) {
      const i64 place = round.made_places[index];
      if (place < 0 || round.masked[rank_at(place)] != 0) continue;
      const char* const term = round.box_from(comm, rank_at(place)) + round.slot(row_at(place));
      terms.add(term, round.weights != nullptr ? round.weights[index] : 1);
      if (round.terms != nullptr)
        copy_row(round.terms + index * round.row_bytes, term, round.row_bytes);
    }
    terms.sum_into(round.made + row * round.row_bytes, round.row_bytes, round.number);
  }
}

}  // namespace gpupath::kernels
