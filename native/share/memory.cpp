#include "memory.h"

#include <algorithm>
#include <bit>
#include <cstdio>

namespace gpupath::share {
namespace {

// A switch takes one chunk longer than its copies, and each chunk costs a few calls.
constexpr size_t kChunksOfGpu = 64;
constexpr size_t kLargestChunkBytes = size_t{128} << 20;
// Memory that the daemon counts as free may still be a dying program's, or newly the desktop's.
constexpr auto kRetryTime = 3s;

size_t shown_bytes(const Chunk& chunk, const View& view) {
  return std::min(chunk.bytes, view.bytes - std::min(view.bytes, chunk.offset));
}

std::pair<Shelf&, size_t> place_on_shelf(const Chunk& chunk) {
  if (chunk.handle != 0) return {chunk.owner.gpu.on, chunk.bytes};
  return {chunk.owner.gpu.off, nearness_of(chunk)};
}

void take_down(Allocation& allocation) {
  for (Chunk& chunk : allocation.chunks) unback(chunk);
  REAL(cuMemAddressFree, allocation.home(), allocation.bytes());
}

Status put_up(Allocation& allocation) {
  View& home = allocation.views[0];
  Status status = REAL(cuMemAddressReserve, &home.address, home.bytes, 0, nullptr, 0);
  if (status != CUDA_SUCCESS) return status;
  for (Chunk& chunk : allocation.chunks) {
    if (status == CUDA_SUCCESS) status = back(chunk);
  }
  if (status != CUDA_SUCCESS) take_down(allocation);
  return status;
}

}  // namespace

Nearness nearness_of(const Chunk& chunk) {
  const size_t pinned = chunk.copy.bytes_in(Tier::kPinned);
  if (pinned > 0) return pinned == chunk.bytes ? kPinned : kPartlyPinned;
  return chunk.copy.bytes_in(Tier::kPageable) > 0 ? kPageable : kOnDisk;
}

void View::grant(const CUmemAccessDesc& granted) {
  std::erase_if(access, [&](const CUmemAccessDesc& held) {
    return held.location.type == granted.location.type && held.location.id == granted.location.id;
  });
  if (granted.flags != 0) access.push_back(granted);
}

Status show(const Chunk& chunk, const View& view) {
  const size_t bytes = shown_bytes(chunk, view);
  if (bytes == 0) return CUDA_SUCCESS;
  char* const address = view.address + chunk.offset;
  Status status = REAL(cuMemMap, address, bytes, 0, chunk.handle, 0);
  if (status != CUDA_SUCCESS || view.access.empty()) return status;
  status = REAL(cuMemSetAccess, address, bytes, view.access.data(), view.access.size());
  if (status != CUDA_SUCCESS) hide(chunk, view);
  return status;
}

void hide(const Chunk& chunk, const View& view) {
  const size_t bytes = shown_bytes(chunk, view);
  if (bytes > 0 && chunk.handle != 0) REAL(cuMemUnmap, view.address + chunk.offset, bytes);
}

Status back(Chunk& chunk) {
  uint64_t handle = 0;
  Status status = REAL(cuMemCreate, &handle, chunk.bytes, &chunk.owner.properties, 0);
  if (status != CUDA_SUCCESS) return status;
  chunk.handle = handle;
  for (const View& view : chunk.owner.views) {
    if (status == CUDA_SUCCESS) status = show(chunk, view);
  }
  if (status != CUDA_SUCCESS) unback(chunk);
  return status;
}

void unback(Chunk& chunk) {
  if (chunk.handle == 0) return;
  for (const View& view : chunk.owner.views) hide(chunk, view);
  REAL(cuMemRelease, chunk.handle);
  chunk.handle = 0;
}

std::string uuid_text(const CUuuid& uuid) {
  std::string text = "GPU";
  for (size_t index = 0; index < sizeof uuid.bytes; ++index) {
    if (index <= 10 && index % 2 == 0 && index != 2) text += '-';
    for (const int shift : {4, 0}) text += "0123456789abcdef"[uuid.bytes[index] >> shift & 15];
  }
  return text;
}

Gpu* Memory::gpu(int device) {
  if (const auto known = gpus.find(device); known != gpus.end()) return &known->second;
  CUuuid uuid{};
  size_t total = 0;
  if (REAL(cuDeviceGetUuid_v2, &uuid, device) != CUDA_SUCCESS ||
      REAL(cuDeviceTotalMem_v2, &total, device) != CUDA_SUCCESS) {
    return nullptr;
  }
  const size_t chunk =
      std::clamp(std::bit_floor(total / kChunksOfGpu), kBlockBytes, kLargestChunkBytes);
  return &gpus.emplace(device, Gpu{device, uuid_text(uuid), total, chunk}).first->second;
}

bool Memory::is_resident() const {
  return store_.bytes() == 0 && std::ranges::all_of(gpus, [](const auto& entry) {
           return entry.second.resident == entry.second.movable;
         });
}

// One ask at a time, so that the daemon's refusal can name it.
Status Memory::await_credit(Lock& lock, Gpu& gpu, size_t bytes) {
  const char* const what = "room on the GPU";
  if (const Status status = monitor_.await(lock, what, [&] { return !is_asking_; })) return status;
  is_asking_ = true;
  gpu.asked = bytes;
  ++asks;
  monitor_.changed();
  const Order& order = monitor_.order;
  const auto has_credit = [&] {
    return gate_.admits() && gpu.movable + bytes <= order.grant(gpu.uuid).credit;
  };
  Status status = monitor_.await(lock, what, [&] { return has_credit() || order.refused == asks; });
  if (status == CUDA_SUCCESS && !has_credit()) status = CUDA_ERROR_OUT_OF_MEMORY;
  if (status == CUDA_ERROR_OUT_OF_MEMORY && !order.grants.contains(gpu.uuid)) {
    monitor_.note(gpu.uuid + " is not among the daemon's GPUs. A MIG instance cannot be shared");
  }
  is_asking_ = false;
  gpu.asked = 0;
  monitor_.changed();
  return status;
}

Status Memory::with_credit(Lock& lock, Gpu& gpu, size_t bytes, const std::function<Status()>& use) {
  if (const Status status = await_credit(lock, gpu, bytes)) return status;
  const Pass pass(Pass::Admitted{});
  gpu.movable += bytes;
  gpu.resident += bytes;
  lock.unlock();
  const Status status = use();
  lock.lock();
  if (status != CUDA_SUCCESS) uncount(gpu, bytes);
  return status;
}

void Memory::uncount(Gpu& gpu, size_t bytes) {
  gpu.movable -= bytes;
  gpu.resident -= bytes;
  monitor_.changed();
}

Status Memory::create(Lock& lock, Gpu& gpu, size_t bytes, const CUmemAllocationProp& properties,
                      Allocation** made) {
  if (bytes > gpu.total_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  auto allocation = std::make_unique<Allocation>(gpu, properties);
  allocation->views.push_back(
      {nullptr, bytes, {{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}}});
  // What may be exported must be one handle.
  const size_t step = properties.requestedHandleTypes != 0 ? bytes : gpu.chunk_bytes;
  for (size_t offset = 0; offset < bytes; offset += step) {
    allocation->chunks.emplace_back(*allocation, offset, std::min(step, bytes - offset));
  }

  Status status = CUDA_SUCCESS;
  for (Moment deadline = Moment::max();;) {
    bool was_tried = false;
    status = with_credit(lock, gpu, bytes, [&] {
      was_tried = true;
      return put_up(*allocation);
    });
    deadline = std::min(deadline, Clock::now() + kRetryTime);
    if (status != CUDA_ERROR_OUT_OF_MEMORY || !was_tried || Clock::now() > deadline) break;
    monitor_.wait_until(lock, Clock::now() + 50ms, [] { return false; });
  }
  if (status != CUDA_SUCCESS) return status;

  for (Chunk& chunk : allocation->chunks) shelve(chunk);
  largest_chunk = std::max(largest_chunk, allocation->chunks[0].bytes);
  *made = allocation.get();
  allocations_[*made] = std::move(allocation);
  monitor_.changed();
  return CUDA_SUCCESS;
}

Status Memory::await_rest(Lock& lock, const Allocation& allocation) {
  return monitor_.await(lock, "a copy to end", [&] { return allocation.moving == 0; });
}

void Memory::destroy(Allocation& allocation) {
  Gpu& gpu = allocation.gpu;
  (allocation.is_fixed ? gpu.fixed : gpu.movable) -= allocation.bytes();
  for (Chunk& chunk : allocation.chunks) {
    unshelve(chunk);
    if (chunk.handle != 0 && !allocation.is_fixed) gpu.resident -= chunk.bytes;
    store_.release(chunk.copy);
  }
  take_down(allocation);
  allocations_.erase(&allocation);
  monitor_.changed();
}

void Memory::fix(Allocation& allocation) {
  if (std::exchange(allocation.is_fixed, true)) return;
  for (Chunk& chunk : allocation.chunks) unshelve(chunk);
  allocation.gpu.fixed += allocation.bytes();
  uncount(allocation.gpu, allocation.bytes());
}

void Memory::shelve(Chunk& chunk) {
  const auto [shelf, key] = place_on_shelf(chunk);
  shelf.emplace(key, &chunk);
}

void Memory::unshelve(Chunk& chunk) {
  const auto [shelf, key] = place_on_shelf(chunk);
  shelf.erase({key, &chunk});
}

}  // namespace gpupath::share
