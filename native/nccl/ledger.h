#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <unordered_map>

#include "events.h"

namespace profiler {

using Moment = std::chrono::steady_clock::time_point;

// Follows each operation from its enqueuing to its end, and turns events into the log's lines,
// which docs/recording.md defines. It belongs to one thread.
class Ledger {
 public:
  // `dropped` counts all the events that never came. If it has grown, each operation that is open
  // or in this batch may have lost some.
  void begin_batch(Moment now, uint64_t dropped);
  void take(const Event& event);
  // Write what has become known. When the process is ending, no more events are waited for.
  void review(int64_t time_ns, bool is_ending);

  std::string lines;  // Not yet in the file.

 private:
  struct Operation {
    Member member;
    int channels;
    bool is_collective;
    bool may_be_silent;  // It moves nothing between GPUs, so no channel need report.
    Moment heard_at;
    int begun = 0;
    int ended = 0;
    int open_flows = 0;
    bool is_start_written = false;
    bool is_partial = false;
    uint64_t first_gpu_ns = std::numeric_limits<uint64_t>::max();
    uint64_t last_gpu_ns = 0;
    int64_t end_time_ns = 0;
    std::map<int, uint64_t> net_bytes = {};
  };

  struct Flow {
    FlowBegan began;
    uint64_t bytes = 0;
  };

  void on(const Joined& event);
  void on(const Left& event);
  void on(const Enqueued& event);
  void on(const ChannelBegan& event);
  void on(const ChannelEnded& event);
  void on(const FlowBegan& event);
  void on(const FlowSent& event);
  void on(const FlowEnded& event);

  // Null if it has ended, or was never heard of.
  Operation* hear_of(uint64_t id);
  // True if its last line is written.
  bool settle(uint64_t id, Operation& operation, bool is_last_chance);

  Moment now_;
  Moment alive_at_ = std::chrono::steady_clock::now();
  std::map<uint64_t, Operation> open_;
  std::unordered_map<uint64_t, Flow> flows_;
  std::map<Member, uint64_t> latest_ended_;  // The last operation of which a channel has ended.
  bool is_batch_partial_ = false;
  uint64_t dropped_ = 0;
  uint64_t unfollowed_ = 0;
  uint64_t losses_written_ = 0;
};

}  // namespace profiler
