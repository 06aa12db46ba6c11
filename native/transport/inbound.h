// The receiving end: payloads go into regions, and signals come out once and in order.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "handshake.h"

namespace gpupath::transport {

class Receiver : Pinned {
 public:
  using Deliver = std::function<void(PeerId, Context, std::string_view note)>;

  Receiver(Local& local, Deliver deliver);
  ~Receiver();

  void admit(Admitted admitted);
  void tick();
  void forget(Context context);

 private:
  class Inbound;

  // Of one context from one peer.
  struct Order {
    uint64_t next = 0;
    std::map<uint64_t, std::optional<std::string>> early;  // Each with its signal's note, if any.

    bool has(uint64_t index) const { return index < next || early.contains(index); }
  };

  bool has(PeerId sender, const Header& header) const;
  void arrive(PeerId sender, const Header& header, std::optional<std::string_view> note);
  void fence(PeerId sender, PathId path);

  Local& local_;
  const Deliver deliver_;
  std::map<std::pair<Context, PeerId>, Order> orders_;
  std::vector<Context> forgotten_;
  std::list<Inbound> inbound_;
  std::vector<char> bin_ = std::vector<char>(64 * kKiB);
};

}  // namespace gpupath::transport
