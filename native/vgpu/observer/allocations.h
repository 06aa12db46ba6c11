// Follows PyTorch's caching allocator, and says what some of its blocks are for.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "describe.h"
#include "known.h"

namespace observer {

inline void tag(const at::Tensor& tensor, std::string_view use) {
  if (!is_plain(tensor) || !tensor.is_cuda()) return;
  gpupath_emit(json::array("tag", address_of(tensor), use).c_str());
}

// Called with the allocator's lock held, which also guards these members.
class AllocationTracker {
 public:
  using Entry = c10::cuda::CUDACachingAllocator::TraceEntry;

  void note(const Entry& entry) {
    const auto bytes = static_cast<int64_t>(entry.size_);
    switch (entry.action_) {
      case Entry::ALLOC:
        gpupath_count_allocation();
        device_ = entry.device_;
        has_grown_ = true;
        made_up().forget(entry.addr_);
        return gpupath_emit(json::array("allocate", entry.addr_, bytes).c_str());
      case Entry::FREE_REQUESTED:
        note_peak();
        return gpupath_emit(json::array("free", entry.addr_).c_str());
      case Entry::SEGMENT_ALLOC:
      case Entry::SEGMENT_MAP: return note_reserved(bytes);
      case Entry::SEGMENT_FREE:
      case Entry::SEGMENT_UNMAP: return note_reserved(-bytes);
      case Entry::OOM:
        note_peak();
        return gpupath_emit(json::array("out_of_memory", bytes, "allocations").c_str());
      default: return;
    }
  }

  // Entries give the size asked for, not the block's. The allocator's own count gives the peak
  // that the script would read, provided that it is taken before the script can reset it.
  void note_peak() {
    if (!std::exchange(has_grown_, false)) return;
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device_);
    const int64_t peak_bytes = stats.allocated_bytes[0].peak;
    if (peak_bytes <= peak_bytes_) return;
    peak_bytes_ = peak_bytes;
    gpupath_emit(json::array("peak_allocated", peak_bytes).c_str());
  }

 private:
  void note_reserved(int64_t change_bytes) {
    gpupath_emit(json::array("reserved", reserved_bytes_ += change_bytes).c_str());
  }

  c10::DeviceIndex device_ = 0;
  bool has_grown_ = false;
  int64_t peak_bytes_ = 0;
  int64_t reserved_bytes_ = 0;
};

}  // namespace observer
