// Device addresses, which are this host's. Callers hold the driver's lock.
#pragma once

#include <map>

#include "../driver_api.h"

namespace vgpu {

constexpr size_t kPageBytes = size_t{2} << 20;

// Physical memory. With real memory it is a file, so that it can be mapped anywhere. Otherwise its
// content does not outlive a mapping.
struct Backing {
  size_t bytes = 0;
  int device = 0;
  int file = -1;
};

struct Range {
  size_t bytes;
  Backing backing = {};  // Its own, if cuMemAlloc made it. Otherwise it only names a device.
};

std::map<char*, Range>& ranges();
// The one that holds `pointer`, or null.
std::pair<char* const, Range>* range_at(const void* pointer);

size_t whole_pages(size_t bytes);
Status reserve(void** pointer, size_t bytes);
// False if no range starts there.
bool unreserve(void* pointer);

// It counts against its GPU until it is destroyed.
Status make_backing(Backing& made, size_t bytes, int device);
void destroy(const Backing& backing);
void map(void* pointer, size_t bytes, const Backing& backing, int protection);

}  // namespace vgpu
