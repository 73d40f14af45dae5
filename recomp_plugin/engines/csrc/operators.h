// The facts of `tape/operators.py` for each overload, and which calls a dispatch mode would see.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <atomic>
#include <string>
#include <unordered_map>

#include "python.h"
#include "storage.h"

namespace recomp {

using Arguments = c10::ArrayRef<const c10::IValue>;

// A number for each `Operator.identity`. The caller holds the GIL.
inline int number_of(const std::string& identity) {
  static auto& numbers = *new std::unordered_map<std::string, int>;
  return numbers.try_emplace(identity, static_cast<int>(numbers.size())).first->second;
}

// Calls `visit(tensor, argument, member)`, where `member` is -1 outside a list. A number that
// Python has wrapped as a tensor is a constant, and is left out.
template <typename Visit>
void each_tensor(Arguments arguments, Visit&& visit) {
  auto offer = [&](const c10::IValue& item, size_t argument, int member) {
    const at::Tensor& tensor = item.toTensor();
    if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      visit(tensor, argument, member);
    }
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensor()) {
      offer(arguments[i], i, -1);
    } else if (arguments[i].isList()) {
      int member = 0;
      for (const c10::IValue& item : arguments[i].toListRef()) {
        if (item.isTensor()) offer(item, i, member);
        ++member;
      }
    }
  }
}

inline bool is_given(const c10::IValue& item) {
  return item.isTensor() && item.toTensor().defined();
}

struct Operator {
  std::string name;
  // The Python `Operator`. It is never released, and neither is this.
  py::handle described;
  int identity = -1;
  size_t argument_count = 0, result_count = 0;
  // Only for aten, whose operators are never unregistered. A pure one is found by its name.
  std::optional<c10::OperatorHandle> handle, twin;
  std::optional<c10::OperatorName> pure_name;
  // For a foreign operator, its facts if it should be vouched for.
  std::shared_ptr<Operator> as_pure;
  bool only_views = false, reshapes = false, foreign = true, pinned = true, writes = true;
  bool in_place = false, fills = false, batch_norm = false, needs_statistics = false;
  bool transfers = false, random = false, draws_mask = false, heavy = false;
  bool convolves = false, recurs = false, is_clone = false, is_safe_softmax = false;
  bool is_pure = false, ordered_on_cpu = false, casts = false;
  int dropout_at = -1, generator_at = -1;
  c10::SmallVector<size_t, 2> written_arguments;
  bool is_composite = false;
  // Whether its kernel has been seen to call other operators.
  std::shared_ptr<std::atomic<bool>> has_inner_calls = std::make_shared<std::atomic<bool>>(false);
  // The backends for which a composite has a kernel of its own, and those under which it is recast.
  c10::SmallVector<DispatchKey, 2> own_kernels, autocasts;

  // Whether the call only passes its work on to other calls, which are then seen in their turn.
  bool passes_on(DispatchKeySet keys, DispatchKeySet excluded) const {
    for (DispatchKey key : autocasts) {
      if (keys.has(key) && !excluded.has(key)) return true;
    }
    // Without a tensor there is no autograd key, which is where a composite is taken apart.
    return is_composite && !keys.empty() &&
           std::none_of(own_kernels.begin(), own_kernels.end(),
                        [&](DispatchKey key) { return keys.has(key); });
  }

  c10::OperatorHandle find() const {
    if (handle) return *handle;
    return c10::Dispatcher::singleton().findSchemaOrThrow(pure_name->name.c_str(),
                                                          pure_name->overload_name.c_str());
  }

  bool updates_statistics(Arguments arguments) const { return batch_norm && arguments[5].toBool(); }

  // Visits the storages that the call may write. A foreign kernel may write all that it is given.
  template <typename Visit>
  void each_written(Arguments arguments, Visit&& visit) const {
    const bool trains = updates_statistics(arguments);
    each_tensor(arguments, [&](const at::Tensor& tensor, size_t argument, int) {
      const bool is_declared =
          batch_norm ? trains && (argument == 3 || argument == 4)
                     : std::count(written_arguments.begin(), written_arguments.end(), argument) > 0;
      const Storage* storage = storage_of(tensor);
      if (storage && (is_declared || (foreign && !is_weight(tensor)))) visit(*storage);
    });
  }
};

