// NCCL's profiler interface, versions 4 (NCCL 2.27) and 5 (2.28 on), as far as gpupath uses it.
// NCCL's packages do not ship its header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nccl {

constexpr int kSuccess = 0;
constexpr int kSystemError = 2;

// Each is also a bit of the mask with which a plugin asks for events.
enum EventType : int {
  kGroup = 1,
  kCollective = 2,
  kPointToPoint = 4,
  kProxyOperation = 8,  // One channel's traffic with one peer, over the network.
  kProxyStep = 16,
  kKernelChannel = 64,
};

enum EventState : int { kSendPosted = 9, kKernelChannelEnded = 22 };

struct Collective {
  uint64_t sequence;
  const char* function;
  const void* input;
  void* output;
  size_t count;
  int root;
  const char* type;
  uint8_t channels;
  uint8_t warps;
  const char* algorithm;
  const char* protocol;
};

struct PointToPoint {
  const char* function;
  void* buffer;
  const char* type;
  size_t count;
  int peer;
  uint8_t channels;
};

struct ProxyOperation {
  int pid;
  uint8_t channel;
  int peer;
  int steps;
  int chunk_bytes;
  int is_send;
};

struct KernelChannel {
  uint8_t channel;
  uint64_t start_ns;  // On the GPU's clock.
};

template <typename Type, size_t kDetailBytes>
struct Descriptor {
  Type type;
  void* parent;
  int rank;
  union {
    char bytes[kDetailBytes];
    Collective collective;
    PointToPoint point_to_point;
    ProxyOperation proxy_operation;
    KernelChannel kernel_channel;
  };
};

using DescriptorV4 = Descriptor<uint8_t, 80>;
using DescriptorV5 = Descriptor<uint64_t, 88>;
static_assert(sizeof(DescriptorV4) == 104 && sizeof(DescriptorV5) == 112);

// Bytes for a proxy step, and the GPU's clock for a kernel's channel.
using StateArgument = uint64_t;

using Logger = void (*)(int level, unsigned long flags, const char* file, int line,
                        const char* format, ...);

using InitV4 = int(void** context, int* mask, const char* name, uint64_t hash, int nodes, int ranks,
                   int rank, Logger logger);
using InitV5 = int(void** context, uint64_t hash, int* mask, const char* name, int nodes, int ranks,
                   int rank, Logger logger);

template <typename Init, typename Descriptor>
struct Profiler {
  const char* name;
  Init* init;
  int (*start_event)(void* context, void** handle, Descriptor* descriptor);
  int (*stop_event)(void* handle);
  int (*record_state)(void* handle, int state, StateArgument* argument);
  int (*finalize)(void* context);
};

using ProfilerV4 = Profiler<InitV4, DescriptorV4>;
using ProfilerV5 = Profiler<InitV5, DescriptorV5>;

}  // namespace nccl
