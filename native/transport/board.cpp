#include "board.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <fstream>

#include "wire.h"

namespace gpupath::transport {
namespace {

// Two NICs whose marks collide only make a borrower too polite.
constexpr size_t kMarks = 8192;
constexpr size_t kBoardBytes = kMarks * sizeof(int64_t);
constexpr Duration kMarkLasts = 50ms;
// A reader that waited for a core sees marks later than its `now`. Any further ahead are by another
// time namespace's clock.
constexpr Duration kMostLead = 2s;

void* map_board() {
  const std::string name = "/gpupath-nics-1-" + std::to_string(geteuid());
  const File file(shm_open(name.c_str(), O_RDWR | O_CREAT, 0600));
  struct stat status{};
  const bool is_ours = fstat(*file, &status) == 0 && status.st_uid == geteuid() &&
                       posix_fallocate(*file, 0, kBoardBytes) == 0;
  // With no board to share, every NIC looks idle.
  void* mapped = mmap(nullptr, kBoardBytes, PROT_READ | PROT_WRITE,
                      is_ours ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, is_ours ? *file : -1, 0);
  checked(mapped == MAP_FAILED ? -1 : 0, "mmap");
  return mapped;
}

}  // namespace

Board::Board(uint64_t host)
    : host_(host), marks_(static_cast<std::atomic<int64_t>*>(map_board())) {}

Board::~Board() { munmap(marks_, kBoardBytes); }

void Board::mark(uint32_t address, Direction direction, Moment now) {
  mark_of(address, direction).store(nanoseconds(now), std::memory_order_relaxed);
}

bool Board::is_busy(uint32_t address, Direction direction, Moment now) const {
  const int64_t marked_ns = mark_of(address, direction).load(std::memory_order_relaxed);
  const std::chrono::nanoseconds age(nanoseconds(now) - marked_ns);
  return age < kMarkLasts && age > -kMostLead;
}

std::atomic<int64_t>& Board::mark_of(uint32_t address, Direction direction) const {
  return marks_[sign({host_, static_cast<uint64_t>(direction)}, bytes_of(address)) % kMarks];
}

uint64_t this_host() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  checked(stat("/proc/thread-self/ns/net", &network), "/proc/thread-self/ns/net");
  return sign({network.st_dev, network.st_ino}, boot);
}

}  // namespace gpupath::transport
