// Virtual memory, and memory that another process maps.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <set>
#include <string>

#include "../control.h"
#include "address_space.h"
#include "device.h"
#include "recorder.h"

namespace vgpu {
namespace {

struct Mappings {
  uint64_t last_handle = 0;
  std::map<uint64_t, Backing> backings;
  std::set<void*> mapped;
};

Mappings& mappings() {
  static auto* instance = new Mappings;
  return *instance;
}

struct Shared {
  pid_t owner;
  Backing backing;
};

static_assert(sizeof(Shared) <= sizeof(IpcHandle));

Status refuse(const char* call) {
  gpupath_refuse(call);
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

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
  return unreserve(pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

VGPU_API Status cuMemCreate(uint64_t* handle, size_t bytes,
                            const AllocationPropertiesHead* properties, uint64_t /*flags*/) {
  const auto lock = lock_driver();
  if (bytes % kPageBytes != 0) return CUDA_ERROR_INVALID_VALUE;
  const int device = properties->location.id;
  if (device < 0 || device >= sheet().count) return CUDA_ERROR_INVALID_DEVICE;
  Backing made;
  if (const Status status = make_backing(made, bytes, device)) return status;
  mappings().backings[*handle = ++mappings().last_handle] = made;
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemRelease(uint64_t handle) {
  const auto lock = lock_driver();
  const auto released = mappings().backings.extract(handle);
  if (released.empty()) return CUDA_ERROR_INVALID_VALUE;
  destroy(released.mapped());
  return CUDA_SUCCESS;
}

// As on a GPU, the memory cannot be touched until access to it is set.
VGPU_API Status cuMemMap(void* pointer, size_t bytes, size_t offset, uint64_t handle,
                         uint64_t /*flags*/) {
  const auto lock = lock_driver();
  auto* range = range_at(pointer);
  const auto found = mappings().backings.find(handle);
  if (range == nullptr || found == mappings().backings.end() || offset != 0 ||
      bytes > found->second.bytes || !mappings().mapped.insert(pointer).second) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  range->second.backing.device = found->second.device;
  map(pointer, bytes, found->second, PROT_NONE);
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemSetAccess(void* pointer, size_t bytes) {
  const auto lock = lock_driver();
  if (!mappings().mapped.contains(pointer)) return CUDA_ERROR_INVALID_VALUE;
  mprotect(pointer, bytes, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

VGPU_API Status cuMemUnmap(void* pointer, size_t bytes) {
  const auto lock = lock_driver();
  if (range_at(pointer) == nullptr) return CUDA_ERROR_INVALID_VALUE;
  std::set<void*>& mapped = mappings().mapped;
  mapped.erase(mapped.lower_bound(pointer),
               mapped.lower_bound(static_cast<char*>(pointer) + bytes));
  map(pointer, bytes, {}, PROT_NONE);
  return CUDA_SUCCESS;
}

VGPU_API Status cuIpcGetMemHandle(IpcHandle* handle, void* pointer) {
  if (!sheet().has_real_memory) return refuse(__func__);
  const auto lock = lock_driver();
  const auto* range = range_at(pointer);
  if (range == nullptr || range->second.backing.file < 0) return CUDA_ERROR_INVALID_VALUE;
  const Shared shared{getpid(), range->second.backing};
  *handle = {};
  std::memcpy(handle->reserved, &shared, sizeof shared);
  return CUDA_SUCCESS;
}

VGPU_API Status cuIpcOpenMemHandle_v2(void** pointer, IpcHandle handle, unsigned /*flags*/) {
  if (!sheet().has_real_memory) return refuse(__func__);
  const auto lock = lock_driver();
  Shared shared{};
  std::memcpy(&shared, handle.reserved, sizeof shared);
  auto& [owner, backing] = shared;
  const std::string path = "/proc/" + std::to_string(owner) + "/fd/" + std::to_string(backing.file);
  backing.file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (backing.file < 0) return CUDA_ERROR_INVALID_HANDLE;
  const Status status = reserve(pointer, backing.bytes);
  if (status == CUDA_SUCCESS) {
    map(*pointer, backing.bytes, backing, PROT_READ | PROT_WRITE);
    range_at(*pointer)->second.backing.device = backing.device;
  }
  close(backing.file);
  return status;
}

VGPU_API Status cuIpcCloseMemHandle(void* pointer) { return cuMemAddressFree(pointer, 0); }

// There is no DMA-BUF to give. A NIC can register the memory by its address.
VGPU_API Status cuMemGetHandleForAddressRange() { return CUDA_ERROR_NOT_SUPPORTED; }

VGPU_HARMLESS(cuFlushGPUDirectRDMAWrites)

}  // namespace vgpu
