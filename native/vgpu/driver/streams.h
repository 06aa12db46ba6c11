#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "../driver_api.h"

namespace vgpu {

// Work for a stream. It becomes the event [tag, stream, fields], or [tag, stream, marker].
struct Command {
  std::string tag;
  std::string fields = {};
  uint64_t marker = 0;
  int stream_id = 0;
  std::function<void()> queued = {};  // If set, it is called once the event is sent.
};

// Both a captured graph and its executable form.
struct Graph {
  uint64_t id;
  int origin_stream_id;
  std::vector<Command> commands = {};
  std::vector<Stream*> capturing = {};
};

struct Stream {
  int id;
  int priority = 0;
  Graph* capture = nullptr;
};

// The stream behind a handle, which may be one of the names of the default stream.
Stream& resolve(Stream* handle);
int new_stream_id();

// Callers hold the driver's lock.
void submit(Stream* handle, Command command);

}  // namespace vgpu
