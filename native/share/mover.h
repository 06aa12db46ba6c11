// Threads that move chunks until each tier holds what the order allows. A source is given up only
// once its copy has landed, so a move that fails leaves the chunk whole.
#pragma once

#include "memory.h"

namespace gpupath::share {

class Mover {
 public:
  Mover(Monitor& monitor, Contexts& contexts, Gate& gate, Memory& memory, Store& store)
      : monitor_(monitor), contexts_(contexts), gate_(gate), memory_(memory), store_(store) {}

  // Sets aside room on the host for what the order will move there. Call it after each change.
  void prepare();
  // What lived in that context has gone with it.
  void forget(void* context);

  bool is_moving() const { return jobs_ > 0; }
  // What keeps memory from moving, or "".
  const std::string& trouble() const { return lack_.empty() ? failure_ : lack_; }

  size_t bytes_in = 0;
  size_t bytes_out = 0;

 private:
  enum class Move { kEvict, kLoad, kPin, kUnpin, kSink, kLift };

  struct Job {
    Move move;
    Chunk* chunk;
  };

  // All of a GPU's copies take one stream, so that the first chunk is not slowed by the next.
  struct Lane {
    void* context = nullptr;
    void* stream = nullptr;
    std::mutex queueing;
  };

  void serve();
  std::optional<Job> next_job();
  std::optional<Job> next_crossing(Gpu& gpu);
  std::optional<Job> next_on_host(Gpu& gpu);
  size_t pinned_room() const;

  // Each returns what went wrong, or "".
  std::string perform(Lock& lock, const Job& job);
  std::string evict(Lock& lock, Chunk& chunk);
  std::string load(Lock& lock, Chunk& chunk);
  std::string cross(Lock& lock, Chunk& chunk, bool is_inward);
  using Chooser = std::function<std::optional<Place>(Tier now)>;
  std::string relocate(Lock& lock, Chunk& chunk, const Chooser& choose);
  std::optional<Place> claim_pinned();
  Status open_lane(Lock& lock, Lane& lane, int device);

  Monitor& monitor_;
  Contexts& contexts_;
  Gate& gate_;
  Memory& memory_;
  Store& store_;
  std::map<int, Lane> lanes_;
  std::map<const Gpu*, size_t> leaving_;
  void* pool_context_ = nullptr;  // In which the pool is registered.
  bool has_threads_ = false;
  int jobs_ = 0;
  std::string lack_, failure_;
  Moment retry_at_ = {};
};

}  // namespace gpupath::share
