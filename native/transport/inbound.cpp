#include "inbound.h"

#include <algorithm>

namespace gpupath::transport {
namespace {

constexpr size_t kTurnBytes = 512 * kKiB;  // Then the other connections get their turn.
constexpr size_t kMostUnsentAckBytes = 64 * kKiB;
constexpr size_t kMostEarlyChunks = 1 << 20;

}  // namespace

class Receiver::Inbound final : public Watcher {
 public:
  Inbound(Receiver& receiver, Admitted admitted)
      : Watcher(receiver.local_.poller),
        sender(admitted.sender),
        path(admitted.path),
        stream(std::move(admitted.stream)),
        receiver_(receiver),
        local_(receiver.local_),
        nic_(admitted.nic) {
    for (const int file : stream->files()) watch(file);
    if (stream->is_in_memory()) watch_memory();
  }

  bool has_news(bool will_sleep) override { return stream && stream->has_news(will_sleep); }

  void serve() override {
    if (!stream) return;
    try {
      size_t bytes = 0;
      while (const size_t more = bytes < kTurnBytes ? read_some() : 0) bytes += more;
      if (bytes >= kTurnBytes) again();
      if (frames_ > frames_acked_ && acks_.size() < kMostUnsentAckBytes) add_ack(false);
      if (!acks_.empty()) acks_.erase(0, stream->write({{acks_}}));
    } catch (const Error&) {
      stream.reset();
    }
  }

  const PeerId sender;
  const PathId path;
  std::unique_ptr<Stream> stream;  // Null once it is closed.

 private:
  size_t payload_bytes() const { return header_.is_placed != 0 ? 0 : header_.bytes; }

  size_t read_some() {
    const size_t bytes = stream->read(next_space());
    taken_ += bytes;
    if (bytes > 0 && taken_ == sizeof header_) begin_frame();
    if (taken_ >= sizeof header_ && taken_ == sizeof header_ + payload_bytes() + note_.size()) {
      end_frame();
    }
    return bytes;
  }

  std::span<char> next_space() {
    if (taken_ < sizeof header_) {
      return std::span(reinterpret_cast<char*>(&header_), sizeof header_).subspan(taken_);
    }
    const size_t done = taken_ - sizeof header_;
    if (done >= payload_bytes()) return std::span(note_).subspan(done - payload_bytes());
    const size_t left = payload_bytes() - done;
    // Asked before every read: another copy of this chunk may have landed, and its place been
    // reused.
    const Region* region = receiver_.has(sender, header_) ? nullptr : target();
    if (region == nullptr) return {receiver_.bin_.data(), std::min(left, receiver_.bin_.size())};
    if (region->device() == kOnHost) return {region->at(header_.offset + done), left};
    staged_.resize(payload_bytes());
    return std::span(staged_).subspan(done);
  }

  const Region* target() const {
    const Region* region = local_.regions.find(header_.region);
    const bool is_inside = region != nullptr && header_.end <= region->size() &&
                           fits(header_.offset, header_.bytes, header_.end);
    return is_inside ? region : nullptr;
  }

  void begin_frame() {
    const bool is_known = header_.kind == Kind::kChunk || header_.kind == Kind::kPing;
    if (!is_known || header_.bytes > kMostChunkBytes || header_.note_bytes > kMostNoteBytes ||
        header_.fence == path) {
      throw Error("a malformed frame");
    }
    note_.resize(header_.note_bytes);
    local_.suspects_a_fault |= header_.is_resent != 0;
    if (header_.fence != 0) receiver_.fence(sender, header_.fence);
    if (header_.bytes > 0 && nic_ == local_.card.own_nic) {
      local_.board.mark(local_.card.nics[nic_].address, Direction::kReceiving, Clock::now());
    }
  }

  void end_frame() {
    taken_ = 0;
    ++frames_;
    if (header_.kind == Kind::kPing || receiver_.has(sender, header_)) return;
    const Region* region = header_.bytes > 0 ? target() : nullptr;
    const bool is_refused = header_.bytes > 0 && region == nullptr;
    if (region != nullptr && region->device() != kOnHost && payload_bytes() > 0) {
      region->copy_in(header_.offset, staged_);
    }
    if (is_refused && acks_.size() > kMostUnsentAckBytes) throw Error("the peer reads no acks");
    if (is_refused) add_ack(true);
    const bool signals = header_.is_last != 0 && !is_refused;
    receiver_.arrive(sender, header_,
                     signals ? std::optional<std::string_view>(note_) : std::nullopt);
  }

  void add_ack(bool is_refused) {
    const Moment now = Clock::now();
    Ack ack{frames_, nanoseconds(now), 0, is_refused};
    for (size_t nic = 0; nic < local_.card.nic_count && nic_ != Lane::kInMemory; ++nic) {
      const uint32_t address = local_.card.nics[nic].address;
      if (local_.board.is_busy(address, Direction::kReceiving, now)) ack.busy_nics |= 1U << nic;
    }
    acks_ += bytes_of(ack);
    frames_acked_ = frames_;
  }

  Receiver& receiver_;
  Local& local_;
  const size_t nic_;
  Header header_;
  size_t taken_ = 0;  // Of the present frame.
  std::string note_, staged_, acks_;
  uint64_t frames_ = 0;
  uint64_t frames_acked_ = 0;
};

Receiver::Receiver(Local& local, Deliver deliver) : local_(local), deliver_(std::move(deliver)) {}

Receiver::~Receiver() = default;

void Receiver::admit(Admitted admitted) { inbound_.emplace_back(*this, std::move(admitted)); }

void Receiver::tick() {
  inbound_.remove_if([](const Inbound& each) { return !each.stream; });
  for (const Context context : std::exchange(forgotten_, {})) {
    orders_.erase(orders_.lower_bound({context, 0}), orders_.upper_bound({context, UINT64_MAX}));
  }
}

void Receiver::forget(Context context) { forgotten_.push_back(context); }

bool Receiver::has(PeerId sender, const Header& header) const {
  const auto found = orders_.find({header.context, sender});
  return found != orders_.end() && found->second.has(header.index);
}

void Receiver::arrive(PeerId sender, const Header& header, std::optional<std::string_view> note) {
  Order& order = orders_[{header.context, sender}];
  if (header.index != order.next) {
    if (order.early.size() == kMostEarlyChunks) throw Error("too many chunks are out of order");
    order.early.emplace(header.index, note);
    return;
  }
  ++order.next;
  if (note) deliver_(sender, header.context, *note);
  while (const auto early = order.early.extract(order.next)) {
    ++order.next;
    if (const auto& its_note = early.mapped()) deliver_(sender, header.context, *its_note);
  }
}

void Receiver::fence(PeerId sender, PathId path) {
  for (Inbound& each : inbound_) {
    if (each.sender == sender && each.path == path) each.stream.reset();
  }
}

}  // namespace gpupath::transport
