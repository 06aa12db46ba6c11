// The results of small collectives. Live members pass their inputs through the engine; an absent
// member is taken to have the same input as this one.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "../json.h"
#include "nccl.h"

namespace vgpu {
namespace {

// Integers carry shapes, counts and pickled objects; a few floats carry flags and losses.
constexpr size_t kIntegerLimitBytes = size_t{1} << 20;
constexpr size_t kFloatLimitBytes = 256;

using Bytes = std::string;

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const unsigned char byte : bytes) hex.append({kDigits[byte >> 4], kDigits[byte & 15]});
  return hex;
}

Bytes from_hex(std::string_view hex) {
  const auto digit = [](char c) { return c <= '9' ? c - '0' : c - 'a' + 10; };
  Bytes bytes;
  for (size_t i = 0; i + 1 < hex.size(); i += 2) {
    bytes += static_cast<char>(digit(hex[i]) << 4 | digit(hex[i + 1]));
  }
  return bytes;
}

bool is_small(const Call& call) {
  const size_t limit = call.type <= ncclUint64 ? kIntegerLimitBytes : kFloatLimitBytes;
  return call.count > 0 && call.share_bytes() <= limit;
}

bool is_live(const Communicator& communicator, int member) {
  return std::ranges::binary_search(communicator.live_peers, member);
}

// What `from` contributes to the result of `to` in this call of this process; null if nothing.
const char* contribution(const Call& call, int from, int to) {
  const char* whole = static_cast<const char*>(call.input);
  const char* share = whole == nullptr ? nullptr : whole + to * call.share_bytes();
  switch (call.kind) {
    case Kind::kAllReduce:
    case Kind::kAllGather: return whole;
    case Kind::kReduceScatter:
    case Kind::kAllToAll: return share;
    case Kind::kBroadcast: return from == call.peer ? whole : nullptr;
    case Kind::kScatter: return from == call.peer ? share : nullptr;
    case Kind::kReduce:
    case Kind::kGather:
    case Kind::kSend: return to == call.peer ? whole : nullptr;
    default: return nullptr;
  }
}

// Both ends count the payloads of each direction, and so agree on a name for each.
std::string next_payload(Communicator& communicator, int from, int to) {
  const std::string direction = json::fields(communicator.id, from, to);
  return json::fields(json::Raw{direction}, communicator.payload_counts[direction]++);
}

void offer(const Call& call) {
  Communicator& communicator = *call.communicator;
  for (const int peer : communicator.live_peers) {
    const char* data = contribution(call, communicator.member, peer);
    if (data == nullptr) continue;
    const std::string name = next_payload(communicator, communicator.member, peer);
    gpupath_emit(json::array("offer", json::Raw{name}, to_hex({data, call.share_bytes()})).c_str());
  }
}

Bytes fetch(const Call& call, int from) {
  Communicator& communicator = *call.communicator;
  const std::string name = next_payload(communicator, from, communicator.member);
  Bytes bytes = from_hex(gpupath_ask(json::array("fetch", json::Raw{name}).c_str()));
  bytes.resize(call.share_bytes());
  return bytes;
}

template <typename Number>
void reduce_as(const std::vector<const char*>& inputs, const Call& call) {
  // Wide enough that neither a sum nor a product is undefined; it wraps as NCCL's would.
  using Wide = std::conditional_t<std::is_integral_v<Number>, uint64_t, double>;
  for (size_t offset = 0; offset < call.share_bytes(); offset += sizeof(Number)) {
    Number result{};
    for (const char* const& input : inputs) {
      Number value;
      std::memcpy(&value, input + offset, sizeof value);
      if (&input == inputs.data()) {
        result = value;
      } else if (call.reduction == ncclMax || call.reduction == ncclMin) {
        result = call.reduction == ncclMax ? std::max(result, value) : std::min(result, value);
      } else {
        const auto a = static_cast<Wide>(+result);
        const auto b = static_cast<Wide>(+value);
        result = static_cast<Number>(call.reduction == ncclProd ? a * b : a + b);
      }
    }
    if (call.reduction == ncclAvg) {
      result = static_cast<Number>(static_cast<double>(result) / call.communicator->size);
    }
    std::memcpy(static_cast<char*>(call.output) + offset, &result, sizeof result);
  }
}

void reduce(const std::vector<const char*>& inputs, const Call& call) {
  switch (call.type) {
    case ncclInt8: return reduce_as<int8_t>(inputs, call);
    case ncclUint8: return reduce_as<uint8_t>(inputs, call);
    case ncclInt32: return reduce_as<int32_t>(inputs, call);
    case ncclUint32: return reduce_as<uint32_t>(inputs, call);
    case ncclInt64: return reduce_as<int64_t>(inputs, call);
    case ncclUint64: return reduce_as<uint64_t>(inputs, call);
    case ncclFloat32: return reduce_as<float>(inputs, call);
    case ncclFloat64: return reduce_as<double>(inputs, call);
    default: std::memmove(call.output, inputs.front(), call.share_bytes());
  }
}

void receive_collective(const Call& call) {
  const Communicator& communicator = *call.communicator;
  const bool has_root = call.kind == Kind::kBroadcast || call.kind == Kind::kScatter;
  if (has_root && call.type <= ncclUint64 && call.peer != communicator.member &&
      !is_live(communicator, call.peer)) {
    gpupath_notice(
        "Integers or objects come from a rank that is not running, so they never arrive. Name "
        "that rank with --live.");
  }
  std::map<int, Bytes> fetched;
  std::vector<const char*> inputs;
  for (int from = 0; from < communicator.size; ++from) {
    const bool is_sender = call.kind == Kind::kScatter
                               ? from == call.peer
                               : contribution(call, from, communicator.member) != nullptr;
    if (!is_sender) continue;
    if (is_live(communicator, from)) {
      inputs.push_back((fetched[from] = fetch(call, from)).data());
    } else if (const char* own = contribution(call, from, communicator.member)) {
      inputs.push_back(own);
    }
  }
  if (inputs.empty()) return;
  if (call.kind == Kind::kAllReduce || call.kind == Kind::kReduceScatter ||
      call.kind == Kind::kReduce) {
    return reduce(inputs, call);
  }
  char* output = static_cast<char*>(call.output);
  for (const char* input : inputs) {
    std::memmove(output, input, call.share_bytes());
    output += call.share_bytes();
  }
}

// From an absent peer comes what this member sent to itself, so that counts and rows agree.
void receive_from_peer(const Call& call, const std::vector<Call>& group) {
  if (is_live(*call.communicator, call.peer)) {
    std::memcpy(call.output, fetch(call, call.peer).data(), call.share_bytes());
    return;
  }
  const auto twin = std::ranges::find_if(group, [&](const Call& other) {
    return other.kind == Kind::kSend && other.peer == call.communicator->member;
  });
  if (twin == group.end()) return;
  std::memmove(call.output, twin->input, std::min(call.share_bytes(), twin->share_bytes()));
}

}  // namespace

void move_values(const std::vector<Call>& calls) {
  // All offers go out before any fetch blocks.
  for (const Call& call : calls) {
    if (is_small(call)) offer(call);
  }
  for (const Call& call : calls) {
    if (!is_small(call) || call.kind == Kind::kSend) continue;
    if (call.kind == Kind::kReceive) {
      receive_from_peer(call, calls);
    } else {
      receive_collective(call);
    }
  }
}

}  // namespace vgpu
