// Call one recorded operator again. The caller holds the GIL, which is let go around the kernel.
//
// Invariant: the kernel finds the arguments, settings and random state that it found in forward.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "values.h"

namespace recomp {

namespace detail {

inline at::Tensor resolve(const Recipe& recipe, Input& input, const Layer& layer, bool copies) {
  const Geometry& geometry = input.geometry;
  if (input.value) {
    const Storage& data = input.value->data;
    if (!data || !geometry.fits(data)) raise("replay_differs", layer.name, recipe.name());
    return geometry.on(copies ? whole_copy(data) : data);
  }
  if (input.anchor.parked) {
    const Storage back = input.anchor.parked->for_recipe();
    return geometry.on(copies ? whole_copy(back) : back);
  }
  if (!input.anchor.storage) {
    return at::empty_strided(geometry.sizes, geometry.strides,
                             at::dtype(geometry.dtype).device(input.device));
  }
  if (!input.is_intact()) {
    raise("anchor_changed", layer.name, recipe.name(), at::IntArrayRef(geometry.sizes));
  }
  return geometry.on(copies ? whole_copy(input.anchor.storage) : input.anchor.storage);
}

inline torch::jit::Stack arguments_of(Recipe& recipe, const Layer& layer, bool overwrites) {
  torch::jit::Stack stack = recipe.arguments;
  bool copies = recipe.can_overwrite && recipe.op->in_place && !overwrites;
  size_t copied_list = stack.size();
  for (Input& input : recipe.inputs) {
    at::Tensor tensor = resolve(recipe, input, layer, std::exchange(copies, false));
    c10::IValue& argument = stack[input.argument];
    if (input.member < 0) {
      argument = std::move(tensor);
      continue;
    }
    if (std::exchange(copied_list, input.argument) != input.argument) {
      argument = argument.toList().copy();
    }
    argument.toList().set(input.member, std::move(tensor));
  }
  if (recipe.trains) stack[1].toTensor().set_requires_grad(true);
  return stack;
}

// The operator's own bits, without its three further passes and their temporaries.
inline void safe_softmax(torch::jit::Stack& stack) {
  const at::Tensor scores = stack[0].toTensor();
  const int64_t dim = stack[1].toInt();
  at::Tensor result = scores.softmax(dim, stack[2].toOptional<at::ScalarType>());
  // A row that is masked throughout comes out as NaN. Only a CPU can look without waiting.
  if (result.numel() && (!result.is_cpu() || result.narrow(dim, 0, 1).isnan().any().item<bool>())) {
    result.masked_fill_(scores.amax(dim, true).isneginf(), 0);
  }
  stack = {std::move(result)};
}

// False if another thread has drawn from its generator meanwhile.
inline bool try_kernel(Recipe& recipe, torch::jit::Stack& stack, bool overwrites) {
  const Operator& op = *recipe.op;
  py::gil_scoped_release released;
  at::AutoGradMode grad_mode(recipe.trains);
  std::shared_ptr<void> rewound;
  if (recipe.random && op.generator_at >= 0 && recipe.random->generator.device().is_cpu()) {
    stack[op.generator_at] = recipe.random->private_copy();
  } else if (recipe.random) {
    rewound = recipe.random->rewind();
  }
  if (recipe.failures) recipe.failures->begin_replay();
  if (op.is_safe_softmax) {
    safe_softmax(stack);
  } else {
    (overwrites && op.twin ? *op.twin : op.find()).callBoxed(stack);
  }
  return !recipe.random || recipe.random->was_alone();
}

inline void call_kernel(Recipe& recipe, const Layer& layer, torch::jit::Stack& stack,
                        bool overwrites) {
  constexpr int kAttempts = 64;
  const torch::jit::Stack given = recipe.random && recipe.random->end ? stack : torch::jit::Stack();
  for (int attempt = 1; !try_kernel(recipe, stack, overwrites); ++attempt) {
    if (attempt == kAttempts) raise("replay_differs", layer.name, recipe.name());
    stack = given;
  }
}

// The user's dispatch modes are shown the call, so that counters stay right, and have no say in it.
inline void show_to_modes(const Operator& op, torch::jit::Stack arguments,
                          const torch::jit::Stack& results) {
  py::list tensors;
  for (const c10::IValue& result : results) tensors.append(result.toOptional<at::Tensor>());
  OwnWork own;
  c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  ask("show_to_modes", op.described, tensors,
      py::cpp_function([&] { op.find().callBoxed(arguments); }));
}

}  // namespace detail

// The storage of each result. With `overwrites`, the first takes the first argument's memory.
inline c10::SmallVector<Storage, 3> replay(Recipe& recipe, const Layer& layer, bool overwrites) {
  const bool has_modes = c10::impl::dispatch_mode_enabled();
  torch::jit::Stack stack, shown;
  {
    KernelsOnly guard;
    if (recipe.mask) return {recipe.mask->restore()};
    // A custom function's backward may overwrite either of the two.
    if (!recipe.op)
      return {detail::resolve(recipe, recipe.inputs[0], layer, layer.has_functions).storage()};
    stack = detail::arguments_of(recipe, layer, overwrites);
    if (has_modes) shown = stack;
    if (recipe.settings.hold()) {
      detail::call_kernel(recipe, layer, stack, overwrites);
    } else {
      recipe.settings.run_under([&] { detail::call_kernel(recipe, layer, stack, overwrites); });
    }
  }
  if (recipe.failures && !recipe.failures->saw_none()) raise("out_of_memory", layer.name);
  if (recipe.probed && recipe.probed != probe(stack[0].toTensor())) {
    raise("replay_differs", layer.name, recipe.name());
  }
  if (has_modes) detail::show_to_modes(*recipe.op, std::move(shown), stack);
  c10::SmallVector<Storage, 3> results;
  for (const c10::IValue& result : stack) {
    const Storage* storage = is_given(result) ? storage_of(result.toTensor()) : nullptr;
    results.push_back(storage ? *storage : Storage());
  }
  return results;
}

}  // namespace recomp
