// Carries what kernels queue onto the transport. It takes the transport's lock itself.
#pragma once

#include "endpoint.h"
#include "queues.h"

namespace gpupath::onesided {

struct Trouble {
  std::string text;
  bool is_bad_input;
};

// A thread that waits in the proxy calls this now and then, if it has one, and stops at true.
inline thread_local bool (*is_interrupted)() = nullptr;

class Proxy : Pinned {
 public:
  Proxy(Transport& transport, const Shape& shape, std::optional<uint64_t> scramble_seed = {});
  ~Proxy();

  Calling calling();
  // All ranks call these two in one order, and wait for each other. They throw Error.
  void meet(const std::vector<Calling>& ranks, int node_size);
  uint32_t add_window(std::shared_ptr<Region> region);
  void remove_window(uint32_t window);

  const device::Comm& comm() const { return queues_.comm; }
  // Sends what is queued now, in place of the proxy's thread.
  void serve();
  // The first since the last call.
  std::optional<Trouble> take_trouble();

  // Ends all waits. If it `is_polite` it first lets what was sent land, and others do not miss it.
  void close(bool is_polite);

 private:
  static bool help(void* proxy, bool (*is_done)(const void*), const void* question);
  void run();
  bool drain();
  bool forward(int context, const device::Descriptor& asked, uint64_t ticket);
  bool await(Lock& lock, const std::function<bool()>& is_done, Duration timeout);
  void note_fate(int rank);
  void fail(Trouble trouble);
  Endpoint& endpoint();

  Transport& transport_;
  const Shape shape_;
  Queues queues_;
  std::optional<Endpoint> endpoint_;     // Until it closes.
  std::vector<std::string> last_words_;  // By rank, of those that have gone.
  std::optional<Trouble> trouble_;
  Moment pinged_at_;
  std::atomic<bool> is_closing_ = false;
  std::thread thread_;
};

}  // namespace gpupath::onesided
