// An end's memory regions, side by side in one buffer.
#pragma once

#include <optional>

#include "../transport/gpu.h"
#include "plan.h"

namespace gpupath::traffic {

// On a NUMA node or a GPU.
class Buffer : Pinned {
 public:
  Buffer(const Plan& plan, size_t size);
  ~Buffer();

  Owned<ibv_mr> add_to(ibv_pd* domain, std::span<char> part) const;

  std::span<char> bytes;

 private:
  const int gpu_;
  std::optional<GpuMemory> on_gpu_;
};

struct Verified {
  uint64_t right_bytes = 0, wrong_bytes = 0;
};

class Regions {
 public:
  Regions(const Plan& plan, ibv_pd* domain);

  uint64_t address(size_t region) const;
  const ibv_mr& operator[](size_t region) const { return *regions_[region]; }

  // Of what has landed since the last call. Every source holds one pattern with no zero in it, and
  // a target is zeroed as it is read, so it can be read while traffic runs.
  Verified verify() const;

  const size_t stride;

 private:
  char expected(size_t offset) const;

  const Plan& plan_;
  Buffer buffer_;
  std::vector<Owned<ibv_mr>> regions_;
};

}  // namespace gpupath::traffic
