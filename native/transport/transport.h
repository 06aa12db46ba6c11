// One process's end of the transport. docs/transport.md explains how it works.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <map>
#include <thread>

#include "inbound.h"
#include "peer.h"

namespace gpupath::transport {

// Is called with the transport's lock held, by whichever thread is moving bytes. It may call the
// transport, but must not wait or throw.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual void on_signal(PeerId sender, std::string_view note) = 0;
  // Every few milliseconds for as long as it returns true, and else ten times a second.
  virtual bool on_tick(Moment /*now*/) { return false; }
};

// Every call but `lock` needs the lock.
class Transport : Pinned {
 public:
  explicit Transport(const Settings& settings);
  ~Transport();

  Lock lock() { return Lock(turnstile_); }

  // Until this is called, only this host can reach it. Once only.
  void open_nics(const std::vector<Nic>& nics, size_t own);
  const Card& card() const { return local_.card; }
  void meet(const Card& peer);

  Regions& regions() { return local_.regions; }
  Target target(RegionKey key, size_t offset);

  // A context may be used once: its numbering does not survive `forget`.
  void listen(Context context, Listener& listener) { listeners_[context] = &listener; }
  // Stops listening, and drops what is unsent. Sources are free on return.
  void forget(Context context);

  // Queues it. Outside a listener, `flush` or `wait` must follow.
  void write(PeerId peer, Write write);
  void flush();
  // Moves what it can without waiting, for a caller with a loop of its own.
  void poll(Lock& lock);
  // Moves bytes itself while they come fast, and else sleeps. False if the deadline came first.
  bool wait(Lock& lock, const std::function<bool()>& is_done, Moment deadline);
  // Makes waiting threads ask their question again.
  void announce() { announced_.notify_all(); }

  // `ways` is a preference: others serve when these fail. Peers that name one pacer share it.
  void steer(PeerId peer, std::vector<Way> ways, int pacer);
  Pacer& pacer(int name) { return pacers_[name]; }
  const Routes& routes_to(PeerId peer) { return peer_of(peer).routes; }
  bool is_drained() const;
  const Counters& counters() const { return local_.counters; }
  uint64_t relayed_bytes() const { return local_.relay ? local_.relay->carried_bytes : 0; }

 private:
  Peer& peer_of(PeerId id);
  void add_door(size_t nic);
  void run();
  bool turn(Lock& lock, Duration patience);
  void tick(Moment now);
  void pump();

  Turnstile turnstile_;
  Local local_;
  std::map<Context, Listener*> listeners_;
  Receiver receiver_;
  std::list<Door> doors_;
  std::map<int, Pacer> pacers_;
  std::map<PeerId, Peer> peers_;
  std::vector<Peer*> to_pump_;

  Moment ticked_at_, probed_at_, caller_left_at_;
  bool is_busy_ = false;
  int spinning_ = 0;
  int sleeping_ = 0;
  bool is_stopping_ = false;
  std::condition_variable_any announced_, handed_over_;
  std::thread thread_;
};

}  // namespace gpupath::transport
