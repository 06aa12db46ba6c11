#pragma once

#include <string>
#include <string_view>

namespace vgpu {

// Lines to the timing engine, sent in batches, and its one-line answers. A rank cannot go on
// without the engine, so any failure here ends the process with a message.
class Channel {
 public:
  void open(int socket);
  // Forget the socket, which belongs to the parent of this forked process.
  void abandon();
  bool is_open() const { return socket_ >= 0; }

  void send(std::string_view line);
  void flush();
  std::string ask(std::string_view line);

 private:
  int socket_ = -1;
  std::string unsent_;
};

}  // namespace vgpu
