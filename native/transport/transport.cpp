#include "transport.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>

namespace gpupath::transport {
namespace {

constexpr Duration kBusyTick = 2ms;
constexpr Duration kIdleTick = 100ms;
constexpr Duration kProbeInterval = 50ms;
constexpr Duration kCallerSpins = 200us;
// Our own thread stands aside this long, so that a caller in a tight loop wakes nobody.
constexpr Duration kCallerMayReturn = 1ms;

}  // namespace

Transport::Transport(const Settings& settings)
    : local_(settings),
      receiver_(local_, [this](PeerId sender, Context context, std::string_view note) {
        const auto found = listeners_.find(context);
        if (found != listeners_.end()) found->second->on_signal(sender, note);
      }) {
  add_door(Lane::kInMemory);
  // The job's signals are not for our thread, which inherits this mask.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  thread_ = std::thread(&Transport::run, this);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

Transport::~Transport() {
  {
    const Lock held = lock();
    is_stopping_ = true;
    local_.poller.wake();
  }
  thread_.join();
}

void Transport::open_nics(const std::vector<Nic>& nics, size_t own) {
  if (!local_.nics.empty()) throw Error("the NICs are already open");
  if (nics.size() > kMostNics || own >= nics.size()) throw Error("a rank uses 1 to 8 NICs");
  for (const Nic& nic : nics) {
    const size_t number = local_.nics.size();
    const bool has_verbs = !nic.verbs.device.empty();
    local_.card.nics[number] = {parse_address(nic.address), 0, has_verbs};
    local_.nics.push_back({has_verbs ? VerbsNic::open(nic.verbs) : nullptr, nic.gpu});
    add_door(number);
  }
  local_.card.nic_count = nics.size();
  local_.card.own_nic = own;
}

void Transport::meet(const Card& card) {
  if (!card.is_sound()) throw Error("a peer's card is malformed");
  const auto wake = [this, id = card.id] {
    Peer& peer = peer_of(id);
    if (!std::exchange(peer.awaits_pump, true)) to_pump_.push_back(&peer);
  };
  Card& known = peers_.try_emplace(card.id, local_, card, wake).first->second.routes.card;
  if (known.nic_count == 0) known = card;
}

Target Transport::target(RegionKey key, size_t offset) {
  Region* region = local_.regions.find(key);
  if (region == nullptr) throw Error("that region is not open");
  Target target{key, offset, reinterpret_cast<uint64_t>(region->at(0)), {}, region->ipc};
  for (size_t nic = 0; nic < local_.nics.size(); ++nic) {
    if (!local_.nics[nic].verbs) continue;
    const Registration* registered = region->on(*local_.nics[nic].verbs);
    target.remote_keys[nic] = registered != nullptr ? registered->remote_key : 0;
  }
  return target;
}

void Transport::forget(Context context) {
  listeners_.erase(context);
  receiver_.forget(context);
  for (auto& [id, peer] : peers_) peer.cancel(context);
}

void Transport::write(PeerId id, Write write) {
  const size_t source_bytes = write.source ? write.source->size() : 0;
  if (!fits(write.source_offset, write.bytes, source_bytes))
    throw Error("a write passes its source");
  if (write.note.size() > kMostNoteBytes) throw Error("a note is over 64 KiB");
  Peer& peer = peer_of(id);
  if (peer.routes.paths.empty()) ticked_at_ = {};  // A tick dials.
  is_busy_ = true;
  peer.queue(std::move(write));
}

void Transport::flush() {
  pump();
  local_.poller.wake();
}

void Transport::poll(Lock& lock) {
  turn(lock, 0s);
  caller_left_at_ = Clock::now();
}

bool Transport::wait(Lock& lock, const std::function<bool()>& is_done, Moment deadline) {
  flush();
  ++spinning_;
  Moment now = Clock::now();
  for (Moment news_at = now; !is_done() && now < std::min(news_at + kCallerSpins, deadline);) {
    const bool has_news = turn(lock, 0s);
    if (!has_news) std::this_thread::yield();
    turnstile_.let_others_in();
    now = Clock::now();
    if (has_news) news_at = now;
  }
  --spinning_;
  caller_left_at_ = now;
  if (is_done()) return true;

  ++sleeping_;
  handed_over_.notify_one();
  const bool has_ended = announced_.wait_until(lock, deadline, is_done);
  --sleeping_;
  return has_ended;
}

void Transport::steer(PeerId id, std::vector<Way> ways, int pacer) {
  Peer& peer = peer_of(id);
  peer.routes.planned_ways = std::move(ways);
  peer.pacer = &pacers_[pacer];
}

bool Transport::is_drained() const {
  return std::ranges::all_of(peers_, [](const auto& entry) { return entry.second.is_drained(); });
}

Peer& Transport::peer_of(PeerId id) {
  const auto found = peers_.find(id);
  if (found == peers_.end()) throw Error("that peer has not been met");
  return found->second;
}

void Transport::add_door(size_t nic) {
  doors_.emplace_back(local_, nic, [this](Admitted caller) { receiver_.admit(std::move(caller)); });
}

void Transport::run() {
  pthread_setname_np(pthread_self(), "gpupath net");
  Lock held = lock();
  while (!is_stopping_) {
    if (spinning_ > 0 || (sleeping_ == 0 && Clock::now() - caller_left_at_ < kCallerMayReturn)) {
      handed_over_.wait_for(held, kCallerMayReturn);
    } else {
      turn(held, is_busy_ ? kBusyTick : kIdleTick);
      turnstile_.let_others_in();
    }
  }
}

bool Transport::turn(Lock& lock, Duration patience) {
  const bool has_news = local_.poller.turn(lock, to_pump_.empty() ? patience : 0s);
  // After the poll, so that a path is never taken for silent while its acks lie unread.
  if (const Moment now = Clock::now(); now - ticked_at_ >= kBusyTick / 2) tick(now);
  is_busy_ |= has_news;
  pump();
  return has_news;
}

void Transport::tick(Moment now) {
  ticked_at_ = now;
  is_busy_ = false;
  receiver_.tick();
  for (Door& door : doors_) is_busy_ |= door.tick(now);
  // A collective would otherwise meet one fault on each of its hops in turn.
  if (now - probed_at_ > kProbeInterval && std::exchange(local_.suspects_a_fault, false)) {
    probed_at_ = now;
    for (auto& [id, peer] : peers_) std::ranges::for_each(peer.routes.paths, &Path::probe);
  }
  for (auto& [id, peer] : peers_) is_busy_ |= peer.tick(now);
  // A listener may stop listening as it is called.
  for (auto next = listeners_.begin(); next != listeners_.end();) {
    const auto [context, listener] = *next;
    is_busy_ |= listener->on_tick(now);
    next = listeners_.upper_bound(context);
  }
}

void Transport::pump() {
  for (Peer* peer : to_pump_) {
    peer->awaits_pump = false;
    peer->pump();
  }
  to_pump_.clear();
}

}  // namespace gpupath::transport
