#include "group.h"

#include <algorithm>

#include "verdict.h"

namespace gpupath::comm {
namespace {

constexpr size_t kRemembered = 1024;
constexpr Duration kWatchInterval = 20ms;
constexpr Duration kCheckInterval = 500ms;
constexpr Duration kTieGrace = 20s;  // For a third rank to say which of two is odd.
constexpr size_t kLetterPartBytes = 32 * kKiB;
constexpr size_t kMostLetterBytes = 64 * kMiB;
constexpr size_t kMostLetters = 1 << 16;

}  // namespace

Group::Group(Transport& transport, Context context, Duration timeout)
    : transport_(transport),
      context_(context),
      timeout_(timeout),
      exchange_(transport, context, members_, [this](const std::string& why) { fail(why); }) {
  transport_.listen(context, *this);
  transport_.listen(context + 1, *this);
}

Group::~Group() {
  exchange_.drop_all();
  transport_.forget(context_ + 1);
}

void Group::meet(std::vector<Member> members, int rank) {
  members_ = std::move(members);
  rank_ = rank;
  for (int peer = 0; const Member& member : members_) rank_of_[member.id] = peer++;
  for (const auto& [sender, text] : std::exchange(before_meeting_, {})) on_signal(sender, text);
}

std::shared_ptr<Operation> Group::prepare(std::shared_ptr<const Program> program) const {
  if (failure_) throw Error(*failure_);
  for (const Piece& piece : program->pieces) {
    for (const Step& step : piece.steps) {
      if (step.peer < 0 || step.peer >= std::ssize(members_)) throw Error("no such rank");
    }
  }
  auto operation = std::make_shared<Operation>();
  operation->signature = sign({}, program->description);
  operation->program = std::move(program);
  return operation;
}

std::shared_ptr<Operation> Group::start(std::shared_ptr<const Program> program,
                                        const Buffers& buffers) {
  auto operation = prepare(std::move(program));
  operation->number = started_++;
  history_.push_back({operation->program, operation->signature});
  if (history_.size() > kRemembered) history_.pop_front();
  if (exchange_.has_note_against(operation->number, operation->signature)) {
    // It runs as an operation that waits for itself, until the inquiry has named the odd rank.
    const Piece wait{0, 0, 0, {{Action::kReceive, rank_, 0}}};
    operation->program = std::make_shared<Program>(Program{{}, {wait}, 1, 1});
    inquire(operation->number, nullptr);
  }
  launch(operation, buffers);
  return operation;
}

std::shared_ptr<Operation> Group::start_between_two(std::shared_ptr<const Program> program,
                                                    const Buffers& buffers) {
  auto operation = prepare(std::move(program));
  const Step& step = operation->program->pieces.at(0).steps.at(0);
  operation->number =
      kBetweenTwo | between_two_[{step.peer, step.tag, step.action == Action::kSend}]++;
  launch(operation, buffers);
  return operation;
}

void Group::launch(const std::shared_ptr<Operation>& operation, const Buffers& buffers) {
  try {
    exchange_.start(operation, buffers);
  } catch (const Error& error) {
    fail(error.what());
  }
}

std::optional<int> Group::find_sender(uint32_t tag) const {
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    const auto found = between_two_.find({peer, tag, false});
    const uint64_t next = found != between_two_.end() ? found->second : 0;
    if (exchange_.has_offer(peer, kBetweenTwo | next, tag)) return peer;
  }
  return {};
}

void Group::mail(int peer, std::string_view letter) {
  if (peer < 0 || peer >= std::ssize(members_)) throw Error("no such rank");
  do {
    const std::string_view part = letter.substr(0, kLetterPartBytes);
    letter.remove_prefix(part.size());
    exchange_.tell(peer, {.say = Say::kMail, .tag = !letter.empty()}, part);
  } while (!letter.empty());
}

void Group::fail(const std::string& reason) {
  if (failure_) return;
  stop(reason);
  const std::string told = reason.substr(0, kLetterPartBytes) + " (as rank " +
                           std::to_string(members_.at(rank_).global_rank) + " saw it)";
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    if (peer != rank_) exchange_.tell(peer, {.say = Say::kAbort}, told);
  }
}

void Group::stop(const std::string& reason) {
  failure_ = failure_.value_or(reason);
  inquiry_.reset();
  exchange_.drop_all();
  transport_.announce();
}

void Group::on_signal(PeerId sender, std::string_view text) {
  if (rank_ < 0) {
    before_meeting_.emplace_back(sender, text);
    return;
  }
  const auto peer = rank_of_.find(sender);
  const auto note = take<Note>(text);
  if (peer == rank_of_.end() || !note || failure_) return;
  try {
    hear(peer->second, *note, text);
  } catch (const Error& error) {
    fail(error.what());
  }
}

