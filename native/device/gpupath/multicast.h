// Multicast reaches the windows of this node, four bytes at a time, by NVSwitch if there is one.
// Like plain loads and stores it checks nothing, and needs a barrier or a signal to order it.
#pragma once

#include "numbers.h"
#include "records.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define GPUPATH_HAS_MULTIMEM
#endif

namespace gpupath::device {

// The multicast address is an alias of the window's own, and so needs a fence of its own kind.
GPUPATH_ANYWHERE void multicast_store(const Window& window, u64 offset, u32 word) {
#ifdef GPUPATH_HAS_MULTIMEM
  if (window.multicast != nullptr) {
    asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1; fence.proxy.alias;" ::"l"(
                     window.multicast + offset),
                 "r"(word)
                 : "memory");
    return;
  }
#endif
  for (int place = 0; place < window.node_size; ++place) {
    *reinterpret_cast<u32*>(window.node_base + place * window.stride + offset) = word;
  }
}

// In the order of the ranks, so that all get the same bits.
template <typename Format>
GPUPATH_ANYWHERE auto sum_over_node(const Window& window, u64 offset) {
  using Stored = typename Format::Stored;  // NOLINT(readability-redundant-typename): C++17
  float sum = 0;
  for (int place = 0; place < window.node_size; ++place) {
    const char* const address = window.node_base + place * window.stride + offset;
    sum += Format::load(*reinterpret_cast<const Stored*>(address));
  }
  return Format::store(sum);
}

GPUPATH_ANYWHERE float multicast_sum_float(const Window& window, u64 offset) {
#ifdef GPUPATH_HAS_MULTIMEM
  if (window.multicast != nullptr) {
    float sum;
    asm volatile("fence.proxy.alias; multimem.ld_reduce.relaxed.sys.global.add.f32 %0, [%1];"
                 : "=f"(sum)
                 : "l"(window.multicast + offset)
                 : "memory");
    return sum;
  }
#endif
  return sum_over_node<Native<float>>(window, offset);
}

// Of two numbers, side by side.
GPUPATH_ANYWHERE u32 multicast_sum_bfloat16(const Window& window, u64 offset) {
#ifdef GPUPATH_HAS_MULTIMEM
  if (window.multicast != nullptr) {
    u32 sums;
    asm volatile(
        "fence.proxy.alias; multimem.ld_reduce.relaxed.sys.global.add.acc::f32.bf16x2 %0, [%1];"
        : "=r"(sums)
        : "l"(window.multicast + offset)
        : "memory");
    return sums;
  }
#endif
  const u32 second = sum_over_node<BFloat16>(window, offset + 2);
  return sum_over_node<BFloat16>(window, offset) | second << 16;
}

}  // namespace gpupath::device
