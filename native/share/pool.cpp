#include "pool.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

namespace gpupath::share {

void Pool::attach(int file, uint32_t token) {
  struct stat about{};
  if (fstat(file, &about) != 0 || static_cast<size_t>(about.st_size) <= kBlockBytes) return;
  const size_t bytes = about.st_size;
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) return;  // Copies then go by pageable memory.
  madvise(mapped, bytes, MADV_DONTFORK);
  madvise(mapped, bytes, MADV_DONTDUMP);
  blocks_ = {static_cast<char*>(mapped) + kBlockBytes, bytes - kBlockBytes};
  owners_ = {static_cast<std::atomic<uint32_t>*>(mapped), blocks_.size() / kBlockBytes};
  token_ = token;
}

std::optional<uint32_t> Pool::claim() {
  for (uint32_t index = 0; index < owners_.size(); ++index) {
    uint32_t nobody = 0;
    if (owners_[index] == 0 && owners_[index].compare_exchange_strong(nobody, token_)) return index;
  }
  return {};
}

size_t Pool::free_bytes() const {
  return kBlockBytes * std::ranges::count_if(owners_, [](const auto& owner) { return owner == 0; });
}

}  // namespace gpupath::share
