// Waits for sockets and rings, and serves whoever watches them.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "basics.h"

namespace gpupath::transport {

// A mutex that a thread in a busy loop can hand to those who wait for it.
class Turnstile {
 public:
  void lock() {
    ++waiting_;
    mutex_.lock();
    --waiting_;
  }
  void unlock() { mutex_.unlock(); }

  void let_others_in() {
    unlock();
    for (int turn = 0; turn < 100 && waiting_ > 0; ++turn) std::this_thread::yield();
    lock();
  }

 private:
  std::mutex mutex_;
  std::atomic<int> waiting_ = 0;
};

using Lock = std::unique_lock<Turnstile>;

class Poller;

class Watcher : Pinned {
 public:
  explicit Watcher(Poller& poller);
  virtual ~Watcher();

  // Files are edge-triggered, so it must use them up or call `again`. It may not destroy a watcher.
  virtual void serve() = 0;
  // For what arrives in memory. With `will_sleep` it first asks to be woken by a file.
  virtual bool has_news(bool /*will_sleep*/) { return false; }

 protected:
  void watch(int file);
  void watch_memory();
  void again();

 private:
  friend Poller;
  Poller& poller_;
  const uint64_t id_;
  bool is_ready_ = false;
};

class Poller : Pinned {
 public:
  Poller();

  // Serves all that is ready, and says whether anything was. While it sleeps it frees the lock,
  // and another thread may call it with no patience.
  bool turn(Lock& lock, Duration patience);
  void wake();

 private:
  friend Watcher;
  void mark(Watcher& watcher);
  void look_at_memory(bool will_sleep);

  File epoll_;
  File bell_;
  bool is_asleep_ = false;
  // By id, since an event may outlive its watcher.
  uint64_t last_id_ = 0;
  std::unordered_map<uint64_t, Watcher*> watchers_;
  std::vector<Watcher*> in_memory_;
  std::vector<uint64_t> ready_, serving_;
};

}  // namespace gpupath::transport
