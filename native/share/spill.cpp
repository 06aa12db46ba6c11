#include "spill.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "pool.h"

namespace gpupath::share {
namespace {

off_t place_of(size_t slot) { return static_cast<off_t>(slot * kBlockBytes); }

void punch(int file, size_t first, size_t count) {
  fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, place_of(first), place_of(count));
}

template <typename Transfer, typename Byte>
int transfer_block(Transfer transfer, int file, uint32_t slot, Byte* block) {
  for (off_t done = 0; done < place_of(1);) {
    const ssize_t moved = transfer(file, block + done, kBlockBytes - done, place_of(slot) + done);
    if (moved <= 0) return moved < 0 ? errno : EIO;
    done += moved;
  }
  return 0;
}

}  // namespace

int Spill::allocate(uint32_t first, size_t count) {
  if (const int error = posix_fallocate(*file_, place_of(first), place_of(count))) {
    punch(*file_, first, count);  // It may have got some of the way.
    return error;
  }
  for (size_t slot = first + count; slot-- > first;) spare_.push_back(slot);
  return 0;
}

int Spill::reserve(size_t blocks) {
  if (blocks <= reserved()) return 0;
  if (!file_) {
    std::string path = folder + "/gpupath-spill-XXXXXX";
    file_.reset(mkostemp(path.data(), O_CLOEXEC));
    if (!file_) return errno;
    unlink(path.c_str());
  }
  const size_t before = reserved();
  int error = 0;
  while (error == 0 && reserved() < blocks && !holes_.empty()) {
    error = allocate(holes_.back(), 1);
    if (error == 0) holes_.pop_back();
  }
  if (error == 0 && reserved() < blocks) {
    error = allocate(end_, blocks - end_);
    if (error == 0) end_ = blocks;
  }
  if (error != 0) trim(before);
  return error;
}

void Spill::trim(size_t blocks) {
  if (blocks == 0 && spare_.size() == reserved()) {
    file_.reset();
    end_ = 0;
    spare_ = holes_ = {};
  }
  for (; reserved() > blocks && !spare_.empty(); spare_.pop_back()) {
    punch(*file_, spare_.back(), 1);
    holes_.push_back(spare_.back());
  }
}

std::optional<uint32_t> Spill::claim() {
  if (spare_.empty()) return {};
  const uint32_t slot = spare_.back();
  spare_.pop_back();
  return slot;
}

int Spill::write(uint32_t slot, const char* block) const {
  return transfer_block(pwrite, *file_, slot, block);
}

int Spill::read(uint32_t slot, char* block) const {
  return transfer_block(pread, *file_, slot, block);
}

}  // namespace gpupath::share
