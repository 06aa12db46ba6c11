// The two ends of one of NCCL's connections. The receiver grants places, and the sender writes
// there. Every call, and each constructor and destructor, needs the transport's lock.
#pragma once

#include <deque>

#include "../transport/transport.h"
#include "net_abi.h"

namespace gpupath::net {

using namespace transport;
using nccl::net::Status;

constexpr int kMostParts = 8;

struct Failure : Error {
  Failure(Status code, const std::string& reason) : Error(reason), status(code) {}
  Status status;
};

// What NCCL carries from the receiver to the sender.
struct Handle {
  Card card;
  Context context;  // Towards the receiver. The next leads back.
};

static_assert(sizeof(Handle) <= nccl::net::kHandleBytes);

struct Memory {
  std::shared_ptr<Region> region;
  RegionKey key = 0;  // 0 on a sender, whose memory no peer may write.

  size_t offset_of(const void* data, size_t bytes) const;
};

class End;

struct Request {
  End* end = nullptr;  // Null while it is free.
  int parts = 0;
  int unfinished = 0;
  std::array<int, kMostParts> sizes = {};
};

// One part of a receive, as its sender is told of it.
struct Place {
  uint32_t request;
  uint32_t part;
  int64_t tag;
  uint64_t bytes;
  Target target;
};

class End : Listener, Pinned {
 public:
  ~End() override;

  virtual Memory add_memory(std::shared_ptr<Region> region) { return {std::move(region)}; }
  // For a caller that has to wait. Throws Failure once waiting is in vain.
  void check();

  Transport& transport;

 protected:
  End(Transport& on, Context hears, Context says, Duration timeout, size_t most_requests);

  Request* free_request();
  void say(std::string note) { transport.write(peer_, {says_, std::move(note)}); }

  const Context hears_, says_;
  PeerId peer_ = 0;  // 0 until the sender has introduced itself.
  std::vector<Request> requests_;
  std::optional<Failure> failure_;

 private:
  const Duration timeout_;
  Moment checked_at_ = Clock::now();
};

class SendingEnd final : public End {
 public:
  SendingEnd(Transport& on, const Handle& handle, Duration timeout);

  // Null if it must be asked again.
  Request* send(const Memory& memory, const void* data, size_t bytes, int tag);

 private:
  void on_signal(PeerId sender, std::string_view note) override;

  std::deque<std::vector<Place>> receives_;
};

class ReceivingEnd final : public End {
 public:
  struct Part {
    const Memory* memory;
    const void* data;
    size_t bytes;
    int tag;
  };

  ReceivingEnd(Transport& on, Duration timeout);

  Handle handle() const { return {transport.card(), hears_}; }
  bool is_connected() const { return peer_ != 0; }
  Memory add_memory(std::shared_ptr<Region> region) override;
  // Null if it must be asked again.
  Request* receive(std::span<const Part> parts);

 private:
  ReceivingEnd(Transport& on, Context context, Duration timeout);
  void on_signal(PeerId sender, std::string_view note) override;
};

}  // namespace gpupath::net
