#include "exchange.h"

#include <algorithm>

namespace gpupath::comm {
namespace {

// A rank may run this far ahead of a peer with small pieces, each of which also costs its record.
constexpr size_t kMostLentBytes = 16 * kMiB;
constexpr size_t kRecordBytes = 256;
constexpr size_t kAlignBytes = 64;

using Lane = Operation::Lane;

bool is_small(const Piece& piece) { return piece.bytes <= kEagerBytes; }

size_t slice_bytes(const Program& program, const Piece& piece) {
  return is_small(piece) ? std::max<size_t>(piece.bytes, 1) : program.slice_bytes;
}

size_t count_slices(const Program& program, const Piece& piece) {
  return is_small(piece) ? 1 : (piece.bytes - 1) / program.slice_bytes + 1;
}

struct Span {
  size_t offset, bytes;
};

Span span_of(const Lane& lane) {
  const size_t size = slice_bytes(*lane.operation->program, *lane.piece);
  const size_t start = lane.slice * size;
  return {lane.piece->offset + start, std::min(size, lane.piece->bytes - start)};
}

Note note_of(const Lane& lane, const Step& step, Say say) {
  const Operation& operation = *lane.operation;
  return {say, step.tag, operation.number, lane.slice, lane.piece->bytes, operation.signature};
}

// On a GPU all slices land in scratch, since only that is registered with NICs and mapped by peers.
bool needs_scratch(const Piece& piece, const Step& step, int device) {
  if (step.action == Action::kReduce) return device != kOnHost || !is_small(piece);
  return step.action == Action::kReceive && device != kOnHost && !is_small(piece);
}

__attribute__((flatten)) void reduce_on_host(const Reduction& work) { reduce(work, {0, 1}); }

}  // namespace

Exchange::Exchange(Transport& transport, Context context, const std::vector<Member>& members,
                   std::function<void(const std::string&)> fail)
    : transport_(transport),
      data_(context),
      control_(context + 1),
      members_(members),
      fail_(std::move(fail)),
      pool_(transport.regions()) {}

void Exchange::start(const std::shared_ptr<Operation>& operation, const Buffers& buffers) {
  std::array<size_t, 2> sizes{};
  for (const Piece& piece : operation->program->pieces) {
    sizes.at(piece.buffer) = std::max(sizes.at(piece.buffer), piece.offset + piece.bytes);
  }
  for (size_t buffer = 0; buffer < sizes.size(); ++buffer) {
    operation->regions[buffer] =
        std::make_shared<Region>(buffers.bases[buffer], sizes[buffer], buffers.device);
  }
  running_.insert(operation);
  lay_lanes(*operation, buffers.device);
  operation->moved_at = Clock::now();
  operation->unfinished = operation->lanes.size() + 1;
  for (Lane& lane : operation->lanes) advance(lane);
  finish_part(*operation);
}

// First slices come first, so that every piece gets under way.
void Exchange::lay_lanes(Operation& operation, int device) {
  const Program& program = *operation.program;
  size_t scratch_bytes = 0;
  for (size_t slice = 0; slice < program.lanes; ++slice) {
    for (const Piece& piece : program.pieces) {
      if (slice >= count_slices(program, piece)) continue;
      operation.lanes.push_back({&operation, &piece, slice, scratch_bytes});
      const auto needs = [&](const Step& step) { return needs_scratch(piece, step, device); };
      if (std::ranges::none_of(piece.steps, needs)) continue;
      scratch_bytes += (slice_bytes(program, piece) + kAlignBytes - 1) / kAlignBytes * kAlignBytes;
    }
  }
  if (scratch_bytes > 0) operation.scratch = &pool_.take(scratch_bytes, device);
}

void Exchange::advance(Lane& lane) {
  Operation& operation = *lane.operation;
  const Piece& piece = *lane.piece;
  while (lane.slice < count_slices(*operation.program, piece)) {
    for (; lane.step < piece.steps.size(); ++lane.step) {
      const Step& step = piece.steps[lane.step];
      if (!(step.action == Action::kSend ? send(lane, step) : receive(lane, step))) return;
      lane.has_opened = lane.has_heard_offer = false;
    }
    lane.slice += operation.program->lanes;
    lane.step = 0;
    lane.unlanded = 0;
  }
  finish_part(operation);
}

bool Exchange::send(Lane& lane, const Step& step) {
  const auto [offset, bytes] = span_of(lane);
  const std::shared_ptr<Region>& source = lane.operation->regions[lane.piece->buffer];
  if (is_small(*lane.piece)) {
    Credit& credit = credits_[step.peer];
    if (credit.lent_bytes > kMostLentBytes) {
      credit.waiting.push_back(&lane);
      return false;
    }
    credit.lent_bytes += bytes + kRecordBytes;
    std::string note = note_of(lane, step, Say::kOffer).with({});
    note.resize(sizeof(Note) + bytes);
    source->copy_out(offset, std::span(note).subspan(sizeof(Note)));
    write(lane, step.peer, {.context = data_, .note = std::move(note)});
    return true;
  }

  if (!std::exchange(lane.has_opened, true) && lane.slice == 0) {
    tell(step.peer, note_of(lane, step, Say::kOffer));
  }
  const auto grant = await(lane, step, Say::kGrant);
  if (!grant) return false;
  std::string_view body = grant->body;
  const auto target = take<Target>(body);
  if (!target) throw Error("a peer's grant is malformed");
  write(lane, step.peer,
        {data_, note_of(lane, step, Say::kLanded).with({}), source, offset, bytes, *target});
  return true;
}

bool Exchange::receive(Lane& lane, const Step& step) {
  if (lane.unlanded > 0) return false;  // The slice may yet have to be sent again.
  if (is_small(*lane.piece)) {
    const auto offer = await(lane, step, Say::kOffer);
    if (offer) apply_small(lane, step, offer->body);
    return offer.has_value();
  }

  Operation& operation = *lane.operation;
  const size_t buffer = lane.piece->buffer;
  const bool uses_scratch = needs_scratch(*lane.piece, step, operation.regions[buffer]->device());
  if (!std::exchange(lane.has_opened, true)) {
    RegionKey& key = operation.keys[buffer];
    if (!uses_scratch && key == 0) key = transport_.regions().open(operation.regions[buffer]);
    const Target target = uses_scratch
                              ? transport_.target(operation.scratch->key, lane.scratch_offset)
                              : transport_.target(key, span_of(lane).offset);
    tell(step.peer, note_of(lane, step, Say::kGrant), bytes_of(target));
  }
  if (lane.slice == 0 && !lane.has_heard_offer) {
    lane.has_heard_offer = await(lane, step, Say::kOffer).has_value();
    if (!lane.has_heard_offer) return false;
  }
  if (!await(lane, step, Say::kLanded)) return false;
  if (uses_scratch) apply(lane, step, operation.scratch->region->at(lane.scratch_offset));
  return true;
}

void Exchange::apply_small(Lane& lane, const Step& step, const std::string& bytes) {
  if (bytes.size() != lane.piece->bytes) throw Error("a peer's offer is malformed");
  const Region& region = *lane.operation->regions[lane.piece->buffer];
  if (step.action == Action::kReceive) {
    region.copy_in(lane.piece->offset, bytes);
  } else if (region.device() == kOnHost) {
    apply(lane, step, bytes.data());
  } else {
    const Region& scratch = *lane.operation->scratch->region;
    scratch.copy_in(lane.scratch_offset, bytes);
    apply(lane, step, scratch.at(lane.scratch_offset));
  }
  size_t& used_bytes = credits_[step.peer].used_bytes;
  used_bytes += bytes.size() + kRecordBytes;
  if (used_bytes >= kMostLentBytes / 8) {
    tell(step.peer, {.say = Say::kCredit, .bytes = std::exchange(used_bytes, 0)});
  }
}

void Exchange::apply(Lane& lane, const Step& step, const char* arrived) {
  const Program& program = *lane.operation->program;
  const Region& region = *lane.operation->regions[lane.piece->buffer];
  const auto [offset, bytes] = span_of(lane);
  if (bytes == 0) return;
  Reduction work{region.at(offset), arrived, bytes, program.type, program.fold};
  if (region.device() == kOnHost) return reduce_on_host(work);
  Gpu& gpu = Gpu::get(region.device());
  if (step.action == Action::kReceive) return gpu.copy(work.into, arrived, bytes);
  const auto twin = [](void** arguments) { reduce_on_host(*static_cast<Reduction*>(*arguments)); };
  gpu.launch({gpu_kernel, "gpupath_reduce", twin}, bytes / 16, &work);
}

// Takes the note if it has come, and else has the lane woken when it does.
std::optional<Exchange::Heard> Exchange::await(Lane& lane, const Step& step, Say say) {
  const Operation& operation = *lane.operation;
  const Key key{operation.number, step.peer, step.tag, say, lane.slice};
  const auto found = heard_.find(key);
  if (found == heard_.end()) {
    waiting_[key] = &lane;
    return {};
  }
  const Note& note = found->second.note;
  if (note.bytes != lane.piece->bytes || note.signature != operation.signature) {
    const bool sends = step.action == Action::kSend;
    const std::string theirs =
        note.bytes != lane.piece->bytes ? std::to_string(note.bytes) + " bytes" : "another dtype";
    throw Error("rank " + std::to_string(members_[step.peer].global_rank) +
                (sends ? " expects " : " sends ") + theirs + ", but its peer " +
                (sends ? "sends " : "expects ") + std::to_string(lane.piece->bytes) + " bytes in " +
                operation.program->description);
  }
  return std::move(heard_.extract(found).mapped());
}

void Exchange::write(Lane& lane, int peer, Write write) {
  const bool reads_source = write.bytes > 0;
  lane.unlanded += reads_source;
  ++lane.operation->unfinished;
  // The operation outlives this, since it is either unfinished or its writes are cancelled.
  write.done = [this, &lane, peer, reads_source, slice = lane.slice](Outcome outcome) {
    try {
      if (outcome != Outcome::kLanded) {
        throw Error("rank " + std::to_string(members_[peer].global_rank) +
                    (outcome == Outcome::kRefused ? " refused a write" : " has exited or died"));
      }
      Operation& operation = *lane.operation;
      operation.moved_at = Clock::now();
      const bool is_freed = reads_source && lane.slice == slice && --lane.unlanded == 0;
      if (is_freed && lane.piece->steps[lane.step].action != Action::kSend) advance(lane);
      finish_part(operation);
    } catch (const Error& error) {
      fail_(error.what());
    }
  };
  transport_.write(members_[peer].id, std::move(write));
}

void Exchange::hear(int peer, const Note& note, std::string_view body) {
  if (note.say == Say::kCredit) {
    Credit& credit = credits_[peer];
    credit.lent_bytes -= std::min<size_t>(credit.lent_bytes, note.bytes);
    for (Lane* lane : std::exchange(credit.waiting, {})) advance(*lane);
    return;
  }
  const Key key{note.number, peer, note.tag, note.say, note.slice};
  heard_[key] = {note, std::string(body)};
  const auto waiter = waiting_.extract(key);
  if (waiter.empty()) return transport_.announce();  // Someone may wait for an offer from anyone.
  waiter.mapped()->operation->moved_at = Clock::now();
  advance(*waiter.mapped());
}

void Exchange::tell(int peer, const Note& note, std::string_view body) {
  const Context context = note.say == Say::kOffer ? data_ : control_;
  transport_.write(members_[peer].id, {.context = context, .note = note.with(body)});
}

void Exchange::finish_part(Operation& operation) {
  if (--operation.unfinished > 0) return;
  release(operation);
  running_.erase(std::ranges::find(running_, &operation, &std::shared_ptr<Operation>::get));
}

void Exchange::release(Operation& operation) {
  for (const RegionKey key : operation.keys) transport_.regions().close(key);
  operation.regions = {};
  if (operation.scratch != nullptr) operation.scratch->is_taken = false;
  operation.is_over = true;
  transport_.announce();
}

void Exchange::drop_all() {
  transport_.forget(data_);
  for (const auto& operation : std::exchange(running_, {})) {
    operation->has_failed = true;
    release(*operation);
  }
  waiting_.clear();
  heard_.clear();
  credits_.clear();
  pool_.clear();
}

std::set<int> Exchange::awaited_by(const Operation& operation) const {
  std::set<int> peers;
  for (const Lane& lane : operation.lanes) {
    const bool is_finished = lane.slice >= count_slices(*operation.program, *lane.piece);
    if (!is_finished) peers.insert(lane.piece->steps[lane.step].peer);
  }
  return peers;
}

bool Exchange::has_note_against(uint64_t number, uint64_t signature) const {
  for (auto entry = heard_.lower_bound({number, 0, 0, Say{}, 0});
       entry != heard_.end() && entry->first.number == number; ++entry) {
    if (entry->second.note.signature != signature) return true;
  }
  return false;
}

bool Exchange::has_offer(int peer, uint64_t number, uint32_t tag) const {
  return heard_.contains({number, peer, tag, Say::kOffer, 0});
}

}  // namespace gpupath::comm
