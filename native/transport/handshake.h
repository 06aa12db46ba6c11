// Making connections, in which each end proves that it knows the callee's key.
#pragma once

#include <functional>
#include <list>

#include "local.h"
#include "stream.h"

namespace gpupath::transport {

// One attempt at a path, from a source port of its own.
//
// It first knocks with a time to live of 2. The router that drops the knock names itself, and so
// the way that this port hashes to. Only if that way is wanted does it connect from that port.
class Dial final : public Watcher {
 public:
  Dial(Local& local, const Card& peer, Lane on, std::function<bool(Way)> is_wanted);

  void serve() override;
  void tick(Moment now);

  const Lane lane;
  const PathId id = random_value<PathId>() | 1;
  Way way = kUnknownWay;
  bool is_over = false;
  std::unique_ptr<Stream> stream;  // Null if it failed or was not wanted.
  std::string failure;
  bool was_refused = false;  // The host answered that nobody listens.

 private:
  enum class Stage { kKnocking, kConnecting, kAwaitingNonce, kAwaitingGreeting };

  void attempt(const std::function<void()>& step);
  void open(Stage stage);
  void advance();
  void connect_if_wanted();
  void greet();
  void finish();

  Local& local_;
  const Card peer_;
  const std::function<bool(Way)> is_wanted_;
  Stage stage_ = Stage::kKnocking;
  Moment deadline_;
  File socket_, rings_;
  uint16_t port_ = 0;
  std::unique_ptr<QueuePair> queue_pair_;
  const uint64_t nonce_ = random_value<uint64_t>();
  std::string heard_;
};

struct Admitted {
  PeerId sender;
  PathId path;
  size_t nic;
  std::unique_ptr<Stream> stream;
};

// Listens on one NIC, or with Lane::kInMemory to this host alone.
class Door final : public Watcher {
 public:
  Door(Local& local, size_t nic, std::function<void(Admitted)> admit);
  ~Door() override;

  void serve() override;
  // True while a caller has yet to prove itself.
  bool tick(Moment now);

 private:
  class Caller;

  Local& local_;
  const size_t nic_;
  const std::function<void(Admitted)> admit_;
  File socket_;
  std::list<Caller> callers_;
};

}  // namespace gpupath::transport