void Group::hear(int peer, const Note& note, std::string_view body) {
  const Called* ours = called(note.number);
  switch (note.say) {
    case Say::kAbort: return stop(std::string(body));
    case Say::kMail: return take_mail(peer, note, body);
    case Say::kCredit: return exchange_.hear(peer, note, body);
    case Say::kAsk:
      return exchange_.tell(peer, {.say = Say::kAnswer, .number = note.number},
                            ours != nullptr ? ours->program->description : "");
    case Say::kAnswer:
      if (inquiry_ && inquiry_->number == note.number) inquiry_->answers[peer] = body;
      return;
    case Say::kCheck:
    case Say::kOffer:
    case Say::kGrant:
    case Say::kLanded:
      if (ours != nullptr && ours->signature != note.signature)
        return inquire(note.number, nullptr);
      if (note.say != Say::kCheck) exchange_.hear(peer, note, body);
  }
}

void Group::take_mail(int peer, const Note& note, std::string_view part) {
  std::string& letter = unfinished_letters_[peer].append(part);
  if (letter.size() > kMostLetterBytes) throw Error("a peer's letter is over 64 MiB");
  if (note.tag != 0) return;
  letters_.emplace_back(peer, std::exchange(letter, {}));
  if (letters_.size() > kMostLetters) letters_.pop_front();
}

const Group::Called* Group::called(uint64_t number) const {
  const uint64_t oldest = started_ - history_.size();
  return number >= oldest && number < started_ ? &history_[number - oldest] : nullptr;
}

bool Group::on_tick(Moment now) {
  if (failure_ || now - watched_at_ < kWatchInterval) return false;
  watched_at_ = now;
  const bool checks = now - checked_at_ >= kCheckInterval;
  if (checks) checked_at_ = now;
  for (const auto& operation : std::set(exchange_.running())) {
    if (!failure_) watch(operation, now, checks);
  }
  if (!inquiry_) return false;
  const auto& [number, deadline, overdue, answers] = *inquiry_;
  if (overdue && (overdue->is_over || now - overdue->moved_at < timeout_ - inquiry_time())) {
    inquiry_.reset();
    return false;
  }
  // Who is odd shows only once all have called.
  const auto has_called = [](const auto& answer) { return !answer.second.empty(); };
  const size_t callers = std::ranges::count_if(answers, has_called);
  const bool is_clear = !overdue && callers == members_.size();
  const Duration grace = !overdue && callers < 3 ? kTieGrace : 0s;
  if (is_clear || now >= deadline + std::min(grace, timeout_ / 2)) {
    fail(verdict(*inquiry_));
  } else {
    for (const auto& [peer, answer] : answers) {
      if (answer.empty() && peer != rank_)
        exchange_.tell(peer, {.say = Say::kAsk, .number = number});
    }
  }
  return true;
}

// A check finds ranks that disagree and both wait. It also makes the transport call a peer that we
// only receive from, and so learn of its death.
void Group::watch(const std::shared_ptr<Operation>& operation, Moment now, bool checks) {
  const Duration waited = now - operation->moved_at;
  if (waited < kWatchInterval || (inquiry_ && !inquiry_->overdue)) return;
  for (const int peer : exchange_.awaited_by(*operation)) {
    if (is_gone(peer))
      return fail(list_ranks({members_[peer].global_rank}) + " has exited or died");
    if (checks && waited > kCheckInterval / 2) {
      exchange_.tell(peer, {Say::kCheck, 0, operation->number, 0, 0, operation->signature});
    }
  }
  if (waited > timeout_ - inquiry_time()) inquire(operation->number, operation);
}

void Group::inquire(uint64_t number, std::shared_ptr<Operation> overdue) {
  if (inquiry_ && (overdue || !inquiry_->overdue)) return;
  inquiry_ = {number, Clock::now() + inquiry_time(), std::move(overdue)};
  const Called* ours = called(number);
  inquiry_->answers[rank_] = ours != nullptr ? ours->program->description : "";
  for (int peer = 0; peer < std::ssize(members_); ++peer) {
    if (peer != rank_) exchange_.tell(peer, {.say = Say::kAsk, .number = number});
  }
}

std::string Group::verdict(const Inquiry& inquiry) {
  const bool is_collective = inquiry.number < kBetweenTwo;
  std::vector<Testimony> ranks;
  for (int peer = 0; const Member& member : members_) {
    const auto answer = inquiry.answers.find(peer++);
    if (answer == inquiry.answers.end()) {
      ranks.push_back({member.global_rank, {}, transport_.routes_to(member.id).describe()});
    } else if (is_collective) {
      ranks.push_back({member.global_rank, answer->second});
    }
  }
  const auto odd = name_the_odd(ranks);
  if (odd || !inquiry.overdue)
    return "ranks disagree: " + odd.value_or("they called different operations");

  std::vector<int> awaited;
  for (const int peer : exchange_.awaited_by(*inquiry.overdue)) {
    awaited.push_back(members_[peer].global_rank);
  }
  return "waited " + std::to_string(timeout_ / 1ms) + " ms for " +
         inquiry.overdue->program->description + ": " +
         name_the_absent(ranks).value_or("nothing came from " + list_ranks(awaited));
}

}  // namespace gpupath::comm
