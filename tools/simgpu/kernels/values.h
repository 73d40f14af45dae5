// Write a call's results into device memory, with the CPU's kernel.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <sys/mman.h>

#include "sim.h"
#include "tensors.h"

namespace sim {

// If not, only integers and small tensors have values. The rest are zeros that take no memory.
inline bool has_all_values =
    !getenv("SIM_VALUES") || std::string_view(getenv("SIM_VALUES")) == "all";

inline bool has_values(const Tensor& t) {
  return has_all_values || t.storage().nbytes() <= kSimSmall;
}

inline bool is_computed(const Tensor& t) {
  constexpr int64_t kFewFloats = 4096;
  return has_all_values || (has_values(t) && (!t.is_floating_point() || t.numel() <= kFewFloats));
}

// Whole pages go back to the system.
inline void clear(const Tensor& t) {
  constexpr size_t kPage = 4096;
  if (!t.is_non_overlapping_and_dense() || !t.is_cuda()) return void(on_cpu(t).zero_());
  char *start = static_cast<char*>(t.data_ptr()), *end = start + t.nbytes();
  char* first = start + -reinterpret_cast<size_t>(start) % kPage;
  char* last = end - reinterpret_cast<size_t>(end) % kPage;
  if (first >= last) return std::fill(start, end, 0);
  std::fill(start, first, 0);
  madvise(first, last - first, MADV_DONTNEED);
  std::fill(last, end, 0);
}

inline c10::IValue on_cpu(const c10::IValue& value) {
  if (value.isTensor()) return on_cpu(value.toTensor());
  if (value.isGenerator()) return {};
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(on_cpu(item));
  return list;
}

inline Stack run_on_cpu(const c10::OperatorHandle& op, Stack args) {
  for (auto& arg : args) arg = on_cpu(arg);
  const auto& name = op.schema().name();
  // Only CUDA's softmax changes the type as it goes.
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && args[2].toBool()) {
    args[0] = args[0].toTensor().to(at::kFloat);
    args[2] = false;
  }
  if (name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data") {
    const at::ScalarType own = args[0].toTensor().scalar_type();
    args[3] = own;
    if (args.size() > 4) args[4] = at::empty({0}, own);
  }
  // Many processors take minutes over products in half precision.
  const bool multiplies = name.ends_with("mm") || name.starts_with("aten::convolution");
  if (multiplies && name != "aten::_grouped_mm") {
    for (auto& arg : args) {
      const bool is_half = arg.isTensor() && arg.toTensor().defined() &&
                           arg.toTensor().is_floating_point() && arg.toTensor().itemsize() == 2;
      if (is_half) arg = arg.toTensor().to(at::kFloat);
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &args);
  return args;
}

inline uint64_t mix(uint64_t a, uint64_t b) { return (a ^ b) * 0x9E3779B97F4A7C15 + (a >> 29); }

// Where the generator that a call draws from stands. It is never 0.
inline uint64_t generator_position(const Stack& args, c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  for (const auto& arg : args) {
    if (arg.isGenerator()) generator = arg.toGenerator();
  }
  return mix(mix(1, generator.current_seed()), generator.get_offset()) | 1;
}

// The CPU's generator, seeded for one call.
struct Seeded {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  Tensor state = generator.get_state();

  explicit Seeded(uint64_t seed) { generator.set_current_seed(seed ^ seed >> 32); }
  ~Seeded() { generator.set_state(state); }
};

// For a kernel that the CPU lacks: noise that depends on every bit of its inputs.
inline void fill_with_noise(const Call& call, uint64_t digest) {
  for (const auto& input : call.read) {
    const Tensor dense = on_cpu(input).contiguous();
    const std::string_view bytes(static_cast<const char*>(dense.data_ptr()), dense.nbytes());
    digest = mix(digest, std::hash<std::string_view>()(bytes));
  }
  const auto generator = at::detail::createCPUGenerator(digest ^ digest >> 32);
  for (const auto& t : call.written) {
    if (t.is_cuda()) {
      t.is_floating_point() ? on_cpu(t).uniform_(0.01, 0.5, generator) : on_cpu(t).zero_();
    }
  }
}

inline void copy_results(const Stack& values, const Call& call) {
  for (size_t i = 0; i < values.size(); i++) {
    const Tensors from = tensors_in(values[i]), to = tensors_in(call.results[i]);
    for (size_t j = 0; j < to.size(); j++) {
      const Tensor target = on_cpu(to[j]);
      if (j >= from.size() || from[j].numel() != target.numel()) {
        target.zero_();
      } else if (from[j].data_ptr() != target.data_ptr()) {
        target.copy_(from[j].reshape(target.sizes()));
      }
    }
  }
}

// `seed` is the generator's position if the call drew from it. Returns whether there are values.
inline bool write_values(const Call& call, uint64_t seed) {
  if (!std::ranges::all_of(call.inputs, is_computed) ||
      !std::ranges::all_of(call.outputs, is_computed)) {
    for (const auto& t : call.written) {
      if (has_values(t)) clear(t);
    }
    return false;
  }
  try {
    std::optional<Seeded> seeded;
    if (seed) seeded.emplace(seed);
    copy_results(run_on_cpu(call.op, call.args), call);
  } catch (const c10::Error&) {
    fill_with_noise(call, seed);
  }
  return true;
}

// Changes the last bit of one element, as adding in another order would.
inline void round_otherwise(const Tensor& t, int64_t element) {
  if (!t.is_floating_point() || !t.is_non_overlapping_and_dense()) return;
  const double value = on_cpu(t).as_strided({}, {}, element).item<double>();
  if (std::isnormal(value)) static_cast<char*>(t.data_ptr())[element * t.itemsize()] ^= 1;
}

// CUDA's softmax and its backward add up a long row in vectors, from its first aligned address.
inline void round_by_alignment(const Call& call) {
  constexpr int64_t kLongestShortRow = 1024, kVectorBytes = 16;
  const bool is_backward = call.name.ends_with("softmax_backward_data");
  if (!is_backward && call.name != "_softmax" && call.name != "_log_softmax") return;
  const Tensor &summed = call.inputs[0], &out = call.outputs[0];
  if (!summed.dim() || summed.size(call.args[1 + is_backward].toInt()) <= kLongestShortRow) return;
  if (summed.dim() - 1 != at::maybe_wrap_dim(call.args[1 + is_backward].toInt(), summed.dim())) {
    return;
  }
  // What it adds up may be a new tensor: a dense copy, or the gradient times the result.
  const bool is_new = !summed.is_contiguous() || call.name == "_softmax_backward_data";
  const size_t start = is_new ? 0 : reinterpret_cast<size_t>(summed.data_ptr());
  for (int64_t first = 0; first < out.numel(); first += out.size(-1)) {
    const int64_t shift = (start + first * summed.itemsize()) % kVectorBytes;
    if (shift) round_otherwise(out, first + shift);
  }
}

}  // namespace sim
