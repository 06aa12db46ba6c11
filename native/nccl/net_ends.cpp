#include "net_ends.h"

#include <algorithm>

namespace gpupath::net {
namespace {

using namespace nccl::net;

constexpr Duration kCheckInterval = 500ms;

struct Landed {
  uint32_t request;
  uint32_t part;
  uint64_t bytes;
};

}  // namespace

size_t Memory::offset_of(const void* data, size_t bytes) const {
  if (bytes == 0) return 0;
  const size_t offset = std::bit_cast<uintptr_t>(data) - std::bit_cast<uintptr_t>(region->at(0));
  if (!fits(offset, bytes, region->size())) {
    throw Failure(kInvalidArgument, "a buffer lies outside its registration");
  }
  return offset;
}

End::End(Transport& on, Context hears, Context says, Duration timeout, size_t most_requests)
    : transport(on), hears_(hears), says_(says), requests_(most_requests), timeout_(timeout) {
  transport.listen(hears_, *this);
}

End::~End() {
  transport.forget(hears_);
  transport.forget(says_);
}

// An empty note makes the transport call a peer that we only wait for, and so learn of its fate.
void End::check() {
  if (failure_) throw Failure(*failure_);
  const Moment now = Clock::now();
  if (peer_ == 0 || now - checked_at_ < kCheckInterval) return;
  checked_at_ = now;
  const Routes& routes = transport.routes_to(peer_);
  if (routes.is_gone || routes.cut_off_for(now) > timeout_) {
    const std::string what = routes.is_gone
                                 ? "the peer has exited or died"
                                 : "waited " + std::to_string(timeout_ / 1ms) + " ms for any path";
    throw Failure(failure_.emplace(kRemoteError, what + " (" + routes.describe() + ")"));
  }
  say({});
}

Request* End::free_request() {
  if (failure_) throw Failure(*failure_);
  const auto found = std::ranges::find(requests_, nullptr, &Request::end);
  return found != requests_.end() ? &*found : nullptr;
}

SendingEnd::SendingEnd(Transport& on, const Handle& handle, Duration timeout)
    : End(on, handle.context + 1, handle.context, timeout, size_t{kMostRequests} * kMostParts) {
  transport.meet(handle.card);
  peer_ = handle.card.id;
  say(std::string(bytes_of(transport.card())));
}

// A tag chooses only among the parts of the oldest receive.
Request* SendingEnd::send(const Memory& memory, const void* data, size_t bytes, int tag) {
  Request* request = free_request();
  if (request == nullptr || receives_.empty()) return nullptr;
  std::vector<Place>& places = receives_.front();
  const auto found = std::ranges::find(places, tag, &Place::tag);
  if (found == places.end()) return nullptr;
  const Place place = *found;
  if (bytes > place.bytes) {
    throw Failure(kInvalidUsage, "a send of " + std::to_string(bytes) + " bytes met a receive of " +
                                     std::to_string(place.bytes) + "; the ranks' calls differ");
  }
  const size_t offset = memory.offset_of(data, bytes);
  places.erase(found);
  if (places.empty()) receives_.pop_front();

  // It is done only once it has landed, since a fault may make the transport read it again.
  const auto done = [this, request](Outcome outcome) {
    if (outcome == Outcome::kLanded) request->unfinished = 0;
    if (outcome == Outcome::kRefused) failure_.emplace(kRemoteError, "the peer refused a write");
  };
  *request = {this, 1, 1, {static_cast<int>(bytes)}};
  const std::string note(bytes_of(Landed{place.request, place.part, bytes}));
  transport.write(peer_, {says_, note, memory.region, offset, bytes, place.target, done});
  return request;
}

void SendingEnd::on_signal(PeerId sender, std::string_view note) {
  if (sender != peer_ || note.size() < sizeof(Place) || receives_.size() == kMostRequests) return;
  std::vector<Place>& places = receives_.emplace_back();
  while (const auto place = take<Place>(note)) places.push_back(*place);
}

ReceivingEnd::ReceivingEnd(Transport& on, Duration timeout)
    : ReceivingEnd(on, random_value<Context>() << 1, timeout) {}

ReceivingEnd::ReceivingEnd(Transport& on, Context context, Duration timeout)
    : End(on, context, context + 1, timeout, kMostRequests) {}

// NICs register it now, and not in the middle of a transfer.
Memory ReceivingEnd::add_memory(std::shared_ptr<Region> region) {
  const RegionKey key = transport.regions().open(region);
  transport.target(key, 0);
  return {std::move(region), key};
}

Request* ReceivingEnd::receive(std::span<const Part> parts) {
  Request* request = free_request();
  if (request == nullptr) return nullptr;
  const auto number = static_cast<uint32_t>(request - requests_.data());
  std::string note;
  for (uint32_t part = 0; const auto& [memory, data, bytes, tag] : parts) {
    const Target target =
        bytes > 0 ? transport.target(memory->key, memory->offset_of(data, bytes)) : Target{};
    note += bytes_of(Place{number, part++, tag, bytes, target});
  }
  const auto count = static_cast<int>(parts.size());
  *request = {this, count, count};
  say(std::move(note));
  return request;
}

void ReceivingEnd::on_signal(PeerId sender, std::string_view note) {
  if (peer_ == 0) {
    const auto card = take<Card>(note);
    if (!card || card->id != sender || !card->is_sound()) return;
    transport.meet(*card);
    peer_ = sender;
  } else if (const auto landed = take<Landed>(note); landed && sender == peer_) {
    if (landed->request >= requests_.size() || landed->part >= kMostParts) return;
    Request& request = requests_[landed->request];
    request.sizes[landed->part] = static_cast<int>(landed->bytes);
    --request.unfinished;
  }
}

}  // namespace gpupath::net
