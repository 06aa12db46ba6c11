// The transport as NCCL's RMA plugin, version 14, over which NCCL runs its own proxy for GIN. NCCL
// finds it in the network plugin's library, and its packages do not ship its header.
#include <deque>

#include "../onesided/endpoint.h"
#include "../transport/gpu.h"
#include "net_common.h"

namespace gpupath::net::rma {
namespace {

using onesided::Calling;
using onesided::Fate;
using onesided::Operation;
using onesided::Place;
using onesided::Verb;

constexpr int kProxyDeviceType = 2;
constexpr uint32_t kIncrement = 1;
constexpr uint32_t kAdd = 2;
constexpr Duration kPingInterval = 500ms;
static_assert(sizeof(Calling) <= kHandleBytes);

struct Request {
  int peer = 0;
  bool is_over = false;
  bool has_failed = false;
};

// What `listen` makes, and `connect` and each context refer to. It has a transport of its own,
// since one process may hold several ranks.
struct Ranks : Pinned {
  explicit Ranks(int device) : transport(shared.devices->make_transport(device)) {
    const Lock lock = transport->lock();
    endpoint = std::make_unique<onesided::Endpoint>(*transport, timeout);
  }
  ~Ranks() {
    const Lock lock = transport->lock();
    endpoint.reset();
  }

  // A peer that has gone is found only by talking to it.
  void watch() {
    const Moment now = Clock::now();
    if (now - pinged_at < kPingInterval) return;
    pinged_at = now;
    endpoint->ping_all();
  }

  bool await(Lock& lock, const std::function<bool()>& is_done) {
    const Moment deadline = Clock::now() + timeout;
    while (!transport->wait(lock, is_done, Clock::now() + kPingInterval)) {
      if (Clock::now() > deadline) return false;
      watch();
    }
    return true;
  }

