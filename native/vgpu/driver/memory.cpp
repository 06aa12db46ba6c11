// Device memory is host address space that is never committed. Only the pages under small
// tensors are touched, so a full GPU costs the host a few megabytes.
#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <ranges>

#include "../json.h"
#include "device.h"
#include "recorder.h"

namespace vgpu {
namespace {

constexpr size_t kPageBytes = size_t{2} << 20;
// PyTorch's allocator breaks ties by address, so addresses must be the same in every run. They
// go down from a fixed top, in a range that Linux leaves alone.
constexpr uintptr_t kTop = uintptr_t{48} << 40;
constexpr uintptr_t kBottom = uintptr_t{32} << 40;
constexpr int kUncommitted = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

using Ranges = std::map<uintptr_t, size_t>;

struct Memory {
  Ranges device, pinned;
  std::map<std::string, int64_t> held;
  int64_t used_bytes = 0;
};

Memory& memory() {
  static auto* instance = new Memory;
  return *instance;
}

uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

size_t whole_pages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

bool contains(const Ranges& ranges, const void* pointer) {
  auto after = ranges.upper_bound(address_of(pointer));
  if (after == ranges.begin()) return false;
  const auto [start, bytes] = *--after;
  return address_of(pointer) < start + bytes;
}

// A refusal here is this machine's, and must not look like a full GPU.
void map_or_exit(void* pointer, size_t bytes, int protection, int flags) {
  if (mmap(pointer, bytes, protection, kUncommitted | flags, -1, 0) != MAP_FAILED) return;
  std::perror(
      "gpupath: GPU memory is address space that is never touched, and this machine refuses it. "
      "Lift `ulimit -v`, `ulimit -d` or strict overcommit, and use --host-memory as the cap. mmap");
  _exit(1);
}

// Replace the pages of a reserved range with untouched ones.
void remap(void* pointer, size_t bytes, int protection) {
  map_or_exit(pointer, bytes, protection, MAP_FIXED);
  madvise(pointer, bytes, MADV_NOHUGEPAGE);  // Or touching one scalar would commit 2 MiB.
}

Status reserve(void** pointer, size_t bytes) {
  uintptr_t end = kTop;
  for (const auto& [start, taken] : std::views::reverse(memory().device)) {
    if (end - (start + taken) >= bytes) break;
    end = start;
  }
  if (bytes > end - kBottom) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = reinterpret_cast<void*>(end - bytes);  // NOLINT(performance-no-int-to-ptr)
  map_or_exit(*pointer, bytes, PROT_NONE, MAP_FIXED_NOREPLACE);
  memory().device[address_of(*pointer)] = bytes;
  return CUDA_SUCCESS;
}

// The size of the range that was unmapped; 0 if there is none at `pointer`.
size_t unmap(Ranges& ranges, void* pointer) {
  const auto range = ranges.extract(address_of(pointer));
  if (range.empty()) return 0;
  munmap(pointer, range.mapped());
  return range.mapped();
}

bool take(size_t bytes) {
  return bytes <= static_cast<size_t>(sheet().memory_bytes) &&
         hold("allocations", static_cast<int64_t>(bytes));
}

void give_back(size_t bytes) { hold("allocations", -static_cast<int64_t>(bytes)); }

}  // namespace

bool hold(const std::string& holder, int64_t bytes) {
  if (memory().used_bytes + bytes > sheet().memory_bytes) return false;
  memory().used_bytes += bytes;
  recorder().remark(json::array("held", holder, memory().held[holder] += bytes));
  return true;
}

MemoryType memory_type(const void* pointer) {
  if (contains(memory().device, pointer)) return CU_MEMORYTYPE_DEVICE;
  return contains(memory().pinned, pointer) ? CU_MEMORYTYPE_HOST : kPageable;
}

VGPU_API Status cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
  const auto lock = lock_driver();
  *total_bytes = sheet().memory_bytes;
  *free_bytes = sheet().memory_bytes - memory().used_bytes;
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemAlloc_v2(void** pointer, size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  const auto lock = lock_driver();
  bytes = whole_pages(bytes);
  if (!take(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (const Status status = reserve(pointer, bytes)) {
    give_back(bytes);
    return status;
  }
  remap(*pointer, bytes, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemFree_v2(void* pointer) {
  const auto lock = lock_driver();
  const size_t bytes = unmap(memory().device, pointer);
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  give_back(bytes);
  // Freeing waits for the GPU, which is why a job that is short of memory crawls.
  return cuCtxSynchronize();
}

VGPU_API Status cuMemGetAllocationGranularity(size_t* bytes, const void* /*properties*/,
                                              int /*option*/) {
  *bytes = kPageBytes;
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemAddressReserve(void** pointer, size_t bytes, size_t /*alignment*/,
                                    void* /*hint*/, uint64_t /*flags*/) {
  const auto lock = lock_driver();
  return reserve(pointer, whole_pages(bytes));
}

VGPU_API Status cuMemAddressFree(void* pointer, size_t /*bytes*/) {
  const auto lock = lock_driver();
  return unmap(memory().device, pointer) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// A handle to physical memory is just its size: content does not outlive a mapping.
VGPU_API Status cuMemCreate(uint64_t* handle, size_t bytes, const void* /*properties*/,
                            uint64_t /*flags*/) {
  const auto lock = lock_driver();
  *handle = bytes;
  return take(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

VGPU_API Status cuMemRelease(uint64_t handle) {
  const auto lock = lock_driver();
  give_back(handle);
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemMap(void* pointer, size_t bytes, size_t /*offset*/, uint64_t /*handle*/,
                         uint64_t /*flags*/) {
  const auto lock = lock_driver();
  if (!contains(memory().device, pointer)) return CUDA_ERROR_INVALID_VALUE;
  remap(pointer, bytes, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemUnmap(void* pointer, size_t bytes) {
  const auto lock = lock_driver();
  if (!contains(memory().device, pointer)) return CUDA_ERROR_INVALID_VALUE;
  remap(pointer, bytes, PROT_NONE);
  return CUDA_SUCCESS;
}

VGPU_HARMLESS(cuMemSetAccess)

VGPU_API Status cuMemHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  bytes = std::max<size_t>(bytes, 1);
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kUncommitted, -1, 0);
  if (*pointer == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  return cuMemHostRegister_v2(*pointer, bytes, flags);
}

VGPU_API Status cuMemFreeHost(void* pointer) {
  const auto lock = lock_driver();
  return unmap(memory().pinned, pointer) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

VGPU_API Status cuMemHostRegister_v2(void* pointer, size_t bytes, unsigned /*flags*/) {
  const auto lock = lock_driver();
  memory().pinned[address_of(pointer)] = bytes;
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemHostUnregister(void* pointer) {
  const auto lock = lock_driver();
  return memory().pinned.erase(address_of(pointer)) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

VGPU_API Status cuPointerGetAttribute(void* value, PointerAttribute attribute,
                                      const void* pointer) {
  const auto lock = lock_driver();
  const MemoryType type = memory_type(pointer);
  if (type == kPageable) return CUDA_ERROR_INVALID_VALUE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *static_cast<int*>(value) = type; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *static_cast<const void**>(value) = pointer; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *static_cast<int*>(value) = current_device(); break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

}  // namespace vgpu
