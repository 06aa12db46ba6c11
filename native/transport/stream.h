// A connection as ordered bytes, over TCP, shared memory or verbs. No call waits, and each throws
// Error once the connection is lost.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "basics.h"
#include "wire.h"

namespace gpupath::transport {

class Region;

// A chunk's payload and where it is bound.
struct Placement {
  Region& source;
  size_t source_offset;
  size_t bytes;
  const Target& target;
  size_t target_offset;  // From the start of the target's region.
};

class Stream : Pinned {
 public:
  virtual ~Stream() = default;

  // Each returns how many bytes it moved. Less than all means that an event will come.
  virtual size_t read(std::span<char> into) = 0;
  virtual size_t write(std::span<const std::string_view> parts) = 0;

  // Has the hardware write straight into the target, ahead of whatever is written next. False if it
  // cannot. The source must then stay until the chunk is acknowledged or the stream is gone.
  virtual bool place(const Placement& /*placement*/) { return false; }

  virtual std::vector<int> files() const = 0;
  virtual bool is_in_memory() const { return false; }
  virtual bool has_news(bool /*will_sleep*/) { return false; }
};

std::unique_ptr<Stream> tcp_stream(File socket);

// The caller makes the memory, and passes it to the callee over `socket`, which then only wakes a
// sleeper and tells of a death.
File make_shared_rings();
std::unique_ptr<Stream> shared_stream(File socket, const File& rings, bool is_caller);

// Bytes read without waiting; 0 if there are none yet.
size_t read_socket(int socket, std::span<char> into);

}  // namespace gpupath::transport
