// gpupath-traffic: one end of a flow. It takes lines on its input, and answers each with one:
//
//   the plan's fields, in order   ->  its card
//   the other end's card          ->  "connected"
//   "count", again and again      ->  seconds, messages, failures, right bytes, wrong bytes
//
// The first "count" starts the traffic. An answer of "unable" and a reason is its last. It ends
// with its input, and so with its parent.
#include <sys/prctl.h>

#include <csignal>
#include <deque>
#include <iostream>
#include <mutex>
#include <sstream>
#include <thread>

#include "end.h"

namespace gpupath::traffic {
namespace {

[[noreturn]] void give_up(const std::exception& error) {
  static std::mutex once;
  once.lock();
  std::cout << "unable " << error.what() << '\n' << std::flush;
  _exit(1);
}

// The kernel takes everything back at exit, and sooner than destructors would.
std::istringstream next_line() {
  std::cout << std::flush;
  std::string line;
  if (!std::getline(std::cin, line)) _exit(0);
  return std::istringstream(line);
}

Plan read_plan(std::istringstream words) {
  Plan plan{};
  words >> plan.device >> plan.port >> plan.gid_index >> plan.traffic_class >> plan.rnr_timer >>
      plan.numa_node >> plan.gpu >> plan.posts >> plan.transport >> plan.verb >> plan.threads >>
      plan.qps >> plan.mrs >> plan.mr_bytes >> plan.mtu >> plan.batch >> plan.depth >>
      plan.recv_depth >> plan.sges >> plan.own_domains >> plan.pattern;
  for (uint32_t size = 0; words >> size;) plan.sizes.push_back(size);
  if (plan.sizes.empty()) throw Error("the plan is malformed");
  return plan;
}

void write_card(const Card& card) {
  std::cout << card.gid.global.subnet_prefix << ' ' << card.gid.global.interface_id << ' '
            << card.lid << ' ' << card.first_address;
  for (const auto& numbers : {card.queue_pairs, card.keys}) {
    for (const uint32_t number : numbers) std::cout << ' ' << number;
  }
  std::cout << '\n';
}

Card read_card(std::istringstream words, const Plan& plan) {
  Card card{};
  words >> card.gid.global.subnet_prefix >> card.gid.global.interface_id >> card.lid >>
      card.first_address;
  for (uint32_t number = 0; words >> number;) {
    (card.queue_pairs.size() < plan.qps ? card.queue_pairs : card.keys).push_back(number);
  }
  return card;
}

void write_counts(const std::deque<Tally>& tallies, const Verified& verified) {
  const auto total = [&](std::atomic<uint64_t> Tally::* field) {
    uint64_t sum = 0;
    for (const Tally& tally : tallies) sum += tally.*field;
    return sum;
  };
  std::cout << std::fixed << seconds(Clock::now().time_since_epoch()) << ' '
            << total(&Tally::messages) << ' ' << total(&Tally::failures) << ' '
            << verified.right_bytes << ' ' << verified.wrong_bytes << '\n';
}

void serve() {
  const Plan plan = read_plan(next_line());
  std::optional<End> end;
  if (plan.verb != "register") end.emplace(plan);
  write_card(end ? end->card() : Card{});
  if (std::istringstream card = next_line(); end) end->connect(read_card(std::move(card), plan));
  std::cout << "connected\n";

  next_line();
  std::deque<Tally> tallies(plan.threads);
  std::vector<std::thread> threads;
  threads.reserve(plan.threads);
  for (uint32_t index = 0; index < plan.threads; ++index) {
    threads.emplace_back([&, index] {
      try {
        end ? end->pump(index, tallies[index]) : churn(plan, tallies[index]);
      } catch (const std::exception& error) {
        give_up(error);
      }
    });
  }
  for (Verified total;; next_line()) {
    const Verified more = end ? end->verify() : Verified{};
    total = {total.right_bytes + more.right_bytes, total.wrong_bytes + more.wrong_bytes};
    write_counts(tallies, total);
  }
}

}  // namespace
}  // namespace gpupath::traffic

int main() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // Even in the middle of a long set-up.
  try {
    gpupath::traffic::serve();
  } catch (const std::exception& error) {
    gpupath::traffic::give_up(error);
  }
}
