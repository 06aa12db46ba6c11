// What the members of a group tell each other.
#pragma once

#include <string>

#include "../transport/basics.h"

namespace gpupath::comm {

enum class Say : uint32_t {
  // In the group's data context, in order:
  kOffer,   // Opens a piece. A small piece follows the note.
  kLanded,  // A slice is in the place that was granted.
  // In its control context, where no bulk is ahead of them:
  kGrant,   // A Target follows: the place for a slice.
  kCredit,  // `bytes` of small pieces have been used up.
  kCheck,   // The sender has waited long in this operation.
  kAsk,     // What was your operation of this number?
  kAnswer,  // Its description follows, or nothing if it has not begun.
  kAbort,   // The reason follows.
  kMail,    // A part of a letter, whose last has a `tag` of 0.
};

struct Note {
  Say say;
  uint32_t tag = 0;
  uint64_t number = 0;  // Of the operation. Sends and receives have kBetweenTwo set.
  uint64_t slice = 0;
  uint64_t bytes = 0;  // Of the whole piece.
  uint64_t signature = 0;

  std::string with(std::string_view body) const {
    return std::string(transport::bytes_of(*this)).append(body);
  }
};

constexpr uint64_t kBetweenTwo = uint64_t{1} << 63;

}  // namespace gpupath::comm
