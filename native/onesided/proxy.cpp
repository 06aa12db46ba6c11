#include "proxy.h"

#include <pthread.h>

#include <csignal>

#include "faults.h"

namespace gpupath::onesided {
namespace {

using device::load_acquire;
using device::store_release;

constexpr uint32_t kSignalWindow = 0;
constexpr Duration kPingInterval = 100ms;
constexpr Duration kHelpTime = 10ms;
constexpr Duration kLongestGoodbye = 2s;
// Nothing wakes it when a GPU queues, so it spins for a while after each operation. Host threads
// do the work themselves as they wait.
constexpr Duration kGpuSpinTime = 100ms;
constexpr Duration kGpuNap = 50us;
constexpr Duration kHostNap = 1ms;

}  // namespace

Proxy::Proxy(Transport& transport, const Shape& shape, std::optional<uint64_t> scramble_seed)
    : transport_(transport), shape_(shape), queues_(shape), last_words_(shape.size) {
  if (shape.device == kOnHost) queues_.comm.help = help;
  queues_.comm.proxy = this;
  const Lock lock = transport_.lock();
  // In half the time, so that a wait can name who is silent.
  Endpoint& made = endpoint_.emplace(transport, shape.timeout / 2, scramble_seed);
  made.on_fate = [this](int rank) { note_fate(rank); };
  made.on_failure = [this, &made] {
    fail({made.failure.value_or(""), false});
    store_release(&comm().board->is_stopped, 1);
  };
}

Proxy::~Proxy() { close(false); }  // NOLINT(bugprone-exception-escape): only memory can run out.

Endpoint& Proxy::endpoint() {
  if (!endpoint_) throw Error("it has been closed");
  return *endpoint_;
}

Calling Proxy::calling() {
  const Lock lock = transport_.lock();
  return endpoint().calling();
}

void Proxy::meet(const std::vector<Calling>& ranks, int node_size) {
  if (std::ssize(ranks) != shape_.size) throw Error("the number of ranks has changed");
  queues_.comm.node_size = node_size;
  {
    const Lock lock = transport_.lock();
    endpoint().meet(ranks, shape_.rank);
  }
  add_window(std::make_shared<Region>(comm().signal_values,
                                      comm().all_signals() * sizeof(device::u64), kOnHost));
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  thread_ = std::thread(&Proxy::run, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

bool Proxy::await(Lock& lock, const std::function<bool()>& is_done, Duration timeout) {
  const Moment deadline = Clock::now() + timeout;
  while (!transport_.wait(lock, is_done, std::min(deadline, Clock::now() + kPingInterval))) {
    if (Clock::now() >= deadline) return false;
    endpoint().ping_all();
  }
  return true;
}

uint32_t Proxy::add_window(std::shared_ptr<Region> region) {
  Lock lock = transport_.lock();
  const uint32_t window = endpoint().add_window(std::move(region));
  const auto is_settled = [&] {
    const std::optional<int> awaited = endpoint().unheard_about(window);
    return !awaited || endpoint().fate_of(*awaited) != Fate::kAlive;
  };
  await(lock, is_settled, shape_.timeout);
  if (const std::optional<int> awaited = endpoint().unheard_about(window)) {
    throw Error("rank " + std::to_string(shape_.rank) + " waited for rank " +
                std::to_string(*awaited) + " to open a window: " + endpoint().describe(*awaited));
  }
  return window;
}

void Proxy::remove_window(uint32_t window) {
  const Lock lock = transport_.lock();
  if (endpoint_) endpoint_->remove_window(window);
}

void Proxy::serve() {
  if (!queues_.has_news()) return;
  const Lock lock = transport_.lock();
  if (drain()) transport_.flush();
}

bool Proxy::help(void* proxy, bool (*is_done)(const void*), const void* question) {
  Proxy& self = *static_cast<Proxy*>(proxy);
  {
    Lock lock = self.transport_.lock();
    self.drain();
    if (self.transport_.wait(lock, [&] { return is_done(question); }, Clock::now() + kHelpTime))
      return true;
  }
  return is_interrupted == nullptr || !is_interrupted();
}

void Proxy::run() {
  pthread_setname_np(pthread_self(), "gpupath proxy");
  device::Board& board = *comm().board;
  const bool is_for_gpu = shape_.device != kOnHost;
  for (Moment worked_at; !is_closing_;) {
    const Moment now = Clock::now();
    const bool spins = is_for_gpu && now - worked_at < kGpuSpinTime;
    const bool pings = now - pinged_at_ > kPingInterval && load_acquire(&board.is_waiting) != 0;
    store_release(&board.pulse, nanoseconds(now) >> 20);
    bool has_worked = false;
    if (spins || pings || queues_.has_news()) {
      Lock lock = transport_.lock();
      has_worked = drain();
      if (pings && endpoint_) {
        pinged_at_ = now;
        store_release(&board.is_waiting, 0);
        endpoint_->ping_all();
      }
      spins ? transport_.poll(lock) : transport_.flush();
    }
    if (has_worked) {
      worked_at = now;
    } else if (spins) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(is_for_gpu ? kGpuNap : kHostNap);
    }
  }
}

bool Proxy::drain() {
  if (!endpoint_ || !queues_.has_news()) return false;
  bool has_worked = false;
  for (int context = 0; context < shape_.contexts; ++context) {
    has_worked |= queues_.drain(context, [&](const device::Descriptor& asked, uint64_t ticket) {
      return forward(context, asked, ticket);
    });
  }
  endpoint_->send_batches();
  transport_.announce();
  return has_worked;
}

// A kernel's own checks trust the sizes in its handles, and the queue is memory that it can spoil.
bool Proxy::forward(int context, const device::Descriptor& asked, uint64_t ticket) {
  Endpoint& out = endpoint();
  if (out.is_clogged(asked.peer)) return false;
  const auto bytes_of = [&](uint32_t window, int rank) {
    return window != kSignalWindow ? out.bytes_of_window(window, rank) : 0;
  };
  const device::Fault fault =
      fault_in(comm(), asked, bytes_of(asked.local_window, shape_.rank),
               bytes_of(asked.remote_window, asked.peer), comm().all_signals());
  const auto done = [this, context, ticket, asked](bool is_well) {
    if (is_well && asked.counter != device::kNone)
      std::atomic_ref(comm().counter_values[asked.counter]).fetch_add(1);
    // A flush must not pass for a get that brought nothing.
    if (!is_well && asked.verb == Verb::kGet)
      fail({"a get failed: " + last_words_[asked.peer], false});
    queues_.complete(context, ticket);
  };
  if (fault.cause != device::Cause::kNoFault) {
    fail({describe(fault, comm(), {}), true});
    queues_.complete(context, ticket);
    return true;
  }
  const Place signal = asked.signal != device::kNone
                           ? Place{kSignalWindow, asked.signal * sizeof asked.add}
                           : Place{};
  const uint64_t bytes = asked.verb != Verb::kSignal ? asked.bytes : 0;
  try {
    out.post({asked.verb,
              asked.peer,
              static_cast<unsigned>(context),
              {asked.local_window, asked.local_offset},
              {asked.remote_window, asked.remote_offset},
              bytes,
              signal,
              asked.add,
              asked.is_strong != 0},
             done);
  } catch (const Error& error) {
    fail({error.what(), false});
    queues_.complete(context, ticket);
  }
  return true;
}

// One that has left is missed only by a wait that names it.
void Proxy::note_fate(int rank) {
  const Fate fate = endpoint().fate_of(rank);
  last_words_[rank] = endpoint().describe(rank);
  store_release(&comm().fates[rank], static_cast<uint32_t>(fate));
  if (fate != Fate::kLeft && load_acquire(&comm().board->lost) == 0)
    store_release(&comm().board->lost, rank + 1);
}

void Proxy::fail(Trouble trouble) {
  if (!trouble_) trouble_ = std::move(trouble);
  store_release(&comm().board->is_alarmed, 1);
}

std::optional<Trouble> Proxy::take_trouble() {
  if (load_acquire(&comm().board->is_alarmed) == 0 && load_acquire(&comm().board->has_fault) == 0)
    return {};
  const Lock lock = transport_.lock();
  const std::optional<device::Fault> fault = queues_.take_fault();
  if (trouble_) {
    store_release(&comm().board->is_alarmed, 0);
    return std::exchange(trouble_, {});
  }
  if (!fault) return {};
  return Trouble{describe(*fault, comm(), [&](int rank) { return last_words_.at(rank); }),
                 is_bad_input(*fault)};
}

void Proxy::close(bool is_polite) {
  if (is_closing_.exchange(true)) return;
  if (thread_.joinable()) thread_.join();
  Lock lock = transport_.lock();
  const auto is_settled = [&] {
    return !drain() && !queues_.has_news() && endpoint().is_settled();
  };
  if (is_polite && await(lock, is_settled, shape_.timeout)) {
    endpoint().say_goodbye();
    await(lock, is_settled, kLongestGoodbye);
  }
  endpoint_.reset();
  store_release(&comm().board->is_stopped, 1);
  transport_.announce();
}

}  // namespace gpupath::onesided
