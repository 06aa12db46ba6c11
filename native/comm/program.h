// One rank's part in one operation. gpupath/comm/programs.py makes these from schedules.
#pragma once

#include <string>
#include <vector>

#include "../transport/basics.h"
#include "reduce.h"

namespace gpupath::comm {

using namespace transport;

// A piece this small travels inside its note, so its send waits for no receive.
constexpr size_t kEagerBytes = 32 * kKiB;

enum class Action { kSend, kReceive, kReduce };

struct Step {
  Action action;
  int peer;
  uint32_t tag;  // Pairs a send with its receive.
};

// A run of bytes, and what happens to it in order. Pieces do not wait for each other, and nor do
// the slices of one piece, which is what pipelines a schedule.
struct Piece {
  size_t buffer;
  size_t offset;
  size_t bytes;
  std::vector<Step> steps;
};

struct Program {
  std::string description;  // Ranks must agree on it.
  std::vector<Piece> pieces;
  size_t slice_bytes;
  size_t lanes;  // How many slices of a piece are under way at once.
  Type type = Type::kUInt8;
  Fold fold = Fold::kSum;
};

}  // namespace gpupath::comm
