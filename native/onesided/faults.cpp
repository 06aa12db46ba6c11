#include "faults.h"

#include <sstream>

namespace gpupath::onesided {
namespace {

using device::Cause;
using device::Ending;

template <typename... Parts>
std::string joined(const Parts&... parts) {
  return (std::ostringstream() << ... << parts).str();
}

std::string what_it_did(const device::Fault& fault) {
  const auto [cause, peer, value, limit, detail, ending] = fault;
  const auto given = static_cast<device::i64>(value);
  const auto names = [&](const char* kind, device::i64 name) {
    return joined("names ", kind, " ", name, ", and there are ", limit);
  };
  const std::string sender = peer != device::kAnyRank ? joined(" from rank ", peer) : "";
  switch (cause) {
    case Cause::kPeer: return names("rank", peer);
    case Cause::kSignal: return names("signal", given);
    case Cause::kCounter: return names("counter", given);
    case Cause::kContext: return names("context", given);
    case Cause::kExpert:
      return joined("routes token ", detail, " to expert ", given, ", and there are ", limit);
    case Cause::kExpertTwice:
      return joined("routes token ", detail, " to expert ", given, " twice");
    case Cause::kOtherCall:
      return joined("and rank ", peer, " disagree: one dispatches, and the other combines");
    case Cause::kOffset:
      return joined("names ", detail, " bytes at offset ", given, " of rank ", peer,
                    "'s window, which has ", limit);
    case Cause::kSignalLate:
      return joined("waited for signal ", detail, " to reach ", limit,
                    ending == Ending::kPeerGone ? "" : sender, ", and saw ", value);
    case Cause::kCounterLate:
      return joined("waited for counter ", detail, " to reach ", limit, ", and saw ", value);
    case Cause::kBarrierLate: return joined("waited in a barrier for rank ", peer);
    case Cause::kFlushLate: return joined("waited for a flush of context ", detail);
    default: return joined("waited for room in the queue of context ", detail);
  }
}

}  // namespace

std::string describe(const device::Fault& fault, const device::Comm& comm,
                     const std::function<std::string(int rank)>& describe_rank) {
  std::string deed = joined("rank ", comm.rank, " ", what_it_did(fault));
  if (is_bad_input(fault)) return deed;
  std::string late = joined(deed, ": ", comm.timeout_ns / 1'000'000, " ms have passed");
  switch (fault.ending) {
    case Ending::kPeerGone: return joined(deed, ": ", describe_rank(fault.peer));
    case Ending::kProxyStopped:
      return joined(deed, ": the proxy of rank ", comm.rank, " has stopped");
    case Ending::kProxyStalled:
      return joined(late, ", and the proxy of rank ", comm.rank, " does not run");
    case Ending::kInterrupted: return joined(deed, ": it was interrupted");
    default: return late;
  }
}

}  // namespace gpupath::onesided
