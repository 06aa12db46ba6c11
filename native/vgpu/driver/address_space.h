// Device addresses, which are this host's. Callers hold the driver's lock.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "../driver_api.h"
#include "board.h"

namespace vgpu {

constexpr size_t kPageBytes = size_t{2} << 20;

// Physical memory, which counts against its GPU while a handle or a mapping keeps it. Real memory
// lies in a file, so that it can be mapped anywhere. Other memory's content ends with a mapping.
struct Backing {
  Backing(size_t bytes, int device) : bytes(bytes), device(device) {}
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  ~Backing();

  size_t bytes;
  int device;
  bool is_own = true;  // Otherwise another process counts it.
  int file = -1;       // Of its own. On a board it has extents instead.
  std::vector<board::Extent> extents;
};

struct Mapping {
  size_t bytes;
  std::shared_ptr<Backing> backing;
  std::map<int, int> access = {};  // Flags, by device.
};

struct Range {
  size_t bytes;
  bool is_allocation = false;  // The driver mapped it, as for cuMemAlloc.
};

std::map<char*, Range>& ranges();
std::map<char*, Mapping>& mappings();

// The entry of such a table that holds `pointer`, or null.
template <typename Table>
Table::value_type* entry_at(Table& table, const void* pointer) {
  char* const address = static_cast<char*>(const_cast<void*>(pointer));
  auto after = table.upper_bound(address);
  if (after == table.begin()) return nullptr;
  auto& found = *--after;
  return address < found.first + found.second.bytes ? &found : nullptr;
}

size_t whole_pages(size_t bytes);
Status reserve(void** pointer, size_t bytes);
// False if no range starts there.
bool unreserve(void* pointer);

// Null if it does not fit.
std::shared_ptr<Backing> make_backing(size_t bytes, int device);
// With no backing, it maps memory that nothing counts.
void map(void* pointer, size_t bytes, const Backing* backing, int protection);
// Gives `backing` a range of its own, in which it can be used at once.
Status place(void** pointer, const std::shared_ptr<Backing>& backing);

}  // namespace vgpu
