// In a simulation, device memory is address space that is never committed. Only the pages under
// small tensors are touched, so a full GPU costs the host a few megabytes.
#include "address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <ranges>

#include "device.h"
#include "memory.h"

namespace vgpu {
namespace {

// PyTorch's allocator breaks ties by address, so addresses must be the same in every run. They
// go down from a fixed top, in a range that Linux leaves alone.
constexpr uintptr_t kTop = uintptr_t{48} << 40;
constexpr uintptr_t kBottom = uintptr_t{32} << 40;

// A refusal here is this machine's, and must not look like a full GPU.
void map_or_exit(void* pointer, size_t bytes, int protection, int flags, int file) {
  flags |= file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
  if (mmap(pointer, bytes, protection, flags, file, 0) != MAP_FAILED) return;
  std::perror(
      "gpupath: GPU memory is address space that is never touched, and this machine refuses it. "
      "Lift `ulimit -v`, `ulimit -d` or strict overcommit, and use --host-memory as the cap. mmap");
  _exit(1);
}

}  // namespace

std::map<char*, Range>& ranges() {
  static auto* instance = new std::map<char*, Range>;
  return *instance;
}

std::pair<char* const, Range>* range_at(const void* pointer) {
  char* const address = static_cast<char*>(const_cast<void*>(pointer));
  auto after = ranges().upper_bound(address);
  if (after == ranges().begin()) return nullptr;
  auto& found = *--after;
  return address < found.first + found.second.bytes ? &found : nullptr;
}

size_t whole_pages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

Status reserve(void** pointer, size_t bytes) {
  uintptr_t end = kTop;
  for (const auto& [address, range] : std::views::reverse(ranges())) {
    const auto start = std::bit_cast<uintptr_t>(address);
    if (end - (start + range.bytes) >= bytes) break;
    end = start;
  }
  if (bytes > end - kBottom) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = std::bit_cast<void*>(end - bytes);
  map_or_exit(*pointer, bytes, PROT_NONE, MAP_FIXED_NOREPLACE, -1);
  ranges()[static_cast<char*>(*pointer)] = {bytes};
  return CUDA_SUCCESS;
}

bool unreserve(void* pointer) {
  const auto range = ranges().extract(static_cast<char*>(pointer));
  if (!range.empty()) munmap(pointer, range.mapped().bytes);
  return !range.empty();
}

Status make_backing(Backing& made, size_t bytes, int device) {
  if (bytes > static_cast<size_t>(sheet().memory_bytes) ||
      !hold("allocations", static_cast<int64_t>(bytes), device)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  made = {bytes, device};
  if (!sheet().has_real_memory) return CUDA_SUCCESS;
  made.file = memfd_create("gpupath-vgpu", MFD_CLOEXEC);
  if (ftruncate(made.file, static_cast<off_t>(bytes)) == 0) return CUDA_SUCCESS;
  destroy(made);
  return CUDA_ERROR_OUT_OF_MEMORY;
}

void destroy(const Backing& backing) {
  if (backing.file >= 0) close(backing.file);
  hold("allocations", -static_cast<int64_t>(backing.bytes), backing.device);
}

void map(void* pointer, size_t bytes, const Backing& backing, int protection) {
  map_or_exit(pointer, bytes, protection, MAP_FIXED, backing.file);
  madvise(pointer, bytes, MADV_NOHUGEPAGE);  // Or touching one scalar would commit 2 MiB.
}

}  // namespace vgpu
