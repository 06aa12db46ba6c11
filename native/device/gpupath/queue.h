// The proxy backend: waits that end, and a queue from many threads to the CPU.
#pragma once

#include "records.h"

namespace gpupath::device {

// Whether `value` has reached `least`, in arithmetic that wraps at `bits`.
GPUPATH_ANYWHERE bool has_reached(u64 value, u64 least, int bits = 64) {
  return ((value - least) >> (bits - 1) & 1) == 0;
}

// Keeps the first fault until the host has read it. Always false, for its caller to return.
GPUPATH_ANYWHERE bool report(const Comm& comm, const Fault& fault) {
  const u32 read = load_acquire(&comm.board->faults_read);
  if (replace(&comm.claimed[comm.contexts], read, read + 1)) {
    comm.board->fault = fault;
    store_release(&comm.board->is_alarmed, 1);
    store_release(&comm.board->has_fault, 1);
  }
  return false;
}

GPUPATH_ANYWHERE bool is_gone(const Comm& comm, int rank) {
  return load_acquire(&comm.fates[rank]) != static_cast<u32>(Fate::kAlive);
}

template <typename Question>
GPUPATH_ANYWHERE bool pause([[maybe_unused]] const Comm& comm,
                            [[maybe_unused]] const Question& is_done) {
#ifdef __CUDACC__
  __nanosleep(100);
#else
  const auto ask = [](const void* asked) { return (*static_cast<const Question*>(asked))(); };
  if (comm.help != nullptr) return comm.help(comm.proxy, ask, &is_done);
  std::this_thread::yield();
#endif
  return true;
}

// Waits until `is_done`, which keeps `late.value` up to date. Else it reports `late`, whose peer is
// the one rank that can end the wait, if that is known. One that `forgives` reports no such loss.
template <typename Question>
GPUPATH_ANYWHERE bool await(const Comm& comm, const Question& is_done, Fault& late,
                            bool forgives = false) {
  constexpr u64 kUsualNs = 1'000'000;  // Until then it reads nothing else across PCIe.
  constexpr u64 kLongNs = 20'000'000;
  if (is_done()) return true;
  Board& board = *comm.board;
  const bool is_for_slot = late.cause == Cause::kQueueFull;  // Which only the proxy can hold up.
  const auto end = [&](Ending ending) {
    late.ending = ending;
    return report(comm, late);
  };
  u32 pulse = 0;
  for (u64 start_ns = now_ns(), pulse_ns = start_ns;;) {
    if (!pause(comm, is_done)) return end(Ending::kInterrupted);
    if (is_done()) return true;
    const u64 time_ns = now_ns();
    if (time_ns - start_ns < kUsualNs) continue;
    if (time_ns - start_ns > kLongNs) store_release(&board.is_waiting, 1);
    if (const u32 latest = load_acquire(&board.pulse); latest != pulse) {
      pulse = latest;
      pulse_ns = time_ns;
    }
    const bool names_peer = late.peer != kAnyRank;
    const u32 lost = !names_peer                ? load_acquire(&board.lost)
                     : is_gone(comm, late.peer) ? late.peer + 1
                                                : 0;
    if (is_done()) return true;  // What a rank sent before it went counts.
    if (load_acquire(&board.is_stopped) != 0) return end(Ending::kProxyStopped);
    if (lost != 0 && !is_for_slot) {
      late.peer = static_cast<int>(lost) - 1;
      return !(names_peer && forgives) && end(Ending::kPeerGone);
    }
    if (load_acquire(&board.is_alarmed) != 0 && !is_for_slot) return false;
    if (time_ns - start_ns > comm.timeout_ns) {
      return end(time_ns - pulse_ns > comm.timeout_ns / 2 ? Ending::kProxyStalled
                                                          : Ending::kTimeout);
    }
  }
}

// A producer owns an index from its claim on, and the proxy passes none until it is published.
GPUPATH_ANYWHERE Slot* claim_slot(const Comm& comm, int context, u32& index) {
  index = fetch_add(&comm.claimed[context], 1);
  Fault late{Cause::kQueueFull, kAnyRank, 0, 0, static_cast<u64>(context)};
  const u32* taken = &comm.progress[context].taken;
  if (await(comm, [&] { return index - load_acquire(taken) < comm.slots; }, late)) {
    return &comm.rings[context * comm.slots + (index & (comm.slots - 1))];
  }
  store_release(&comm.board->is_stopped, 1);  // The queue now has a hole for good.
  return nullptr;
}

// Its release also makes the source, which this thread or its group wrote, visible to the NIC.
GPUPATH_ANYWHERE void publish(Slot& slot, u32 index) { store_release(&slot.sequence, index + 1); }

GPUPATH_ANYWHERE bool enqueue(const Comm& comm, int context, const Descriptor& descriptor) {
  u32 index = 0;
  Slot* const slot = claim_slot(comm, context, index);
  if (slot == nullptr) return false;
  slot->descriptor = descriptor;
  publish(*slot, index);
  return true;
}

GPUPATH_ANYWHERE bool await_completion(const Comm& comm, int context) {
  const u32 claimed = load_acquire(&comm.claimed[context]);
  Fault late{Cause::kFlushLate, kAnyRank, 0, claimed, static_cast<u64>(context)};
  const auto is_done = [&] {
    late.value = load_acquire(&comm.progress[context].completed);
    return has_reached(late.value, claimed, 32);
  };
  return await(comm, is_done, late);
}

}  // namespace gpupath::device
