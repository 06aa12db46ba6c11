// Runs programs: matches sends with receives, and moves each slice with the transport's write.
#pragma once

#include <map>
#include <set>

#include "notes.h"
#include "program.h"
#include "scratch.h"

namespace gpupath::comm {

struct Member {
  PeerId id;
  int global_rank;
};

struct Buffers {
  std::array<void*, 2> bases = {};
  int device = kOnHost;
};

struct Operation : Pinned {
  // Takes every `lanes`-th slice of one piece through its steps.
  struct Lane {
    Operation* operation;
    const Piece* piece;
    size_t slice;
    size_t scratch_offset;
    size_t step = 0;
    bool has_opened = false;  // The step's offer or grant has been sent.
    bool has_heard_offer = false;
    int unlanded = 0;  // Writes of this slice.
  };

  std::shared_ptr<const Program> program;
  uint64_t number = 0;
  uint64_t signature = 0;
  std::array<std::shared_ptr<Region>, 2> regions;
  std::array<RegionKey, 2> keys = {};  // 0 until a peer needs to write there.
  Scratch* scratch = nullptr;
  std::vector<Lane> lanes;
  size_t unfinished = 0;  // Lanes and writes.
  Moment moved_at;
  std::atomic<bool> is_over = false;  // The one member that may be read without the lock.
  bool has_failed = false;
};

// An Error from any call means that the group has failed, and `drop_all` must follow.
class Exchange : Pinned {
 public:
  // It uses `context` and the next. `fail` is for errors that arise in the transport's callbacks.
  Exchange(Transport& transport, Context context, const std::vector<Member>& members,
           std::function<void(const std::string&)> fail);

  void start(const std::shared_ptr<Operation>& operation, const Buffers& buffers);
  void hear(int peer, const Note& note, std::string_view body);
  void tell(int peer, const Note& note, std::string_view body = {});
  // Ends every operation as failed. No buffer is touched after this.
  void drop_all();

  const std::set<std::shared_ptr<Operation>>& running() const { return running_; }
  std::set<int> awaited_by(const Operation& operation) const;
  bool has_note_against(uint64_t number, uint64_t signature) const;
  bool has_offer(int peer, uint64_t number, uint32_t tag) const;

  std::string gpu_kernel;  // reduce.h, compiled.

 private:
  using Lane = Operation::Lane;

  struct Key {
    uint64_t number;
    int peer;
    uint32_t tag;
    Say say;
    uint64_t slice;

    auto operator<=>(const Key&) const = default;
  };

  struct Heard {
    Note note;
    std::string body;
  };

  struct Credit {
    size_t lent_bytes = 0;  // Small pieces that the peer may still hold.
    size_t used_bytes = 0;  // The peer's, that we have not yet reported.
    std::vector<Lane*> waiting;
  };

  void lay_lanes(Operation& operation, int device);
  void advance(Lane& lane);
  bool send(Lane& lane, const Step& step);
  bool receive(Lane& lane, const Step& step);
  void apply_small(Lane& lane, const Step& step, const std::string& bytes);
  void apply(Lane& lane, const Step& step, const char* arrived);
  std::optional<Heard> await(Lane& lane, const Step& step, Say say);
  void write(Lane& lane, int peer, Write write);
  void finish_part(Operation& operation);
  void release(Operation& operation);

  Transport& transport_;
  const Context data_, control_;
  const std::vector<Member>& members_;
  const std::function<void(const std::string&)> fail_;
  ScratchPool pool_;
  std::set<std::shared_ptr<Operation>> running_;
  std::map<Key, Heard> heard_;
  std::map<Key, Lane*> waiting_;
  std::map<int, Credit> credits_;
};

}  // namespace gpupath::comm
