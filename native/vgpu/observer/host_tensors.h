// Scripts build, convert and gather whole models on the CPU, and no value of those ever matters.
// So once a process has allocated a budget of large CPU tensors, further ones are left blank where
// that is possible: random fills, and work on blank inputs, are skipped, and their results read 0
// from memory that is never committed. Tensors that hold real data are still computed.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>
#include <string_view>
#include <unordered_map>

#include "known.h"

namespace observer::host {

constexpr size_t kBudgetBytes = size_t{256} << 20;
constexpr size_t kSamples = 32;
constexpr size_t kSampleBytes = 4096;

inline bool is_large(const at::Tensor& tensor) { return is_plain(tensor) && !is_small(tensor); }

// Whether stretches spread over it all hold zeros. Reading them commits no memory.
inline bool looks_blank(const at::Tensor& tensor) {
  static const char zeros[kSampleBytes] = {};
  const auto* data = static_cast<const char*>(tensor.const_data_ptr());
  const size_t span =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  if (data == nullptr || span < kSamples * kSampleBytes) return false;
  for (size_t i = 0; i < kSamples; ++i) {
    const size_t offset = (span - kSampleBytes) / (kSamples - 1) * i;
    if (std::memcmp(data + offset, zeros, kSampleBytes) != 0) return false;
  }
  return true;
}

// Zeros it by giving its pages back. Mapped files, and memory that processes share, have no
// allocator and would keep their content.
inline bool make_blank(const at::Tensor& tensor) {
  if (tensor.storage().allocator() == nullptr) return false;
  if (!tensor.is_non_overlapping_and_dense()) return looks_blank(tensor);
  static const size_t page = sysconf(_SC_PAGESIZE);
  auto* data = static_cast<char*>(tensor.mutable_data_ptr());
  const size_t head = std::min(-reinterpret_cast<uintptr_t>(data) % page, tensor.nbytes());
  const size_t body = (tensor.nbytes() - head) / page * page;
  std::memset(data, 0, head);
  std::memset(data + head + body, 0, tensor.nbytes() - head - body);
  return madvise(data + head, body, MADV_DONTNEED) == 0;
}

inline bool is_random(const c10::OperatorHandle& op) {
  static const std::set<std::string> names{"aten::normal_", "aten::uniform_"};
  return names.contains(op.schema().name());
}

inline bool only_moves(const c10::OperatorHandle& op) {
  static const std::set<std::string> names{"aten::copy_", "aten::cat", "aten::zero_",
                                           "aten::fill_"};
  return names.contains(op.schema().name());
}

inline bool may_be_skipped(const c10::OperatorHandle& op) {
  const std::string_view name = op.schema().name();
  return op.schema().returns().size() == 1 &&
         (op.hasTag(at::Tag::pointwise) || is_random(op) || only_moves(op) ||
          name == "aten::linalg_vector_norm");
}

inline c10::IValue on_meta(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().dim() > 0) {
    const at::Tensor& tensor = value.toTensor();
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kMeta));
  }
  if (!value.isTensorList()) return value;
  c10::List<at::Tensor> list;
  for (const c10::IValue& item : value.toListRef()) list.push_back(on_meta(item).toTensor());
  return list;
}

// A blank result of the shape that the operator would give. Undefined if it must be computed.
inline at::Tensor new_result(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const Unobserved unobserved;
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments) stack.push_back(on_meta(argument));
  try {
    op.callBoxed(stack);
  } catch (const std::exception&) {
    return {};  // The CPU's kernel gives the error in its own words.
  }
  const at::Tensor like = stack.back().isTensor() ? stack.back().toTensor() : at::Tensor();
  if (!like.defined() || (holds_integers(like) && !only_moves(op))) return {};
  at::Tensor result =
      at::empty_strided(like.sizes(), like.strides(), like.options().device(at::kCPU));
  return make_blank(result) ? result : at::Tensor();
}

// The operator's result, left blank. Undefined if it must be computed.
inline at::Tensor blank_result(const c10::OperatorHandle& op,
                               c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::fill_" &&
      !(arguments[1].isScalar() && arguments[1].toScalar().equal(0))) {
    return {};
  }
  const bool overwrites = is_random(op) || only_moves(op);
  at::Tensor written;
  size_t blank_inputs = 0;
  bool has_values = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (is_written(argument) && arguments[i].isTensor()) written = arguments[i].toTensor();
    if (is_written(argument) && (overwrites || argument.is_out())) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& input) {
      const bool is_blank = is_large(input) && looks_blank(input);
      blank_inputs += is_blank;
      has_values |= !is_blank && (is_large(input) || schema.name() == "aten::copy_");
    });
  }
  const bool is_fill = overwrites && schema.name() != "aten::cat";
  if (has_values || (blank_inputs == 0 && !is_fill)) return {};
  if (!written.defined()) return new_result(op, arguments);
  const bool may_skip = is_large(written) && (only_moves(op) || !holds_integers(written));
  // Shapes that do not match must still fail.
  const bool fits =
      schema.name() != "aten::copy_" || written.sizes() == arguments[1].toTensor().sizes();
  return may_skip && fits && make_blank(written) ? written : at::Tensor();
}

inline void skip_if_blank(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const size_t count = op.schema().arguments().size();
  const bool is_on_cpu = keys.highestPriorityTypeId() == c10::DispatchKey::CPU;
  at::Tensor result = is_on_cpu ? blank_result(op, torch::jit::last(*stack, count)) : at::Tensor();
  if (!result.defined()) return op.redispatchBoxed(keys, stack);
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(result));
}

// BackendSelect is the last key before a device's own kernel, and these operators leave it free.
inline void start_skipping() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                            c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !may_be_skipped(*op) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
      continue;
    }
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&skip_if_blank>());
  }
}

// Past the budget, large blocks are fresh mappings, which may exceed this machine's memory.
class Allocator final : public c10::Allocator {
 public:
  static Allocator& instance() {
    static auto* allocator = new Allocator;  // Tensors outlive static objects at exit.
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes <= kFloatLimitBytes) return usual_->allocate(bytes);
    const size_t before = allocated_bytes_.fetch_add(bytes);
    if (before + bytes <= kBudgetBytes) return usual_->allocate(bytes);
    if (before <= kBudgetBytes) start_skipping();
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) return usual_->allocate(bytes);
    madvise(data, bytes, MADV_NOHUGEPAGE);  // Or one small write would commit 2 MiB.
    const std::lock_guard lock(mutex_);
    sizes_[data] = bytes;
    return {data, data, &release, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    Allocator& self = instance();
    const std::lock_guard lock(self.mutex_);
    const auto block = self.sizes_.extract(data);
    if (block.empty()) return self.usual_->raw_deallocate(data);
    munmap(data, block.mapped());
  }

  c10::Allocator* usual_ = c10::GetCPUAllocator();
  std::atomic<size_t> allocated_bytes_ = 0;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
};

inline void leave_large_tensors_blank() {
  c10::SetCPUAllocator(&Allocator::instance(), /*priority=*/1);
}

}  // namespace observer::host
