// The table of a program's movable memory. An allocation keeps its addresses, while the chunks
// behind them come and go.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>

#include "gate.h"
#include "store.h"

namespace gpupath::share {

struct Allocation;

// What moves to or from a GPU at a time: one of the driver's handles.
struct Chunk {
  Chunk(Allocation& owner, size_t offset, size_t bytes)
      : owner(owner), offset(offset), bytes(bytes) {}

  Allocation& owner;
  const size_t offset, bytes;
  uint64_t handle = 0;  // While it is on the GPU.
  HostCopy copy;        // While it is not.
};

// How soon a chunk could be loaded.
enum Nearness : size_t { kOnDisk, kPageable, kPartlyPinned, kPinned };
Nearness nearness_of(const Chunk& chunk);

// Chunks that are not being moved, in the order of a key.
using Shelf = std::set<std::pair<size_t, Chunk*>>;

struct Gpu {
  int device;
  std::string uuid;
  size_t total_bytes;
  size_t chunk_bytes;
  size_t movable = 0;
  size_t resident = 0;  // Of the movable, with those on their way in or out.
  size_t fixed = 0;
  size_t asked = 0;
  Shelf on = {};   // By size.
  Shelf off = {};  // By nearness.
};

// A range of addresses that shows an allocation from its start.
struct View {
  char* address;
  size_t bytes;
  std::vector<CUmemAccessDesc> access;

  void grant(const CUmemAccessDesc& granted);
};

struct Allocation {
  Gpu& gpu;
  CUmemAllocationProp properties;
  // The first is ours, and whole. Copies go through it, since the others may forbid them.
  std::vector<View> views = {};
  std::deque<Chunk> chunks = {};
  int moving = 0;  // How many chunks are off their shelves. Nothing else may change meanwhile.
  bool is_fixed = false;

  char* home() const { return views[0].address; }
  size_t bytes() const { return views[0].bytes; }
};

// These need no lock, if the allocation is kept from changing.
Status show(const Chunk& chunk, const View& view);
void hide(const Chunk& chunk, const View& view);
// Gives the chunk new memory on its GPU, in every view.
Status back(Chunk& chunk);
void unback(Chunk& chunk);

// Such as GPU-5c5a0f6e-..., as NVML writes it.
std::string uuid_text(const CUuuid& uuid);

class Memory {
 public:
  Memory(Monitor& monitor, Gate& gate, Store& store)
      : monitor_(monitor), gate_(gate), store_(store) {}

  // Null if there is no such device.
  Gpu* gpu(int device);
  bool is_resident() const;

  // Waits until the daemon has made room for `bytes` more, and calls `use` with the gate held and
  // the lock released. If that succeeds, the bytes stay counted as movable.
  Status with_credit(Lock& lock, Gpu& gpu, size_t bytes, const std::function<Status()>& use);
  void uncount(Gpu& gpu, size_t bytes);

  Status create(Lock& lock, Gpu& gpu, size_t bytes, const CUmemAllocationProp& properties,
                Allocation** made);
  Status await_rest(Lock& lock, const Allocation& allocation);
  // It must be at rest, and no work may still use it.
  void destroy(Allocation& allocation);
  // Keeps it where it is for good. It must be resident.
  void fix(Allocation& allocation);

  void shelve(Chunk& chunk);
  void unshelve(Chunk& chunk);

  std::map<int, Gpu> gpus;
  uint64_t asks = 0;
  size_t largest_chunk = 0;

 private:
  Status await_credit(Lock& lock, Gpu& gpu, size_t bytes);

  Monitor& monitor_;
  Gate& gate_;
  Store& store_;
  std::map<const Allocation*, std::unique_ptr<Allocation>> allocations_;
  bool is_asking_ = false;
};

}  // namespace gpupath::share
