// Copies and sums of rows, each by one warp. Rows whose size is a multiple of 16 are aligned so.
#pragma once

#include "../device/gpupath/device.h"

namespace gpupath::kernels {

using namespace device;

constexpr int kMostChoices = 32;

// A row on some rank. Negative if there is none.
GPUPATH_ANYWHERE i64 place_of(i64 rank, i64 row) { return rank << 32 | row; }
GPUPATH_ANYWHERE int rank_at(i64 place) { return static_cast<int>(place >> 32); }
GPUPATH_ANYWHERE i64 row_at(i64 place) { return place & 0xFFFFFFFF; }

template <typename Stored, int kCount>
struct alignas(sizeof(Stored) * kCount) Pack {
  Stored values[kCount];
};

GPUPATH_ANYWHERE void copy_row(char* to, const char* from, i64 bytes) {
#ifdef __CUDACC__
  const auto copy_as = [&](auto unit) {
    using Unit = decltype(unit);
    for (i64 at = Warp::rank(); at < bytes / sizeof unit; at += Warp::size()) {
      reinterpret_cast<Unit*>(to)[at] = reinterpret_cast<const Unit*>(from)[at];
    }
  };
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes;
  bits % 16 == 0 ? copy_as(Pack<u32, 4>{}) : bits % 4 == 0 ? copy_as(u32{}) : copy_as(char{});
#else
  const i64 first = bytes * Warp::rank() / Warp::size();
  std::memcpy(to + first, from + first, bytes * (Warp::rank() + 1) / Warp::size() - first);
#endif
}

enum class Number : i64 { kBytes, kBFloat16, kFloat16, kFloat32 };

class Terms {
 public:
  GPUPATH_ANYWHERE void add(const char* row, float weight = 1) {
    rows_[count_] = row;
    weights_[count_++] = weight;
  }

  // Plain bytes have at most one term. With none the row is zeros.
  GPUPATH_ANYWHERE void sum_into(char* to, i64 bytes, Number number) const {
    if (count_ == 1 && weights_[0] == 1) return copy_row(to, rows_[0], bytes);
    switch (number) {
      case Number::kBytes: return sum_as<Native<unsigned char>>(to, bytes);
      case Number::kBFloat16: return sum_as<BFloat16>(to, bytes);
      case Number::kFloat16: return sum_as<Float16>(to, bytes);
      case Number::kFloat32: return sum_as<Native<float>>(to, bytes);
    }
  }

 private:
  template <typename Format>
  GPUPATH_ANYWHERE void sum_as(char* to, i64 bytes) const {
    bytes % 16 == 0 ? sum_packs<Format, 16 / sizeof(typename Format::Stored)>(to, bytes)
                    : sum_packs<Format, 1>(to, bytes);
  }

  template <typename Format, int kCount>
  GPUPATH_ANYWHERE void sum_packs(char* to, u64 bytes) const {
    using Unit = Pack<typename Format::Stored, kCount>;
    for (u64 at = Warp::rank(); at < bytes / sizeof(Unit); at += Warp::size()) {
      float sums[kCount] = {};
      for (int term = 0; term < count_; ++term) {
        const Unit unit = reinterpret_cast<const Unit*>(rows_[term])[at];
        for (int i = 0; i < kCount; ++i) sums[i] += weights_[term] * Format::load(unit.values[i]);
      }
      Unit unit;
      for (int i = 0; i < kCount; ++i) unit.values[i] = Format::store(sums[i]);
      reinterpret_cast<Unit*>(to)[at] = unit;
    }
  }

  const char* rows_[kMostChoices];
  float weights_[kMostChoices];
  int count_ = 0;
};

}  // namespace gpupath::kernels
