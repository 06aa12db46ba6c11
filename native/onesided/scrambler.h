// Makes the transport as unkind as the guarantees allow, so that a program which relies on more
// goes wrong at once. A source is free before its bytes have left, and a write lands late, after
// those that follow it, unless a strong signal needs it.
#pragma once

#include <random>

#include "../transport/transport.h"

namespace gpupath::onesided {

using namespace transport;

enum class Vouches { kForNothing, kForItself, kForAllBefore };

class Scrambler {
 public:
  using Send = std::function<void(int peer, Write write)>;

  Scrambler(uint64_t seed, Send send) : chance_(seed), send_(std::move(send)) {}

  void take(int peer, Write write, Vouches vouches);
  void release_due(Moment now);
  bool is_empty() const { return held_.empty(); }

 private:
  struct Held {
    int peer;
    Write write;
    Moment due;
  };

  void release(const std::function<bool(const Held&)>& goes);

  std::mt19937_64 chance_;
  const Send send_;
  std::vector<Held> held_;
};

}  // namespace gpupath::onesided
