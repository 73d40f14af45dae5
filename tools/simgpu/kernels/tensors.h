// The tensors of a boxed call, and the CPU's view of their memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <string_view>
#include <vector>

namespace sim {

using at::Tensor;
using torch::jit::Stack;
using Tensors = std::vector<Tensor>;

inline void collect(const c10::IValue& value, Tensors& found) {
  if (value.isTensor() && value.toTensor().defined()) found.push_back(value.toTensor());
  if (value.isList()) {
    for (const auto& item : value.toListRef()) collect(item, found);
  }
}

inline Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors found;
  for (const auto& value : values) collect(value, found);
  return found;
}

inline Tensor on_cpu(const Tensor& t) {
  if (!t.defined() || !t.is_cuda()) return t;
  const auto options = t.options().device(at::kCPU);
  if (!t.numel()) return at::empty(t.sizes(), options);
  return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), options);
}

// One call of an operator that has run.
struct Call {
  const c10::OperatorHandle& op;
  // Without its namespace.
  std::string_view name;
  const Stack& args;
  c10::ArrayRef<c10::IValue> results;
  Tensors inputs = tensors_in(args), outputs = tensors_in(results), read = {}, written = outputs;

  void sort_arguments() {
    for (size_t i = 0; i < args.size(); i++) {
      const c10::Argument& argument = op.schema().arguments()[i];
      if (argument.alias_info() && argument.alias_info()->isWrite()) collect(args[i], written);
      if (!argument.is_out()) collect(args[i], read);
    }
  }
};

}  // namespace sim
