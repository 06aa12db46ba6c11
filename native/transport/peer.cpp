#include "peer.h"

#include <algorithm>

namespace gpupath::transport {
namespace {

constexpr size_t kUnpacedBytes = kKiB;  // So that barriers and grants never wait behind a limit.
constexpr size_t kUnstripedBytes = 16 * kKiB;
constexpr Duration kStaysBulky = 2s;

}  // namespace

Peer::Peer(Local& local, const Card& card, std::function<void()> wake)
    : view{.landed = [this](const auto& chunk, bool is_refused) { land(chunk, is_refused); },
           .changed = std::move(wake)},
      routes(local, card, view,
             [this](Path& path) {
               for (auto& chunk : path.unlanded()) {
                 if (chunk->path == path.id) orphans_.push_back(std::move(chunk));
               }
             }),
      local_(local) {}

void Peer::queue(Write write) {
  if (write.bytes > 0) bulk_at_ = Clock::now();
  waiting_bytes_ += write.bytes;
  ++open_transfers_;
  Line& line = lines_[write.context];
  line.waiting.push_back(std::make_shared<Transfer>(Transfer{std::move(write)}));
  view.changed();
}

void Peer::pump() {
  if (is_drained()) return;
  const Moment now = Clock::now();
  resend(now);
  // Contexts take turns, a chunk each.
  for (bool has_sent = true; has_sent;) {
    has_sent = false;
    for (auto& [context, line] : lines_) has_sent |= !line.waiting.empty() && cut(line, now);
  }
}

bool Peer::tick(Moment now) {
  if (!is_drained() && bulk_at_ && waiting_bytes_ > 0) bulk_at_ = now;
  const bool is_bulky = bulk_at_ && now - *bulk_at_ < kStaysBulky;
  using enum Routes::Need;
  const bool awaits = routes.tick(now, is_bulky ? kAllPaths : is_drained() ? kNone : kOnePath);
  if (routes.is_gone) end_all({}, Outcome::kPeerGone);
  pump();
  return awaits || !is_drained();
}

void Peer::cancel(Context context) {
  end_all(context, {});
  lines_.erase(context);
}

void Peer::survey(Moment now) {
  usable_.clear();
  states_.clear();
  for (Path& path : routes.paths) {
    if (!path.is_usable()) continue;
    const auto [from, to] = path.lane;
    const bool borrows_here = !path.lane.is_in_memory() && from != local_.card.own_nic;
    const bool borrows_there = !path.lane.is_in_memory() && to != routes.card.own_nic;
    const bool is_borrowed = borrows_here || borrows_there;
    const bool is_taken = (is_borrowed && !local_.settings.borrows_nics) ||
                          (borrows_there && (view.busy_nics >> to & 1) != 0) ||
                          (borrows_here && local_.board.is_busy(local_.card.nics[from].address,
                                                                Direction::kSending, now));
    const auto& planned = routes.planned_ways;
    const bool is_planned = planned.empty() || path.way == kOnlyWay ||
                            std::ranges::find(planned, path.way) != planned.end();
    using enum Standing;
    usable_.push_back(&path);
    states_.push_back(path.state(is_borrowed, is_taken     ? kOwnerBusy
                                              : is_planned ? kWelcome
                                                           : kOffPlan));
  }
}

// A path for the next piece of a write, and the most payload that it should take.
std::optional<std::pair<Path*, size_t>> Peer::choose(size_t payload_bytes, size_t all_bytes,
                                                     Moment now) {
  if (all_bytes > kUnpacedBytes && pacer != nullptr && !pacer->allows(now)) return {};
  survey(now);
  if (payload_bytes == 0) {
    const auto path = choose_for_small(states_);
    return path ? std::optional(std::pair(usable_[*path], size_t{0})) : std::nullopt;
  }
  const size_t waiting_bytes = std::max(waiting_bytes_, payload_bytes);
  if (waiting_bytes <= kUnstripedBytes) {
    for (PathState& state : states_) {
      if (state.is_borrowed) state.standing = Standing::kOwnerBusy;
    }
  }
  const auto choice = choose_for_chunk(states_, waiting_bytes);
  return choice ? std::optional(std::pair(usable_[choice->path], choice->bytes)) : std::nullopt;
}

void Peer::give(Path& path, std::shared_ptr<Chunk> chunk, Moment now) {
  const size_t bytes = chunk->bytes + (chunk->is_last() ? chunk->transfer->write.note.size() : 0);
  if (pacer != nullptr) pacer->spend(bytes);
  if (bytes > kUnpacedBytes && path.lane.from == local_.card.own_nic) {
    local_.board.mark(local_.card.nics[path.lane.from].address, Direction::kSending, now);
  }
  path.send(std::move(chunk));
}

bool Peer::cut(Line& line, Moment now) {
  const std::shared_ptr<Transfer> transfer = line.waiting.front();
  const size_t left = transfer->write.bytes - transfer->cut_bytes;
  const auto choice = choose(left, left + transfer->write.note.size(), now);
  if (!choice) return false;
  // A crumb is not left for a chunk of its own.
  const bool takes_all = left <= std::min(choice->second * 5 / 4, kMostChunkBytes);
  const size_t bytes = takes_all ? left : choice->second;
  auto chunk =
      std::make_shared<Chunk>(Chunk{transfer, line.next_index++, transfer->cut_bytes, bytes});
  transfer->cut_bytes += bytes;
  waiting_bytes_ -= bytes;
  ++transfer->open_chunks;
  if (chunk->is_last()) line.waiting.pop_front();
  give(*choice->first, std::move(chunk), now);
  return true;
}

void Peer::resend(Moment now) {
  for (auto& chunk : std::exchange(orphans_, {})) {
    const auto holder = std::ranges::find(routes.paths, chunk->path, &Path::id);
    const bool is_held = holder != routes.paths.end() && holder->is_open() && !holder->is_silent;
    if (chunk->is_over() || is_held) continue;
    if (const auto choice = choose(chunk->bytes, chunk->bytes, now)) {
      give(*choice->first, std::move(chunk), now);
    } else {
      orphans_.push_back(std::move(chunk));
    }
  }
}

void Peer::land(const std::shared_ptr<Chunk>& chunk, bool is_refused) {
  if (chunk->is_over()) return;
  chunk->has_landed = true;
  if (chunk->is_resent) std::ranges::for_each(routes.paths, &Path::let_go);
  Transfer& transfer = *chunk->transfer;
  transfer.is_refused |= is_refused;
  if (--transfer.open_chunks == 0 && transfer.cut_bytes == transfer.write.bytes) {
    end(transfer, transfer.is_refused ? Outcome::kRefused : Outcome::kLanded);
  }
}

void Peer::end(Transfer& transfer, std::optional<Outcome> outcome) {
  transfer.is_over = true;
  --open_transfers_;
  transfer.write.source.reset();  // A silent path may hold the transfer for long.
  const auto done = std::exchange(transfer.write.done, {});
  if (done && outcome) done(*outcome);
}

void Peer::end_all(std::optional<Context> context, std::optional<Outcome> outcome) {
  if (is_drained()) return;
  std::vector<std::shared_ptr<Transfer>> ending;
  const auto add = [&](const std::shared_ptr<Transfer>& transfer) {
    if (transfer->is_over || transfer->write.context != context.value_or(transfer->write.context))
      return;
    transfer->is_over = true;
    waiting_bytes_ -= transfer->write.bytes - transfer->cut_bytes;
    ending.push_back(transfer);
  };
  for (auto& [each, line] : lines_) {
    if (each == context.value_or(each)) std::ranges::for_each(std::exchange(line.waiting, {}), add);
  }
  for (const auto& chunk : orphans_) add(chunk->transfer);
  for (const Path& path : routes.paths) {
    for (const auto& chunk : path.unlanded()) add(chunk->transfer);
  }
  std::ranges::for_each(routes.paths, &Path::let_go);
  for (const auto& transfer : ending) end(*transfer, outcome);
}

}  // namespace gpupath::transport
