// Makes the exported functions from hooks.def, and leads lookups by name to them.
#include "hooks.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "actions.h"
#include "program.h"

// The parameters of an Entry, and their names.
#define WORDS(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l, T m, T n, T o, T p

namespace gpupath::share {
namespace {

// The newest version whose ABIs the table has.
constexpr int kKnownVersion = 13000;

template <typename Parameter>
Parameter from_word(Word word) {
  if constexpr (std::is_pointer_v<Parameter>) {
    return std::bit_cast<Parameter>(word);
  } else {
    return static_cast<Parameter>(word);
  }
}

template <typename... Parameters>
Status dispatch(Status (*action)(const Call&, Parameters...), const Call& call) {
  return [&]<size_t... Index>(std::index_sequence<Index...>) {
    return action(call, from_word<Parameters>(call.words[Index])...);
  }(std::index_sequence_for<Parameters...>());
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define HOOK(symbol, since, action)                                                    \
  namespace exported {                                                                 \
  extern "C" __attribute__((visibility("default"))) Status symbol(WORDS(Word));        \
  static constinit Hook hook_##symbol{#symbol, since, symbol};                         \
  Status symbol(WORDS(Word)) { return dispatch(&action, {hook_##symbol, {WORDS()}}); } \
  }
#include "hooks.def"
#undef HOOK
// NOLINTEND(bugprone-macro-parentheses)

namespace {

constexpr Hook* kHooks[] = {
#define HOOK(symbol, since, action) &exported::hook_##symbol,
#include "hooks.def"
#undef HOOK
};

std::string_view name_of(std::string_view symbol) { return symbol.substr(0, symbol.find('_')); }

// A function that the table lacks gets one of these, if its name says that it submits work or it
// is another ABI of one that is hooked. It waits for its turn like any launch, and is reported.
struct Spare {
  Hook hook;
  char symbol[64];
};

constexpr size_t kSpareCount = 64;
constinit Spare spares[kSpareCount]{};

Status call_spare(const Call& call) {
  program().note(std::string(call.hook.symbol) +
                 " is unknown to gpupath share. It waits for its turn, and memory that it makes "
                 "does not move");
  return gated(call);
}

template <size_t... Index>
constexpr auto make_spare_entries(std::index_sequence<Index...>) {
  return std::array<Entry, kSpareCount>{
      [](WORDS(Word)) { return call_spare({spares[Index].hook, {WORDS()}}); }...};
}

bool deserves_spare(std::string_view name) {
  constexpr std::string_view kWork[] = {"cuLaunch",      "cuGraphLaunch", "cuMemcpy",  "cuMemset",
                                        "cuStreamWrite", "cuStreamBatch", "cuMemAlloc"};
  if (name == "cuMemAllocHost") return false;
  return name.ends_with("Async") ||
         std::ranges::any_of(kWork, [&](auto start) { return name.starts_with(start); }) ||
         std::ranges::any_of(kHooks, [&](Hook* hook) { return name_of(hook->symbol) == name; });
}

void* spare_for(const std::string& symbol, void* real) {
  static constexpr auto kEntries = make_spare_entries(std::make_index_sequence<kSpareCount>());
  if (!deserves_spare(name_of(symbol))) return real;
  for (size_t index = 0; index < kSpareCount; ++index) {
    Spare& spare = spares[index];
    void* held = nullptr;
    if (spare.hook.real.compare_exchange_strong(held, real)) {
      symbol.copy(spare.symbol, sizeof spare.symbol - 1);
      spare.hook.symbol = spare.symbol;
    } else if (held != real) {
      continue;
    }
    return reinterpret_cast<void*>(kEntries[index]);
  }
  program().note(symbol + " is one of too many unknown calls, and does not wait for its turn");
  return real;
}

void* adopt(Hook& hook, void* real) {
  // A library that is linked to the driver leads a lookup on to our own export.
  if (real != reinterpret_cast<void*>(hook.entry)) hook.real = real;
  return reinterpret_cast<void*>(hook.entry);
}

// As the driver chooses: the newest ABI, and a per-thread one if that is wanted and there is one.
Hook* row_for(std::string_view name, int version, bool is_per_thread) {
  Hook* best = nullptr;
  const auto merit = [](Hook* hook) { return std::pair(hook->is_per_thread(), hook->since); };
  for (Hook* hook : kHooks) {
    if (name_of(hook->symbol) != name || hook->since > version) continue;
    if (hook->is_per_thread() && !is_per_thread) continue;
    if (best == nullptr || merit(hook) > merit(best)) best = hook;
  }
  return best;
}

}  // namespace

Status Call::forward() const {
  void* real = hook.real.load(std::memory_order_relaxed);
  if (real == nullptr) hook.real = real = driver_symbol(hook.symbol);
  if (real == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
  return std::apply(reinterpret_cast<Entry>(real), words);
}

Status Call::forward_with(size_t index, Word replacement) const {
  Call changed = *this;
  changed.words[index] = replacement;
  return changed.forward();
}

void* per_thread_stream() { return std::bit_cast<void*>(Word{2}); }

void* Call::meaning_of(void* stream) const {
  return stream == nullptr && hook.is_per_thread() ? per_thread_stream() : stream;
}

bool Call::is_capturing(void* stream) const {
  int capturing = 0;
  REAL(cuStreamIsCapturing, meaning_of(stream), &capturing);
  return capturing != 0;
}

void* hook_for_symbol(const char* symbol, void* real) {
  if (real == nullptr) return nullptr;
  for (Hook* hook : kHooks) {
    if (std::strcmp(hook->symbol, symbol) == 0) return adopt(*hook, real);
  }
  return spare_for(symbol, real);
}

Status get_proc_address(const Call& call, const char* name, void** function, int version,
                        uint64_t flags) {
  void* known = nullptr;  // What the newest version that we know would get.
  if (version > kKnownVersion) {
    Call older = call;
    older.words[1] = std::bit_cast<Word>(&known);
    older.forward_with(2, kKnownVersion);
  }
  const Status status = call.forward();
  if (status != CUDA_SUCCESS || *function == nullptr) return status;
  Hook* row = row_for(name, version, flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
  if (row != nullptr && (version <= kKnownVersion || known == *function)) {
    *function = adopt(*row, *function);
  } else {
    *function = spare_for(name, *function);
  }
  return status;
}

}  // namespace gpupath::share