  const Duration timeout = shared.devices->timeout();
  const std::unique_ptr<Transport> transport;
  std::unique_ptr<onesided::Endpoint> endpoint;
  std::deque<Request> requests;
  std::vector<Request*> spare_requests;
  std::optional<std::string> loss;
  Moment pinged_at = Clock::now();
};

using Hold = std::shared_ptr<Ranks>;

Ranks& ranks_of(void* hold) { return **static_cast<Hold*>(hold); }

// A memory's handle is its window's number plus one, so that none is null.
Place place_in(void* memory, uint64_t offset) {
  return {static_cast<uint32_t>(reinterpret_cast<uintptr_t>(memory) - 1), offset};
}

// Signals and windows are GPU memory whatever the network, so over TCP they are staged.
int describe_device(int number, Properties12* into) {
  const int status = describe(number, into);
  into->device_type = kProxyDeviceType;
  into->pointer_kinds = kHost | kCuda;
  return status;
}

int listen(void* /*context*/, int device, void* handle, void** listener) {
  return guarded([&] {
    const auto ranks = std::make_shared<Ranks>(device);
    const Lock lock = ranks->transport->lock();
    const Calling calling = ranks->endpoint->calling();
    std::memcpy(handle, &calling, sizeof calling);
    *listener = new Hold(ranks);
  });
}

int connect(void* /*context*/, void** handles, int count, int rank, void* listener, void** made) {
  Ranks& ranks = ranks_of(listener);
  return locked(*ranks.transport, [&](Lock&) {
    std::vector<Calling> all(std::max(count, 0));
    for (int peer = 0; peer < count; ++peer)
      std::memcpy(&all[peer], handles[peer], sizeof(Calling));
    ranks.endpoint->meet(all, rank);
    ranks.endpoint->on_fate = [&ranks](int peer) {
      const bool is_missed = ranks.endpoint->fate_of(peer) != Fate::kLeft;
      if (is_missed && !ranks.loss) ranks.loss = ranks.endpoint->describe(peer);
    };
    *made = new Hold(*static_cast<Hold*>(listener));
  });
}

int create_context(void* connection, void* /*config*/, void** made) {
  return guarded([&] { *made = new Hold(*static_cast<Hold*>(connection)); });
}

int add_memory(void* connection, void* data, size_t size, int kind, uint64_t /*flags*/,
               void** memory) {
  Ranks& ranks = ranks_of(connection);
  onesided::Endpoint& endpoint = *ranks.endpoint;
  return locked(*ranks.transport, [&](Lock& lock) {
    const int device = kind == kCuda ? Gpu::device_of(data) : kOnHost;
    const uint32_t window = endpoint.add_window(std::make_shared<Region>(data, size, device));
    ranks.await(lock, [&] { return !endpoint.unheard_about(window) || ranks.loss; });
    if (const std::optional<int> awaited = endpoint.unheard_about(window)) {
      endpoint.remove_window(window);
      throw Failure(kRemoteError,
                    "waited for rank " + std::to_string(*awaited) +
                        " to register its memory: " + ranks.loss.value_or("time ran out"));
    }
    *memory = std::bit_cast<void*>(uintptr_t{window} + 1);
  });
}

// The transport exports a DMA-BUF itself, for each NIC that it uses.
int add_dma_buffer(void* connection, void* data, size_t size, int kind, uint64_t /*offset*/,
                   int /*file*/, uint64_t flags, void** memory) {
  return add_memory(connection, data, size, kind, flags, memory);
}

int remove_memory(void* connection, void* memory) {
  Ranks& ranks = ranks_of(connection);
  return locked(*ranks.transport,
                [&](Lock&) { ranks.endpoint->remove_window(place_in(memory, 0).window); });
}

int drop(void* hold) {
  delete static_cast<Hold*>(hold);
  return kSuccess;
}

// A small put is complete once it is copied, and must still land.
int close_connection(void* connection) {
  Ranks& ranks = ranks_of(connection);
  const int status = locked(*ranks.transport, [&](Lock& lock) {
    const auto is_settled = [&] { return ranks.endpoint->is_settled(); };
    if (!ranks.await(lock, is_settled)) return;
    ranks.endpoint->say_goodbye();
    ranks.await(lock, is_settled);
  });
  drop(connection);
  return status;
}

int post(void* context, const Operation& operation, void** made) {
  Ranks& ranks = ranks_of(context);
  return locked(*ranks.transport, [&](Lock&) {
    if (ranks.spare_requests.empty())
      ranks.spare_requests.push_back(&ranks.requests.emplace_back());
    Request* const request = ranks.spare_requests.back();
    *request = {operation.peer};
    try {
      ranks.endpoint->post(operation,
                           [request](bool is_well) { *request = {request->peer, true, !is_well}; });
    } catch (const Error& error) {
      throw Failure(kInvalidArgument, error.what());
    }
    ranks.endpoint->send_batches();
    ranks.spare_requests.pop_back();
    *made = request;
  });
}

int put_signal(void* context, int lane, uint64_t source_offset, void* source, size_t bytes,
               uint64_t target_offset, void* target, uint32_t rank, uint64_t signal_offset,
               void* signal, uint64_t value, uint32_t action, bool is_strong, void** request) {
  const bool signals = action == kIncrement || action == kAdd;
  return post(
      context,
      {Verb::kPut, static_cast<int>(rank), static_cast<unsigned>(lane),
       place_in(source, source_offset), place_in(target, target_offset), bytes,
       signals ? place_in(signal, signal_offset) : Place{}, action == kAdd ? value : 1, is_strong},
      request);
}

int put(void* context, int lane, uint64_t source_offset, void* source, size_t bytes,
        uint64_t target_offset, void* target, uint32_t rank, void** request) {
  return put_signal(context, lane, source_offset, source, bytes, target_offset, target, rank, 0,
                    nullptr, 0, 0, false, request);
}

int get(void* context, int lane, uint64_t remote_offset, void* remote, size_t bytes,
        uint64_t local_offset, void* local, uint32_t rank, void** request) {
  return post(context,
              {Verb::kGet, static_cast<int>(rank), static_cast<unsigned>(lane),
               place_in(local, local_offset), place_in(remote, remote_offset), bytes},
              request);
}

// NCCL asks this so that earlier gets show in the GPU's memory, which takes their end.
int flush(void* context, int lane, void* /*memory*/, uint32_t rank, void** request) {
  return post(context, {Verb::kGet, static_cast<int>(rank), static_cast<unsigned>(lane)}, request);
}

int test(void* connection, void* pending, int* is_done) {
  Ranks& ranks = ranks_of(connection);
  auto* const request = static_cast<Request*>(pending);
  return locked(*ranks.transport, [&](Lock& lock) {
    if (!request->is_over) ranks.transport->poll(lock);
    ranks.watch();
    *is_done = request->is_over && !request->has_failed;
    if (*is_done != 0) return ranks.spare_requests.push_back(request);
    if (request->has_failed || ranks.endpoint->fate_of(request->peer) != Fate::kAlive) {
      throw Failure(kRemoteError, ranks.endpoint->describe(request->peer));
    }
  });
}

int progress(void* context) {
  Ranks& ranks = ranks_of(context);
  return locked(*ranks.transport, [&](Lock& lock) {
    ranks.transport->poll(lock);
    ranks.watch();
  });
}

int query_error(void* context, bool* has_error) {
  Ranks& ranks = ranks_of(context);
  const int status = locked(*ranks.transport, [&](Lock&) {
    if (ranks.endpoint->failure) throw Error(*ranks.endpoint->failure);
    if (ranks.loss) throw Error(*ranks.loss);
  });
  *has_error = status != kSuccess;
  return kSuccess;
}

int start(void** context, uint64_t communicator, Logger logger) {
  return init_communicator(context, communicator, nullptr, logger);
}

}  // namespace

// In NCCL's order.
struct Plugin14 {
  const char* name = kName;
  decltype(&start) init = start;
  decltype(&count_devices) devices = count_devices;
  decltype(&describe_device) getProperties = describe_device;
  decltype(&rma::listen) listen = rma::listen;
  decltype(&rma::connect) connect = rma::connect;
  decltype(&create_context) createContext = create_context;
  decltype(&add_memory) regMrSym = add_memory;
  decltype(&add_dma_buffer) regMrSymDmaBuf = add_dma_buffer;
  decltype(&remove_memory) deregMrSym = remove_memory;
  decltype(&drop) destroyContext = drop;
  decltype(&close_connection) closeColl = close_connection;
  decltype(&drop) closeListen = drop;
  decltype(&put) iput = put;
  decltype(&put_signal) iputSignal = put_signal;
  decltype(&get) iget = get;
  decltype(&flush) iflush = flush;
  decltype(&rma::test) test = rma::test;
  decltype(&progress) rmaProgress = progress;
  decltype(&query_error) queryLastError = query_error;
  decltype(&net::finalize) finalize = net::finalize;
};

#pragma GCC visibility push(default)
extern "C" {
extern const Plugin14 ncclRmaPlugin_v14 = {};
}
#pragma GCC visibility pop

}  // namespace gpupath::net::rma
