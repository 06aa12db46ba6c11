// The host's three tiers. Each block of a chunk that is off the GPU lies in exactly one of them.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "pool.h"
#include "spill.h"

namespace gpupath::share {

enum class Tier { kDisk, kPageable, kPinned };

struct Place {
  Tier tier;
  uint32_t slot = 0;  // In the pool or the spill file.
};

// Where a chunk's blocks are while it is off the GPU.
class HostCopy {
 public:
  HostCopy() = default;
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;
  ~HostCopy();

  // Gives each block an address in pageable memory, which costs nothing until it is used.
  bool make_pages(size_t bytes);
  char* page(size_t index) const;
  size_t bytes_in(Tier tier) const;

  std::vector<Place> places;

 private:
  std::span<char> mapping_;
};

class Store {
 public:
  // Makes sure of pageable memory or disk for `bytes`, within the credits. The pool does not count,
  // so that it can always be emptied. Returns why there is no room, or "".
  std::string secure(size_t bytes, size_t pageable_credit, size_t disk_credit);
  // Gives back the disk that is set aside and not needed.
  void trim();

  std::optional<Place> claim(Tier tier);
  // Pageable memory within the credit, and then disk. Past the credit, rather than fail.
  Place claim_unpinned();
  void release(const HostCopy& copy, size_t index, Place place);
  void release(HostCopy& copy);

  size_t bytes_in(Tier tier) const { return bytes_[static_cast<size_t>(tier)]; }
  size_t bytes() const { return bytes_[0] + bytes_[1] + bytes_[2]; }
  size_t pageable_limit() const { return pageable_limit_; }
  bool has_disk_room() const { return spill_.reserved() * kBlockBytes > bytes_in(Tier::kDisk); }
  HostReport report() const;

  // These two need no lock. A block on disk has no address.
  char* address(const HostCopy& copy, size_t index, Place place) const;
  // Returns errno's value or 0.
  int copy_block(const HostCopy& copy, size_t index, Place to, Place from) const;

  Pool pool;

 private:
  size_t room() const { return pageable_limit_ + spill_.reserved() * kBlockBytes; }

  Spill spill_;
  std::array<size_t, 3> bytes_ = {};
  size_t pageable_limit_ = 0;
  size_t wanted_ = 0;
};

}  // namespace gpupath::share
