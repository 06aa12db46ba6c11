// Formats of numbers: how each is stored, and what it computes in.
#pragma once

#include "platform.h"

namespace gpupath::device {

template <typename To, typename From>
GPUPATH_ANYWHERE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <typename Number>
struct Native {
  using Stored = Number;
  GPUPATH_ANYWHERE static Number load(Stored stored) { return stored; }
  GPUPATH_ANYWHERE static Stored store(Number number) { return number; }
};

// Both halves compute in float, and round to the nearest even.
struct BFloat16 {
  using Stored = unsigned short;
  GPUPATH_ANYWHERE static float load(Stored stored) {
    return same_bits<float>(unsigned{stored} << 16);
  }
  GPUPATH_ANYWHERE static Stored store(float number) {
    const auto bits = same_bits<unsigned>(number);
    return number != number ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Stored = unsigned short;
  GPUPATH_ANYWHERE static float load(Stored stored) {
    const unsigned size = stored & 0x7FFFU;
    const unsigned normal = (size << 13) + (size >= 0x7C00 ? 0x70000000 : 0x38000000);
    const auto tiny = same_bits<unsigned>(static_cast<float>(size) * 0x1p-24F);
    return same_bits<float>((size < 0x400 ? tiny : normal) | (stored & 0x8000U) << 16);
  }
  GPUPATH_ANYWHERE static Stored store(float number) {
    const auto bits = same_bits<unsigned>(number);
    const unsigned size = bits & 0x7FFFFFFF;
    const unsigned normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
    const unsigned tiny = same_bits<unsigned>(same_bits<float>(size) + 0.5F) - 0x3F000000;
    const unsigned huge = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    return (size < 0x38800000 ? tiny : size < 0x47800000 ? normal : huge) | (bits >> 16 & 0x8000);
  }
};

}  // namespace gpupath::device
