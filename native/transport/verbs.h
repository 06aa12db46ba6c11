// RDMA NICs. libibverbs is loaded on first use, and none of its types leave verbs.cpp.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "stream.h"

namespace gpupath::transport {

class Relay;

struct VerbsPort {
  std::string device;  // Empty if the NIC is used over TCP.
  int port = 1;
  int gid_index = 0;
};

class Registration : Pinned {
 public:
  virtual ~Registration() = default;
  uint32_t local_key = 0;
  uint32_t remote_key = 0;
};

// One end of a reliable connection. Frames travel as sends, and payloads as RDMA writes.
class QueuePair : public Stream {
 public:
  virtual QueuePairCard card() const = 0;
  // `socket` made the introduction, and stays to tell of the peer's death.
  virtual void connect(const QueuePairCard& peer, File socket) = 0;
};

// How a queue pair reaches memory at both ends.
struct VerbsRoute {
  size_t remote_nic = 0;
  Relay* relay = nullptr;
  int gpu = kOnHost;  // The one beside the NIC, through which other GPUs' memory is relayed.
};

class VerbsNic : Pinned {
 public:
  static std::shared_ptr<VerbsNic> open(const VerbsPort& port);
  virtual ~VerbsNic() = default;

  // Null if the NIC refuses it. GPU memory goes by DMA-BUF, or else by nvidia-peermem.
  virtual std::unique_ptr<Registration> add_memory(std::span<char> memory, int device) = 0;
  virtual std::unique_ptr<QueuePair> make_queue_pair(const VerbsRoute& route) = 0;
};

}  // namespace gpupath::transport
