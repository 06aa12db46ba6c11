// The sending end of one connection: its chunks in flight, and how fast it has been.
#pragma once

#include <deque>
#include <functional>

#include "local.h"
#include "policy.h"
#include "stream.h"

namespace gpupath::transport {

enum class Outcome { kLanded, kRefused, kPeerGone };

// The transport's one primitive. The peer hears `note` once, after these bytes and all of the
// context's earlier ones have landed. With no bytes it is a small message.
struct Write {
  Context context = 0;
  std::string note = {};
  std::shared_ptr<Region> source = {};  // It must not change until `done`.
  size_t source_offset = 0;
  size_t bytes = 0;
  Target target = {};
  std::function<void(Outcome)> done = {};
};

struct Transfer {
  Write write;
  size_t cut_bytes = 0;
  int open_chunks = 0;
  bool is_refused = false;
  bool is_over = false;
};

struct Chunk {
  std::shared_ptr<Transfer> transfer;
  uint64_t index;
  size_t start, bytes;  // Within the write.
  PathId path = 0;      // The latest that was given it.
  PathId placed_by = 0;
  bool is_resent = false;
  bool has_landed = false;

  bool is_last() const { return start + bytes == transfer->write.bytes; }
  bool is_over() const { return has_landed || transfer->is_over; }
};

// What a peer's paths know together.
struct PeerView {
  uint32_t busy_nics = 0;
  // The least that a frame has taken to arrive, by two clocks that need not agree.
  double least_trip_s = std::numeric_limits<double>::infinity();
  Moment rated_at = {};
  std::function<void(const std::shared_ptr<Chunk>&, bool is_refused)> landed;
  std::function<void()> changed;
};

class Path final : public Watcher {
 public:
  Path(Local& local, PeerView& peer, PathId number, Lane on, Way by,
       std::unique_ptr<Stream> stream);

  void send(std::shared_ptr<Chunk> chunk);
  // Until it answers, the path is given nothing.
  void doubt();
  // Gives an idle path something to answer, so that its silence would show.
  void probe();
  // Closes it if it could still read a source that is about to be given back.
  void let_go();
  void close() { stream_.reset(); }

  void serve() override;
  bool has_news(bool will_sleep) override { return stream_ && stream_->has_news(will_sleep); }

  bool is_open() const { return stream_ != nullptr; }
  bool is_usable() const { return is_open() && !is_doubted_ && !is_silent; }
  bool is_idle() const { return frames_.empty(); }
  Duration waited(Moment now) const { return is_idle() ? 0s : now - waiting_since_; }
  bool is_overdue(Moment now) const;
  PathState state(bool is_borrowed, Standing standing) const;
  std::vector<std::shared_ptr<Chunk>> unlanded() const;

  const PathId id;
  const Lane lane;
  const Way way;
  bool is_silent = false;  // Its chunks were given to others. An ack ends that.
  bool has_failed = false;

 private:
  struct Frame {
    std::shared_ptr<Chunk> chunk;  // Null for a ping.
    size_t weight_bytes;
    Moment sent_at;
    Header header = {};
    std::string staged = {};
    bool has_begun = false;
    size_t written = 0;
  };

  void push(std::shared_ptr<Chunk> chunk, size_t weight_bytes);
  void guarded(void (Path::*work)());
  void write_frames();
  void begin(Frame& frame);
  void read_acks();
  void take_ack(const Ack& ack);
  double passed_over_s() const { return seconds(peer_.rated_at - rated_at_); }
  void count(const Frame& frame);
  void learn(const Ack& ack, Moment now, Moment sent_at, size_t bytes);

  Local& local_;
  PeerView& peer_;
  std::unique_ptr<Stream> stream_;
  std::deque<Frame> frames_;
  size_t frames_written_ = 0;  // Of those in `frames_`.
  uint64_t frames_acked_ = 0;
  size_t flying_bytes_ = 0;
  int flying_chunks_ = 0;
  std::array<char, 16 * sizeof(Ack)> acks_{};
  size_t ack_bytes_ = 0;
  bool is_doubted_ = false;
  bool is_on_trial_ = false;
  Moment waiting_since_, revived_at_, rated_at_;
  // The rate is the ratio of two sums that fade. They begin as a cautious guess.
  double recent_bytes_ = 2000;
  double recent_busy_s_ = 0.001;
  double round_trip_s_ = 0;
  double unqueued_trip_s_ = 0;
};

}  // namespace gpupath::transport
