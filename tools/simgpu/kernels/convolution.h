// cuDNN's planner needs a GPU, so a convolution only allocates its results and a given workspace.
#pragma once

#include <cuda_runtime_api.h>

#include <set>

#include "tensors.h"

namespace sim {

// What the best engine of a forward convolution takes.
inline int64_t convolution_workspace = 0;

// Returns whether a lesser engine runs. As in torch, one that has been fallen back on for lack of
// workspace stays in use, for that thread and those sizes.
inline bool falls_back(const Tensor& input, const Tensor& weight) {
  thread_local auto& fallen = *new std::set<std::vector<int64_t>>;
  std::vector<int64_t> key = input.sizes().vec();
  key.insert(key.end(), weight.sizes().begin(), weight.sizes().end());
  if (!convolution_workspace) return false;
  try {
    if (!fallen.contains(key)) at::empty({convolution_workspace}, input.options().dtype(at::kByte));
  } catch (const c10::OutOfMemoryError&) {
    cudaGetLastError();
    fallen.insert(key);
  }
  return fallen.contains(key);
}

inline std::vector<int64_t> convolved_sizes(const Stack& args) {
  const Tensor &input = args[0].toTensor(), &weight = args[1].toTensor();
  const bool is_transposed = args[6].toBool();
  std::vector<int64_t> sizes{input.size(0),
                             is_transposed ? weight.size(1) * args[8].toInt() : weight.size(0)};
  for (int64_t d = 2; d < input.dim(); d++) {
    const auto along = [&](int argument) {
      const auto list = args[argument].toIntVector();
      return list[std::min<size_t>(d - 2, list.size() - 1)];
    };
    const int64_t stride = along(3), reach = along(5) * (weight.size(d) - 1) + 1 - 2 * along(4);
    sizes.push_back(is_transposed ? (input.size(d) - 1) * stride + reach + along(7)
                                  : (input.size(d) - reach) / stride + 1);
  }
  return sizes;
}

// Returns whether it fell back on another engine.
inline bool run_convolution(const Stack& args, bool is_backward, Stack* stack) {
  torch::jit::drop(*stack, args.size());
  cudaLaunchKernel(nullptr, {}, {}, nullptr, 0, nullptr);
  const Tensor &input = args[is_backward].toTensor(), &weight = args[1 + is_backward].toTensor();
  const bool weight_decides =
      weight.dim() == input.dim() && weight.suggest_memory_format() != at::MemoryFormat::Contiguous;
  const auto format = (weight_decides ? weight : input).suggest_memory_format();
  const auto blank = [&](at::IntArrayRef sizes) {
    return at::empty(sizes, input.options().memory_format(format));
  };
  if (!is_backward) {
    stack->push_back(blank(convolved_sizes(args)));
    return falls_back(input, weight);
  }
  const auto wanted = args[10].toBoolList();
  torch::jit::push(*stack, wanted[0] ? blank(input.sizes()) : Tensor(),
                   wanted[1] ? blank(weight.sizes()) : Tensor(),
                   wanted[2] ? at::empty({args[0].toTensor().size(1)}, input.options()) : Tensor());
  return false;
}

}  // namespace sim
