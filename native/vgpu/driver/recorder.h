#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "channel.h"

namespace vgpu {

// One lock guards all of the driver's state. It stays held while the engine is asked.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_driver();

// The main thread, autograd's, and any that multiplies or communicates drive the simulated clock.
// The others, such as NCCL's watchdog or a data prefetcher, are bystanders: they work beside the
// host at real-time moments, so must cost it nothing.
bool drives_clock();
void start_driving_clock();

// What the host has done since the last event. The engine turns it into time.
struct HostWork {
  std::atomic<int64_t> outer_operators, inner_operators;
  int64_t launches = 0;
  int64_t calls = 0;
  int64_t waited_ns = 0;
};

// Writes the process's events in order, each after the host work that led to it.
class Recorder {
 public:
  void attach(int socket);
  // In a process that a simulated rank started, whose GPU work nothing would time.
  bool is_stray() const;

  void emit(std::string_view event);
  // For an event that takes no time, and so need not follow the host work before it.
  void remark(std::string_view event) { channel_.send(event); }
  void flush() { channel_.flush(); }
  std::string ask(std::string_view event);
  // The number of an operator's description, which is sent only once.
  size_t operator_id(const char* description);

  void count_launch() { work.launches += drives_clock(); }
  void count_call() { work.calls += drives_clock(); }
  int64_t clock_ns();
  // How many times there has been work, to tell whether a thread only spins.
  uint64_t activity() const;

  // Markers number the points in streams that events stand for.
  uint64_t new_marker() { return ++last_marker_; }
  uint64_t last_marker() const { return last_marker_; }
  void settle();
  bool is_settled(uint64_t marker) const { return marker <= settled_marker_; }

  HostWork work;

 private:
  void emit_host_work();

  Channel channel_;
  std::unordered_map<std::string, size_t> operator_ids_;
  uint64_t last_marker_ = 0;
  uint64_t settled_marker_ = 0;
  uint64_t activity_ = 0;
  // The engine's last word on the clock, good until there is more work.
  int64_t clock_ns_ = 0;
  uint64_t activity_at_clock_ = 0;
};

Recorder& recorder();

}  // namespace vgpu
