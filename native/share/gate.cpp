#include "gate.h"

#include <algorithm>
#include <utility>

#include "program.h"

namespace gpupath::share {
namespace {

// How much work may be queued. A drain takes about so long.
constexpr auto kQueuedTime = 100ms;
constexpr uint64_t kLargestBatch = 2048;
// Without a call for so long, a program is idle. If nobody waits, that is not worth many reports.
constexpr auto kQuietTime = 30ms;
constexpr auto kUncontendedQuietTime = 250ms;

// In this order, since a call may come and go between the two reads.
bool are_all_out(const std::atomic<uint64_t>& ended, const std::atomic<uint64_t>& begun) {
  const uint64_t out = ended;
  return out == begun;
}

}  // namespace

Pass::Pass() {
  if (turnstile.entered++ < turnstile.limit) return;
  ++turnstile.left;
  Program& own = program();
  Lock lock = own.monitor.lock();
  refusal = own.gate.enter(lock);
}

Status Gate::enter(Lock& lock) {
  if (is_open() && turnstile.entered >= turnstile.limit) let_queue_empty(lock);
  if (!admits()) {
    ++waiting_;
    monitor_.changed();
    const Status status = monitor_.await(
        lock, "its turn on the GPU", [&] { return admits() || std::exchange(is_nudged_, false); });
    if (--waiting_ == 0) is_nudged_ = false;
    if (status != CUDA_SUCCESS) return status;
  }
  is_busy_ = true;
  active_at_ = Clock::now();
  ++turnstile.entered;
  return CUDA_SUCCESS;
}

void Gate::let_queue_empty(Lock& lock) {
  if (!contexts_.is_capturing()) {
    const Moment start = Clock::now();
    const uint64_t ticket = contexts_.settle();
    contexts_.await_settled(lock, ticket);
    const uint64_t fitting =
        batch_ * kQueuedTime / std::max<Clock::duration>(Clock::now() - start, 1us);
    batch_ = std::clamp<uint64_t>(fitting, 1, std::min(4 * batch_, kLargestBatch));
  }
  set_limit();
}

void Gate::set_limit() {
  turnstile.limit = !is_open() ? 0 : is_bounded_ ? turnstile.entered + batch_ : UINT64_MAX;
}

void Gate::become(State state) {
  state_ = state;
  set_limit();
  monitor_.changed();
}

void Gate::advance(bool is_resident) {
  const Order& order = monitor_.order;
  if (std::exchange(is_bounded_, order.is_contended) != order.is_contended) set_limit();
  if (order.mode == Mode::kRun && is_resident && !is_open()) become(State::kOpen);
  if (order.mode != Mode::kRun && is_open()) become(State::kClosing);
  if (is_closing() && !is_nudged_ && !contexts_.is_capturing() &&
      are_all_out(turnstile.left, turnstile.entered)) {
    drain_ticket_ = contexts_.settle();
    become(State::kDraining);
  }
  if (state_ == State::kDraining && contexts_.has_settled(drain_ticket_)) become(State::kDrained);
  watch_activity();
}

void Gate::nudge() {
  if (!is_drained() || waiting_ == 0) return;
  is_nudged_ = true;
  become(State::kClosing);
}

// Calls alone do not tell, since a program may queue a minute of work and go to sleep. Asking the
// GPU costs a little, so that is done only when the answer matters.
void Gate::watch_activity() {
  const auto quiet_time = is_bounded_ ? kQuietTime : kUncontendedQuietTime;
  const uint64_t activity = turnstile.entered + turnstile.waits_begun;
  if (std::exchange(activity_, activity) != activity ||
      !are_all_out(turnstile.left, turnstile.entered) ||
      !are_all_out(turnstile.waits_ended, turnstile.waits_begun)) {
    active_at_ = Clock::now();
    idle_ticket_ = 0;
    is_busy_ = true;
  } else if (is_busy_ && Clock::now() - active_at_ > quiet_time) {
    const bool matters = is_bounded_ && is_open();
    if (matters && idle_ticket_ == 0) idle_ticket_ = contexts_.settle();
    is_busy_ = matters && !contexts_.has_settled(idle_ticket_);
  }
}

}  // namespace gpupath::share
