// The program's contexts, and a thread that waits for their work to end. That wait may never
// return, so no thread of the program makes it on our behalf.
#pragma once

#include <shared_mutex>
#include <vector>

#include "monitor.h"

namespace gpupath::share {

struct Context {
  void* handle;
  int device;
  bool is_primary;
};

class Contexts {
 public:
  explicit Contexts(Monitor& monitor) : monitor_(monitor) {}

  void add(const Context& context);
  void remove(void* handle);
  const std::vector<Context>& all() const { return all_; }

  // Has all work that is queued now waited for. Synchronizing would break a capture, so that
  // starts only once there is none.
  uint64_t settle();
  bool has_settled(uint64_t ticket) const { return settled_ >= ticket; }
  // Lets a wait that is under way finish, unless it has lasted too long to hope for that.
  void await_settled(Lock& lock, uint64_t ticket);

  void begin_capture(Lock& lock);
  void end_capture();
  bool is_capturing() const { return captures_ > 0; }

  // Our threads share this while they use a context, and destroying one takes it. Take it first.
  std::shared_mutex in_use;

 private:
  void serve();

  Monitor& monitor_;
  std::vector<Context> all_;
  int captures_ = 0;
  uint64_t requested_ = 0;
  uint64_t begun_ = 0;
  uint64_t settled_ = 0;
  Moment begun_at_ = {};
};

}  // namespace gpupath::share
