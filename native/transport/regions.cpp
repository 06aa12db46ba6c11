#include "regions.h"

#include "gpu.h"

namespace gpupath::transport {

const Registration* Region::on(VerbsNic& nic) {
  const auto [entry, is_new] = registrations_.try_emplace(&nic);
  if (is_new) entry->second = nic.add_memory({base_, size_}, device_);
  return entry->second.get();
}

void Region::copy_out(size_t offset, std::span<char> into) const {
  if (into.empty()) return;
  if (device_ != kOnHost) return Gpu::get(device_).copy(into.data(), at(offset), into.size());
  std::memcpy(into.data(), at(offset), into.size());
}

void Region::copy_in(size_t offset, std::string_view bytes) const {
  if (bytes.empty()) return;
  if (device_ != kOnHost) return Gpu::get(device_).copy(at(offset), bytes.data(), bytes.size());
  bytes.copy(at(offset), bytes.size());
}

RegionKey Regions::open(std::shared_ptr<Region> region) {
  const RegionKey key = sign(secret_, bytes_of(++opened_));
  open_[key] = std::move(region);
  return key;
}

Region* Regions::find(RegionKey key) const {
  const auto found = open_.find(key);
  return found != open_.end() ? found->second.get() : nullptr;
}

}  // namespace gpupath::transport
