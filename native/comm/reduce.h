// Element-wise reduction. The host compiles this, and so does NVRTC for a GPU.
#pragma once

#include "../device/gpupath/numbers.h"

namespace gpupath::comm {

using device::BFloat16;
using device::Float16;
using device::Native;

enum class Type : int {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
};

enum class Fold : int { kSum, kProduct, kMin, kMax, kAnd, kOr, kXor };

struct Reduction {
  void* into;
  const void* from;
  unsigned long long bytes;
  Type type;
  Fold fold;
};

// The elements that one thread takes.
struct Stride {
  unsigned long long first, step;
};

template <typename Format, typename Combine>
GPUPATH_ANYWHERE void fold_with(const Reduction& work, Stride stride, Combine combine) {
  using Stored = typename Format::Stored;  // NOLINT(readability-redundant-typename): C++17
  Stored* __restrict into = static_cast<Stored*>(work.into);
  const Stored* __restrict from = static_cast<const Stored*>(work.from);
  const unsigned long long count = work.bytes / sizeof(Stored);
  for (auto at = stride.first; at < count; at += stride.step) {
    into[at] = Format::store(combine(Format::load(into[at]), Format::load(from[at])));
  }
}

// A NaN wins either comparison.
template <typename Format>
GPUPATH_ANYWHERE void compare(const Reduction& work, Stride stride) {
  if (work.fold == Fold::kMin) {
    fold_with<Format>(work, stride, [](auto a, auto b) { return b < a || b != b ? b : a; });
  } else {
    fold_with<Format>(work, stride, [](auto a, auto b) { return b > a || b != b ? b : a; });
  }
}

template <typename Format>
GPUPATH_ANYWHERE void fold_floats(const Reduction& work, Stride stride) {
  switch (work.fold) {
    case Fold::kSum: return fold_with<Format>(work, stride, [](auto a, auto b) { return a + b; });
    case Fold::kProduct:
      return fold_with<Format>(work, stride, [](auto a, auto b) { return a * b; });
    default: return compare<Format>(work, stride);
  }
}

// Only comparisons need the sign. The rest wrap around, as PyTorch's do.
template <typename Signed, typename Unsigned>
GPUPATH_ANYWHERE void fold_integers(const Reduction& work, Stride stride, bool is_signed) {
  using Format = Native<Unsigned>;
  using Wide = decltype(Unsigned{} + 0U);
  switch (work.fold) {
    case Fold::kSum: return fold_with<Format>(work, stride, [](Wide a, Wide b) { return a + b; });
    case Fold::kProduct:
      return fold_with<Format>(work, stride, [](Wide a, Wide b) { return a * b; });
    case Fold::kAnd: return fold_with<Format>(work, stride, [](Wide a, Wide b) { return a & b; });
    case Fold::kOr: return fold_with<Format>(work, stride, [](Wide a, Wide b) { return a | b; });
    case Fold::kXor: return fold_with<Format>(work, stride, [](Wide a, Wide b) { return a ^ b; });
    default:
      return is_signed ? compare<Native<Signed>>(work, stride) : compare<Format>(work, stride);
  }
}

GPUPATH_ANYWHERE void reduce(const Reduction& work, Stride stride) {
  const bool is_signed = work.type < Type::kUInt8;
  switch (work.type) {
    case Type::kFloat16: return fold_floats<Float16>(work, stride);
    case Type::kBFloat16: return fold_floats<BFloat16>(work, stride);
    case Type::kFloat32: return fold_floats<Native<float>>(work, stride);
    case Type::kFloat64: return fold_floats<Native<double>>(work, stride);
    case Type::kInt8:
    case Type::kUInt8: return fold_integers<signed char, unsigned char>(work, stride, is_signed);
    case Type::kInt16:
    case Type::kUInt16: return fold_integers<short, unsigned short>(work, stride, is_signed);
    case Type::kInt32:
    case Type::kUInt32: return fold_integers<int, unsigned>(work, stride, is_signed);
    case Type::kInt64:
    case Type::kUInt64:
      return fold_integers<long long, unsigned long long>(work, stride, is_signed);
  }
}

}  // namespace gpupath::comm

#ifdef __CUDACC__
extern "C" __global__ void gpupath_reduce(gpupath::comm::Reduction work) {
  gpupath::comm::reduce(work, {blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x});
}
#endif
