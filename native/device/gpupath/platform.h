// All that differs between a GPU and host threads: memory order, time, and groups of threads.
// On a GPU it includes nothing, so that NVRTC needs no toolkit.
#pragma once

#ifdef __CUDACC__
#define GPUPATH_ANYWHERE __device__ inline
#define GPUPATH_KERNEL extern "C" __global__ void
#else
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>
#define GPUPATH_ANYWHERE inline
#define GPUPATH_KERNEL inline void
#endif

namespace gpupath::device {

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Operations are made by a Thread, a Warp or a Block, all of whose threads make the same call.
// `agree` synchronizes them, and says whether all gave true. Grids have one dimension.
struct Thread {
  GPUPATH_ANYWHERE static int rank() { return 0; }
  GPUPATH_ANYWHERE static int size() { return 1; }
  GPUPATH_ANYWHERE static bool agree(bool own = true) { return own; }
};

#ifdef __CUDACC__

struct Block {
  GPUPATH_ANYWHERE static int rank() { return threadIdx.x; }
  GPUPATH_ANYWHERE static int size() { return blockDim.x; }
  GPUPATH_ANYWHERE static int index() { return blockIdx.x; }
  GPUPATH_ANYWHERE static int count() { return gridDim.x; }
  GPUPATH_ANYWHERE static bool agree(bool own = true) { return __syncthreads_and(own); }
};

struct Warp {
  GPUPATH_ANYWHERE static int rank() { return threadIdx.x % 32; }
  GPUPATH_ANYWHERE static int size() { return 32; }
  GPUPATH_ANYWHERE static bool agree(bool own = true) {
    __syncwarp();  // A vote alone does not order memory.
    return __all_sync(~0U, own);
  }
};

// These two order memory for the whole system: the host, other GPUs and NICs.
GPUPATH_ANYWHERE u32 load_acquire(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

GPUPATH_ANYWHERE u64 load_acquire(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

GPUPATH_ANYWHERE void store_release(u32* word, u32 value) {
  asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

GPUPATH_ANYWHERE void store_release(u64* word, u64 value) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// These two are only for the GPU's own memory. Across PCIe they would not be atomic.
GPUPATH_ANYWHERE u32 fetch_add(u32* word, u32 value) { return atomicAdd(word, value); }

GPUPATH_ANYWHERE bool replace(u32* word, u32 before, u32 after) {
  return atomicCAS(word, before, after) == before;
}

GPUPATH_ANYWHERE u64 now_ns() {
  u64 time_ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time_ns));
  return time_ns;
}

#else

// Where the host threads that play one warp or block meet.
class Meeting {
 public:
  bool agree(int parties, bool own) {
    std::unique_lock lock(mutex_);
    is_agreed_ &= own;
    if (++arrived_ == parties) {
      verdict_ = std::exchange(is_agreed_, true);
      arrived_ = 0;
      ++round_;
      ended_.notify_all();
    } else {
      ended_.wait(lock, [this, round = round_] { return round_ != round; });
    }
    return verdict_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable ended_;
  int arrived_ = 0;
  u64 round_ = 0;
  bool is_agreed_ = true;
  bool verdict_ = true;
};

struct Geometry {
  int blocks = 1;
  int block_threads = 1;
  int warp_threads = 1;
};

// Any thread that `launch_on_host` did not start is a grid of one.
inline thread_local struct {
  Geometry geometry;
  int block = 0;
  int thread = 0;
  Meeting* of_block = nullptr;
  Meeting* of_warp = nullptr;
} host_thread;

struct Block {
  static int rank() { return host_thread.thread; }
  static int size() { return host_thread.geometry.block_threads; }
  static int index() { return host_thread.block; }
  static int count() { return host_thread.geometry.blocks; }
  static bool agree(bool own = true) {
    return size() == 1 ? own : host_thread.of_block->agree(size(), own);
  }
};

struct Warp {
  static int rank() { return host_thread.thread % size(); }
  static int size() { return host_thread.geometry.warp_threads; }
  static bool agree(bool own = true) {
    return size() == 1 ? own : host_thread.of_warp->agree(size(), own);
  }
};

// Runs `kernel` on a host thread for each of the grid's, and returns when all have ended.
template <typename Kernel>
void launch_on_host(Geometry geometry, const Kernel& kernel) {
  std::deque<Meeting> meetings;
  std::vector<std::thread> threads;
  for (int block = 0; block < geometry.blocks; ++block) {
    Meeting* const of_block = &meetings.emplace_back();
    for (int thread = 0; thread < geometry.block_threads; ++thread) {
      if (thread % geometry.warp_threads == 0) meetings.emplace_back();
      threads.emplace_back([=, &kernel, of_warp = &meetings.back()] {
        host_thread = {geometry, block, thread, of_block, of_warp};
        kernel();
      });
    }
  }
  for (std::thread& thread : threads) thread.join();
}

// Calls a kernel with its arguments as cuLaunchKernel takes them.
template <typename... Parameters, size_t... Index>
void call_with(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Index...>) {
  kernel(*static_cast<Parameters*>(arguments[Index])...);
}

template <typename... Parameters>
void call_with(void (*kernel)(Parameters...), void** arguments) {
  call_with(kernel, arguments, std::index_sequence_for<Parameters...>());
}

template <typename Word>
Word load_acquire(const Word* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

// NOLINTBEGIN(readability-non-const-parameter): it does not see that the built-ins write.
inline void store_release(u32* word, u32 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline void store_release(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }

// No stronger than a GPU's, so that a sanitizer finds what relies on more.
inline u32 fetch_add(u32* word, u32 value) {
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

inline bool replace(u32* word, u32 before, u32 after) {
  return __atomic_compare_exchange_n(word, &before, after, false, __ATOMIC_RELAXED,
                                     __ATOMIC_RELAXED);
}
// NOLINTEND(readability-non-const-parameter)

inline u64 now_ns() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

#endif

// Whether a kernel's parameters can be filled from arguments of these sizes.
template <u64... kBytes, typename... Parameters>
GPUPATH_ANYWHERE constexpr bool takes(void (* /*kernel*/)(Parameters...)) {
  if constexpr (sizeof...(kBytes) == sizeof...(Parameters)) {
    return ((sizeof(Parameters) == kBytes || (sizeof(Parameters) < 8 && kBytes == 8)) && ...);
  }
  return false;
}

// For loops that share work out: for (i = grid_index<Warp>(); i < n; i += grid_count<Warp>()).
template <typename Group>
GPUPATH_ANYWHERE i64 grid_index() {
  return (i64{Block::index()} * Block::size() + Block::rank()) / Group::size();
}

template <typename Group>
GPUPATH_ANYWHERE i64 grid_count() {
  return i64{Block::count()} * Block::size() / Group::size();
}

}  // namespace gpupath::device
