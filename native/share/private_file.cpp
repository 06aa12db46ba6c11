#include "private_file.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

namespace gpupath::share {
namespace {

// Each holds a descriptor plus one, or 0. No lock guards them, since a fork may come at any time.
constinit std::array<std::atomic<int>, 16> open_files{};

void replace(int before, int after) {
  for (std::atomic<int>& slot : open_files) {
    int expected = before + 1;
    if (slot.compare_exchange_strong(expected, after + 1)) return;
  }
}

}  // namespace

void PrivateFile::reset(int descriptor) {
  replace(descriptor_, descriptor);
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = descriptor;
}

void PrivateFile::close_all_in_child() {
  for (std::atomic<int>& slot : open_files) {
    if (const int held = slot.exchange(0)) close(held - 1);
  }
}

std::string describe_errno(const std::string& action, int error) {
  return "cannot " + action + ": " + std::strerror(error);
}

}  // namespace gpupath::share
