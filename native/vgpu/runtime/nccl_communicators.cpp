// NCCL's communicators. NCCL is never told who the members are, so the hooks announce them just
// before PyTorch makes one.
#include <algorithm>
#include <atomic>
#include <sstream>
#include <utility>

#include "../json.h"
#include "nccl.h"
#include "nccl_profiler.h"

namespace vgpu {

struct UniqueId {
  char internal[128];
};

namespace {

constexpr int kVersion = 23007;
constexpr int kNoColor = -1;

thread_local std::vector<int> announced_ranks;
thread_local int announced_member;

// The engine answers with the memory to hold and the live peers, then a slash and the twins.
Communicator introduce_announced() {
  static std::atomic<int> next_id;
  const std::vector<int> ranks = std::exchange(announced_ranks, {});
  Communicator made{.id = next_id++,
                    .size = static_cast<int>(ranks.size()),
                    .member = announced_member,
                    .device = 0,
                    .held_bytes = 0,
                    .live_peers = {}};
  std::string members;
  json::append_list(members, ranks);
  std::istringstream answer(
      gpupath_ask(json::array("communicator", made.id, json::Raw{members}).c_str()));
  answer >> made.held_bytes;
  for (int peer = 0; answer >> peer;) made.live_peers.push_back(peer);
  answer.clear();
  answer.ignore();
  for (int twin = 0; answer >> twin;) made.twins.push_back(twin);
  return made;
}

NcclStatus connect(Communicator** communicator) {
  if (announced_ranks.empty()) {
    gpupath_refuse("ncclCommInitRank, outside torch.distributed");
    return ncclInvalidUsage;
  }
  const std::vector<int> ranks = announced_ranks;
  Communicator made = introduce_announced();
  profile_communicator(made, ranks);
  DRIVER(cuCtxGetDevice)(&made.device);
  if (!gpupath_hold("nccl", made.held_bytes)) return ncclUnhandledCudaError;
  *communicator = new Communicator(std::move(made));
  return ncclSuccess;
}

}  // namespace

bool Communicator::is_live(int peer) const { return std::ranges::binary_search(live_peers, peer); }

// For a Gloo group of the announced ranks. It lasts as long as the process.
VGPU_API Communicator* gpupath_connect_on_host() {
  auto* communicator = new Communicator(introduce_announced());
  communicator->is_on_host = true;
  return communicator;
}

VGPU_API void gpupath_announce_communicator(const int* ranks, int size, int member) {
  announced_ranks.assign(ranks, ranks + size);
  announced_member = member;
}

VGPU_API NcclStatus ncclGetVersion(int* version) {
  *version = kVersion;
  return ncclSuccess;
}

VGPU_API const char* ncclGetErrorString(NcclStatus status) {
  if (status == ncclSuccess) return "no error";
  return status == ncclUnhandledCudaError ? "out of memory" : "not supported by the virtual GPU";
}

VGPU_API const char* ncclGetLastError(Communicator* /*communicator*/) { return ""; }

VGPU_API NcclStatus ncclGetUniqueId(UniqueId* id) {
  *id = {};
  return ncclSuccess;
}

// These three differ only in how the ranks would find each other.
VGPU_API NcclStatus ncclCommInitRank(Communicator** communicator) { return connect(communicator); }

VGPU_API NcclStatus ncclCommInitRankConfig(Communicator** communicator) {
  return connect(communicator);
}

VGPU_API NcclStatus ncclCommInitRankScalable(Communicator** communicator) {
  return connect(communicator);
}

VGPU_API NcclStatus ncclCommSplit(Communicator* /*parent*/, int color, int /*key*/,
                                  Communicator** communicator) {
  *communicator = nullptr;
  return color == kNoColor ? ncclSuccess : connect(communicator);
}

VGPU_API NcclStatus ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->size;
  return ncclSuccess;
}

VGPU_API NcclStatus ncclCommUserRank(Communicator* communicator, int* member) {
  *member = communicator->member;
  return ncclSuccess;
}

VGPU_API NcclStatus ncclCommCuDevice(Communicator* communicator, int* device) {
  *device = communicator->device;
  return ncclSuccess;
}

VGPU_API NcclStatus ncclCommGetAsyncError(Communicator* /*communicator*/, NcclStatus* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

// PyTorch next waits for its watchdog to see every collective complete.
VGPU_API NcclStatus ncclCommFinalize(Communicator* /*communicator*/) {
  gpupath_settle();
  return ncclSuccess;
}

VGPU_API NcclStatus ncclCommDestroy(Communicator* communicator) {
  if (communicator != nullptr) gpupath_hold("nccl", -communicator->held_bytes);
  gpupath_settle();
  delete communicator;
  return ncclSuccess;
}

VGPU_API NcclStatus ncclCommAbort(Communicator* communicator) {
  return ncclCommDestroy(communicator);
}

VGPU_API NcclStatus ncclCommRegister(Communicator* /*communicator*/, void* buffer, size_t /*bytes*/,
                                     void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

VGPU_HARMLESS(ncclCommDeregister)

VGPU_API NcclStatus ncclMemAlloc(void** pointer, size_t bytes) {
  return DRIVER(cuMemAlloc_v2)(pointer, bytes) == CUDA_SUCCESS ? ncclSuccess
                                                               : ncclUnhandledCudaError;
}

VGPU_API NcclStatus ncclMemFree(void* pointer) {
  return DRIVER(cuMemFree_v2)(pointer) == CUDA_SUCCESS ? ncclSuccess : ncclInvalidUsage;
}

}  // namespace vgpu
