// Which NICs of this host their owners are using, shared by all of one user's processes.
#pragma once

#include <atomic>

#include "basics.h"

namespace gpupath::transport {

enum class Direction { kSending, kReceiving };

// A mark is a time, so it runs out by itself if its owner dies. Borrowers write nothing.
class Board : Pinned {
 public:
  explicit Board(uint64_t host);
  ~Board();

  void mark(uint32_t address, Direction direction, Moment now);
  bool is_busy(uint32_t address, Direction direction, Moment now) const;

 private:
  std::atomic<int64_t>& mark_of(uint32_t address, Direction direction) const;

  const uint64_t host_;
  std::atomic<int64_t>* marks_;
};

// Equal for processes that share a kernel and a network namespace.
uint64_t this_host();

}  // namespace gpupath::transport
