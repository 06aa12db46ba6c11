// What cuMemAlloc and its kin hand out. Small pieces share slabs, so that they move too.
#pragma once

#include "memory.h"

namespace gpupath::share {

struct Piece {
  size_t bytes;  // As asked for.
  size_t span;
  Allocation* allocation;
  void* context;  // It goes with this one. Null for stream-ordered memory, which outlives all.
  uint64_t id;
  bool is_cached = false;
};

// A stream, and for the default ones whose it is.
using StreamKey = std::pair<void*, uintptr_t>;

class Heap {
 public:
  Heap(Contexts& contexts, Memory& memory) : contexts_(contexts), memory_(memory) {}

  Status allocate(Lock& lock, Gpu& gpu, void* context, size_t bytes, char** address);
  // No work may still use it.
  Status free(Lock& lock, char* address);
  void free_all_of(Lock& lock, void* context);

  // The piece in use that holds the address, or null.
  const std::pair<char* const, Piece>* find(const char* address) const;

  // Keeps a piece that was freed in a stream's order, for that stream or for after the event. With
  // no event it waits for the next drain.
  void cache(char* address, StreamKey stream, void* event);
  // Null if none fits.
  char* reuse(Gpu& gpu, size_t bytes, StreamKey stream);
  // Frees what is cached and no longer used. With `waits`, all that has an event.
  void trim(Lock& lock, bool waits = false);

  // Lets another GPU reach this one's pieces, now and from now on. They must be resident.
  Status grant(Gpu& gpu, const CUmemAccessDesc& access);

  // Memory of the driver's own making, which is only counted.
  void count_fixed(Gpu& gpu, char* address, size_t bytes);
  void uncount_fixed(char* address);

  std::map<void*, int> pool_devices;  // Of the pools that we stand in for.

 private:
  struct Cached {
    char* address;
    StreamKey stream;
    void* event;
    uint64_t ticket;
  };

  struct Gap {
    size_t bytes;
    Allocation* slab;
  };

  // Slabs serve one GPU and one context.
  struct Gaps {
    std::map<char*, Gap> by_address;
    std::set<std::pair<size_t, char*>> by_size;

    void add(char* address, Gap gap);
    Gap remove(char* address);
  };

  Status create(Lock& lock, Gpu& gpu, size_t bytes, Allocation** made);
  bool is_unused(const Cached& cached) const;

  Contexts& contexts_;
  Memory& memory_;
  std::map<char*, Piece> pieces_;
  std::map<std::pair<Gpu*, void*>, Gaps> gaps_;
  std::multimap<size_t, Cached> cached_;  // By span.
  std::map<Gpu*, View> peers_;            // Only their access is used.
  std::map<char*, std::pair<Gpu*, size_t>> fixed_;
  uint64_t last_id_ = uint64_t{1} << 62;  // Clear of the driver's.
};

}  // namespace gpupath::share
