// A hooked call, and how the three routes to the driver all arrive at one.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

#include "driver.h"

namespace gpupath::share {

// Every hooked function takes at most this many integers and pointers, which travel alike. So one
// signature serves them all, and the words that a caller did not pass are just passed on.
using Word = uintptr_t;
using Words = std::array<Word, 16>;
using Entry = Status (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word,
                         Word, Word, Word, Word);

// One ABI of one function, for one kind of default stream.
struct Hook {
  const char* symbol;
  int since;  // The CUDA version at which cuGetProcAddress starts to give it.
  Entry entry;
  std::atomic<void*> real = nullptr;

  bool is_per_thread() const {
    return std::string_view(symbol).find("_pt") != std::string_view::npos;
  }
};

struct Call {
  Hook& hook;
  Words words;

  // Makes the real call.
  Status forward() const;
  Status forward_with(size_t index, Word replacement) const;

  // The stream that this call means, by a name that means the same to our own calls.
  void* meaning_of(void* stream) const;
  bool is_capturing(void* stream) const;
};

void* per_thread_stream();

// What a program gets in place of the driver's `real`, which may be just that.
void* hook_for_symbol(const char* symbol, void* real);

}  // namespace gpupath::share
