// GPUs that several processes share. One small file stands for them: a process owns a page while it
// has a lock on that page's byte, so the kernel takes back the memory of one that dies, as a real
// driver does. Callers hold the driver's lock.
#pragma once

#include <chrono>
#include <cstddef>
#include <vector>

namespace vgpu::board {

using Moment = std::chrono::steady_clock::time_point;

// Whole pages of the one file that holds every GPU's memory.
struct Extent {
  size_t offset;
  size_t bytes;
};

// Empty if they do not fit. New memory holds rubbish.
std::vector<Extent> claim(size_t bytes, int device);
void release(const std::vector<Extent>& extents);
size_t free_bytes(int device);

int memory_file();
// All memory by its physical address, as a copy engine reaches it.
char* physical_memory();

// Books one direction of a GPU's PCIe link from `ready` on. Returns when the copy will have ended.
// Needs no lock.
Moment book_link(int device, bool is_inward, size_t bytes, Moment ready);

}  // namespace vgpu::board
