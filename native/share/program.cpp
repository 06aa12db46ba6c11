#include "program.h"

#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <array>
#include <cstdlib>
#include <new>

#include "waking.h"

namespace gpupath::share {
namespace {

constexpr int kTickMs = 20;

// Never destroyed: other libraries call CUDA from their destructors.
constinit std::atomic<Program*> instance = nullptr;
constinit std::mutex making;

void start_anew_in_child() {
  PrivateFile::close_all_in_child();
  instance = nullptr;
  new (&making) std::mutex;
  new (&turnstile) Turnstile;
}

}  // namespace

Program& program() {
  if (instance == nullptr) {
    [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, start_anew_in_child);
    const std::lock_guard lock(making);
    if (instance == nullptr) instance = new Program;
  }
  return *instance;
}

Program::Program() {
  monitor.order.priority = std::strtoll(setting("PRIORITY").c_str(), nullptr, 10);
  monitor.order.timeout_s = std::strtoll(setting("TIMEOUT_S", "600").c_str(), nullptr, 10);
  start_thread("gpupath share", [this] { serve(); });
}

Gpu* Program::current_gpu() {
  int device = 0;
  return REAL(cuCtxGetDevice, &device) == CUDA_SUCCESS ? memory.gpu(device) : nullptr;
}

std::optional<size_t> Program::free_bytes(Lock& lock, const std::string& uuid) {
  const Order& order = monitor.order;
  const uint64_t query = ++queries_;
  monitor.changed();
  // An old figure serves while the daemon is away.
  monitor.wait_until(lock, Clock::now() + 1s, [&] { return order.answered >= query; });
  monitor.await(lock, "the size of the GPU", [&] { return order.answered > 0 || order.epoch > 0; });
  if (!order.grants.contains(uuid)) return {};
  size_t bytes = order.grant(uuid).shown;
  for (const auto& [device, gpu] : memory.gpus) {
    if (gpu.uuid == uuid) bytes -= std::min(bytes, gpu.movable);
  }
  return bytes;
}

void Program::note(const std::string& text) {
  const Lock lock = monitor.lock();
  monitor.note(text);
}

void Program::obey(const std::string& line) {
  const Order before = std::exchange(monitor.order, read_order(line));
  const bool is_whole = memory.is_resident() && !mover.is_moving();
  if (monitor.order.nudges > before.nudges && is_whole) gate.nudge();
  if (!store.pool.is_attached()) store.pool.attach(link_.pool(), link_.token());
  monitor.changed();
}

Report Program::report() const {
  std::vector<GpuReport> gpus;
  bool is_asking = false;
  for (const auto& [device, gpu] : memory.gpus) {
    gpus.push_back({gpu.uuid, gpu.movable, gpu.resident, gpu.fixed, gpu.asked});
    is_asking |= gpu.asked > 0;
  }
  return {.is_open = gate.is_open(),
          .is_drained = gate.is_drained(),
          .wants = gate.is_wanted() || is_asking,
          .must_run = is_asking && contexts.is_capturing(),
          .is_woken = waking::is_woken(),
          .asks = memory.asks,
          .queries = queries_,
          .bytes_in = mover.bytes_in,
          .bytes_out = mover.bytes_out,
          .largest_chunk = memory.largest_chunk,
          .host = store.report(),
          .gpus = gpus,
          .trouble = mover.trouble(),
          .notes = monitor.notes};
}

// While there is no daemon the last order stays in force: whoever has the GPU runs on.
void Program::serve() {
  std::string told;
  for (int wait_ms = 0;;) {
    std::array<pollfd, 2> sources{{{link_.socket(), POLLIN, 0}, {monitor.changes(), POLLIN, 0}}};
    poll(sources.data(), sources.size(), wait_ms);
    eventfd_t changes = 0;
    if (sources[1].revents != 0) eventfd_read(monitor.changes(), &changes);
    waking::listen();
    const bool was_up = link_.is_up();
    if (!was_up) link_.connect();
    const std::vector<std::string> lines = was_up ? link_.receive() : std::vector<std::string>();

    Lock lock = monitor.lock();
    if (!was_up) {
      monitor.order.epoch = 0;
      monitor.order.reason = link_.obstacle();
      told.clear();
    }
    for (const std::string& line : lines) obey(line);
    gate.advance(memory.is_resident() && !mover.is_moving());
    mover.prepare();
    const bool stops = !lines.empty() && monitor.order.stop_again;
    const std::string news = write_report(report(), monitor.order);
    wait_ms = gate.is_closing() ? 1 : kTickMs;
    lock.unlock();

    if (link_.is_up() && std::exchange(told, news) != news) link_.send(news);
    if (stops) waking::stop_again();
  }
}

}  // namespace gpupath::share