namespace detail {

inline void read_facts(Operator& op, py::handle facts) {
  const std::pair<const char*, bool*> flags[] = {
      {"only_views", &op.only_views}, {"reshapes", &op.reshapes},
      {"foreign", &op.foreign},       {"pin", &op.pinned},
      {"writes", &op.writes},         {"in_place", &op.in_place},
      {"fills", &op.fills},           {"batch_norm", &op.batch_norm},
      {"transfers", &op.transfers},   {"random", &op.random},
      {"draws_mask", &op.draws_mask}, {"heavy", &op.heavy},
      {"convolves", &op.convolves},   {"needs_statistics", &op.needs_statistics},
      {"recurs", &op.recurs},         {"is_pure", &op.is_pure},
      {"casts", &op.casts},           {"ordered_on_cpu", &op.ordered_on_cpu}};
  for (auto [name, flag] : flags) *flag = py::bool_(py::object(facts.attr(name)));
  op.name = py::cast<std::string>(facts.attr("name"));
  op.identity = number_of(py::cast<std::string>(facts.attr("identity")));
  op.dropout_at = py::cast<int>(facts.attr("dropout_at"));
  op.generator_at = py::cast<int>(facts.attr("generator_at"));
  for (py::handle written : facts.attr("written_arguments")) {
    op.written_arguments.push_back(py::cast<size_t>(written[py::int_(0)]));
  }
}

inline const Operator* describe(const c10::OperatorHandle& handle, bool is_aten) {
  py::gil_scoped_acquire gil;
  static auto& known = *new std::unordered_map<std::string, Operator>;
  const c10::FunctionSchema& schema = handle.schema();
  const std::string key = c10::toString(schema);
  if (auto found = known.find(key); found != known.end()) return &found->second;

  Operator op;
  op.argument_count = schema.arguments().size();
  op.result_count = schema.returns().size();
  py::object facts = ask("describe", schema.name(), schema.overload_name());
  if (!facts.is_none()) read_facts(op, facts);
  op.is_composite = handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
  for (auto backend :
       {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::XPU, DispatchKey::MPS, DispatchKey::HPU,
        DispatchKey::MTIA, DispatchKey::Meta, DispatchKey::PrivateUse1}) {
    if (op.is_composite && handle.hasKernelForDispatchKey(backend))
      op.own_kernels.push_back(backend);
  }
  if (is_aten && !facts.is_none()) {
    op.handle = handle;
    op.is_clone = op.name == "clone";
    op.is_safe_softmax = op.name == "_safe_softmax";
    if (!facts.attr("twin").is_none()) {
      op.twin = c10::Dispatcher::singleton().findOp({schema.name() + "_", schema.overload_name()});
    }
  }
  if (!facts.is_none() && (is_aten || !facts.attr("as_pure").is_none())) {
    for (auto cast : {DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU,
                      DispatchKey::AutocastMPS, DispatchKey::AutocastHPU, DispatchKey::AutocastMTIA,
                      DispatchKey::AutocastPrivateUse1}) {
      if (handle.hasKernelForDispatchKey(cast)) op.autocasts.push_back(cast);
    }
  }
  if (op.is_pure) op.pure_name = handle.operator_name();
  if (!facts.is_none() && !facts.attr("as_pure").is_none()) {
    op.as_pure = std::make_shared<Operator>(op);
    read_facts(*op.as_pure, facts.attr("as_pure"));
    op.as_pure->pure_name = handle.operator_name();
    op.as_pure->described = py::object(facts.attr("as_pure")).release();
  }
  op.described = facts.release();
  return &known.try_emplace(key, std::move(op)).first->second;
}

}  // namespace detail

// Null for an event that is no operator call, such as a profiler's label.
inline const Operator* operator_of(const at::RecordFunction& call) {
  // An operator's name lies in its schema, so for aten the address stands for the overload.
  thread_local std::unordered_map<const char*, const Operator*> aten;
  if (auto found = aten.find(call.name()); found != aten.end()) return found->second;
  const auto name = call.operator_name();
  const auto handle = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
  if (!handle || !handle->hasSchema()) return nullptr;
  thread_local std::unordered_map<c10::OperatorName, const Operator*> others;
  const bool is_aten = name->name.starts_with("aten::");
  if (is_aten && call.name() == handle->schema().name().c_str()) {
    const Operator* op = detail::describe(*handle, true);
    return aten[call.name()] = op;
  }
  const Operator*& op = others[*name];
  if (!op || op->argument_count != handle->schema().arguments().size()) {
    op = detail::describe(*handle, is_aten);
  }
  return op;
}

// A boxed call shows the whole of its caller's stack.
inline Arguments last(Arguments stack, size_t count) {
  TORCH_CHECK(stack.size() >= count, "an operator was called with too few arguments");
  return stack.slice(stack.size() - count);
}

}  // namespace recomp
