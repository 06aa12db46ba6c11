// What a program and the daemon tell each other. share/messages.py explains each field. Every
// message holds the whole state, so a new daemon needs only the next one.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace gpupath::share {

constexpr int kProtocolVersion = 1;

enum class Mode { kHold, kLoad, kRun };

struct Grant {
  size_t credit = 0;
  size_t shown = 0;
};

struct Order {
  uint64_t epoch = 0;
  Mode mode = Mode::kHold;
  uint64_t nudges = 0;
  uint64_t refused = 0;
  uint64_t answered = 0;
  bool is_contended = false;
  bool prefetch = false;
  bool stop_again = false;
  int64_t priority = 0;
  bool is_paused = false;
  bool is_ending = false;
  size_t away = 0;
  size_t pinned = 0;
  size_t pageable = 0;
  size_t disk = 0;
  int64_t timeout_s = 600;
  std::map<std::string, Grant> grants;  // By the GPU's UUID.
  std::string reason = "no daemon answers";

  Grant grant(const std::string& uuid) const;
};

struct GpuReport {
  std::string uuid;
  size_t movable, resident, fixed, asked;
};

struct HostReport {
  size_t secured, pinned, pageable, pageable_held, disk, disk_held;
};

struct Report {
  bool is_open, is_drained, wants, must_run, is_woken;
  uint64_t asks, queries;
  size_t bytes_in, bytes_out, largest_chunk;
  HostReport host;
  std::vector<GpuReport> gpus;
  std::string trouble;
  std::set<std::string> notes;
};

Order read_order(const std::string& line);
std::string write_hello(uint32_t token, const std::string& gang);
// It repeats what a new daemon must know of the order that is in force.
std::string write_report(const Report& report, const Order& order);

}  // namespace gpupath::share
