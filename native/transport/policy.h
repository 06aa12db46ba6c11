// Which path a chunk takes, and when. Pure, so that a simulation can run the same rules.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace gpupath::transport {

constexpr size_t kMostChunkBytes = size_t{512} << 10;
// A borrower has at most this many chunks on a path, which bounds how long the owner waits.
constexpr int kMostBorrowedChunks = 8;

// A path that is passed over is not measured, so after this long it gets a chunk all the same.
constexpr double kRateLastsS = 0.1;

// How willingly a path is used. A later one serves only while no path has an earlier one.
enum class Standing { kWelcome, kOffPlan, kOwnerBusy };

struct PathState {
  double bytes_per_s;
  double round_trip_s;  // Without the wait in queues on the way out.
  size_t flying_bytes;
  int flying_chunks;
  bool is_borrowed;  // Its NIC, at either end, is another rank's.
  Standing standing;
  double passed_over_s = 0;  // How much older its rate is than the newest of the peer's paths.
};

struct Choice {
  size_t path;
  size_t bytes;
};

// The path on which a message too small to stripe arrives first. It borrows no NIC if it need not.
std::optional<size_t> choose_for_small(std::span<const PathState> paths);

// Where the next chunk of `waiting_bytes` goes, or nothing if it does better to wait.
std::optional<Choice> choose_for_chunk(std::span<const PathState> paths, size_t waiting_bytes);

// A rate limit. It is lower for the first `busy_s` of each period, when a higher job sends.
struct Pace {
  double bytes_per_s = 0;  // 0 is no limit.
  double busy_bytes_per_s = 0;
  double anchor_s = 0;  // The start of some period, in Unix time.
  double period_s = 0;  // 0 is no windows.
  double busy_s = 0;

  double limit_at(double unix_time_s) const;
};

}  // namespace gpupath::transport
