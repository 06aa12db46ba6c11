// The writes that wait for one peer, cut into chunks as its paths have room.
#pragma once

#include <deque>
#include <map>

#include "pacer.h"
#include "routes.h"

namespace gpupath::transport {

class Peer : Pinned {
 public:
  // `wake` asks for `pump` to be called soon.
  Peer(Local& local, const Card& card, std::function<void()> wake);

  void queue(Write write);
  void pump();
  // True while anything is awaited.
  bool tick(Moment now);
  // Its writes are dropped unanswered, and their sources are free on return.
  void cancel(Context context);

  bool is_drained() const { return open_transfers_ == 0; }

  PeerView view;
  Routes routes;
  Pacer* pacer = nullptr;  // Other peers may share it.
  bool awaits_pump = false;

 private:
  struct Line {
    std::deque<std::shared_ptr<Transfer>> waiting;
    uint64_t next_index = 0;
  };

  std::optional<std::pair<Path*, size_t>> choose(size_t payload_bytes, size_t all_bytes,
                                                 Moment now);
  void survey(Moment now);
  void give(Path& path, std::shared_ptr<Chunk> chunk, Moment now);
  bool cut(Line& line, Moment now);
  void resend(Moment now);
  void land(const std::shared_ptr<Chunk>& chunk, bool is_refused);
  void end(Transfer& transfer, std::optional<Outcome> outcome);
  void end_all(std::optional<Context> context, std::optional<Outcome> outcome);

  Local& local_;
  std::map<Context, Line> lines_;
  std::deque<std::shared_ptr<Chunk>> orphans_;  // Their paths went silent.
  size_t waiting_bytes_ = 0;
  size_t open_transfers_ = 0;
  std::optional<Moment> bulk_at_;

  std::vector<Path*> usable_;
  std::vector<PathState> states_;
};

}  // namespace gpupath::transport
