// The direct backend: the same operations on NCCL's GIN, where the GPU drives the NIC itself.
// It is compiled in if GPUPATH_DIRECT is defined, and used if the Comm has a device communicator.
// NCCL's headers need nvcc: NVRTC ignores `packed`, and would lay their records out wrongly.
#pragma once

#include <nccl_device.h>

#include "records.h"

namespace gpupath::device::direct {

GPUPATH_ANYWHERE ncclGin gin_of(const Comm& comm, int context) {
  const auto& nccl = *static_cast<const ncclDevComm*>(comm.nccl);
  return ncclGin(nccl, context % nccl.ginContextCount);  // It may give fewer than were asked for.
}

// Not inlined, since each use would take seconds to compile.
__device__ __noinline__ inline void post(const Comm& comm, int context, const Descriptor& asked,
                                         void* local_window, void* remote_window) {
  const ncclGin gin = gin_of(comm, context);
  const ncclTeam world = ncclTeamWorld(gin.comm);
  const auto local = static_cast<ncclWindow_t>(local_window);
  const auto remote = static_cast<ncclWindow_t>(remote_window);
  const auto put = [&](auto signal, auto counter) {
    gin.put(world, asked.peer, remote, asked.remote_offset, local, asked.local_offset, asked.bytes,
            signal, counter);
  };
  const auto with = [&](auto signal) {
    const auto put_value = [&](auto value) {
      gin.putValue(world, asked.peer, remote, asked.remote_offset, value, signal);
    };
    if (asked.verb == Verb::kPut) {
      return asked.counter == kNone ? put(signal, ncclGin_None{})
                                    : put(signal, ncclGin_WeakCounterInc{asked.counter});
    }
    switch (asked.bytes) {
      case 0: return gin.signal(world, asked.peer, signal);
      case 1: return put_value(static_cast<unsigned char>(asked.local_offset));
      case 2: return put_value(static_cast<u16>(asked.local_offset));
      case 4: return put_value(static_cast<u32>(asked.local_offset));
      default: return put_value(asked.local_offset);
    }
  };
  __threadfence_system();  // The group's other threads may have stored to a peer's memory.
  if (asked.verb == Verb::kGet) {
    gin.get(world, asked.peer, remote, asked.remote_offset, local, asked.local_offset, asked.bytes);
  } else if (asked.signal == kNone) {
    with(ncclGin_None{});
  } else {
    with(ncclGin_StrongSignalAdd{asked.signal, asked.add});  // On one queue pair it costs no more.
  }
}

__device__ __noinline__ inline void flush(const Comm& comm, int context) {
  gin_of(comm, context).flush(ncclCoopThread{});
}

// NCCL keeps signals and counters for each context, so ours are their sums.
__device__ __noinline__ inline u64 read(const Comm& comm, bool is_signal, u32 index) {
  u64 sum = 0;
  const int contexts = min(comm.contexts, static_cast<int>(gin_of(comm, 0).comm.ginContextCount));
  for (int context = 0; context < contexts; ++context) {
    const ncclGin gin = gin_of(comm, context);
    sum += is_signal ? gin.readSignal(index) : gin.readCounter(index);
  }
  return sum;
}

__device__ __noinline__ inline void reset(const Comm& comm, bool is_signal, u32 index) {
  for (int context = 0; context < comm.contexts; ++context) {
    const ncclGin gin = gin_of(comm, context);
    is_signal ? gin.resetSignal(index) : gin.resetCounter(index);
  }
}

}  // namespace gpupath::device::direct
