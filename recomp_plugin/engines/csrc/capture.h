// Make the recipes and values of one call of one layer.
//
// Invariant: a result is dropped only if its recipe will give the same bits.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include "tape.h"

namespace recomp {

class Capture {
 public:
  // `chained` lets recipes reach back into the previous layer, for sqrt.
  Capture(Tape& tape, std::shared_ptr<Layer> layer, bool chained)
      : tape_(tape), layer_(std::move(layer)), chained_(chained), stream_(current_stream()) {}

  // Work on a side stream is left alone: a rebuild would not be ordered with it.
  bool on_stream() const { return !stream_ || stream_ == current_stream(); }

  // The value under a plain tensor, if this layer may leave it to be rebuilt.
  std::shared_ptr<Value> dropped_here(const at::Tensor& tensor) {
    const Storage& storage = tensor.storage();
    const auto* found = tape_.dropped(storage);
    if (!found) return nullptr;
    Value& value = **found;
    if (!value.version.holds() || value.bytes != storage.nbytes()) {
      tape_.retire(storage);
      return nullptr;
    }
    if (value.layer == layer_ || (chained_ && value.handed_on == state_of(tensor))) return *found;
    // This layer keeps it, so the layer that made it has no need to rebuild it.
    value.pinned = storage;
    return nullptr;
  }

  // Lets the next layer of a sqrt segment drop `tensor`, if it is still the same then.
  void hand_on(const at::Tensor& tensor) {
    const auto* value = is_plain(tensor) ? tape_.dropped(tensor.storage()) : nullptr;
    if (value && (*value)->layer == layer_) (*value)->handed_on = state_of(tensor);
  }

  // Null if this call, whose tensors are all plain, cannot be replayed.
  std::shared_ptr<Recipe> begin(const Operator& op, Arguments arguments, uint64_t copies) {
    if (!(op.handle || op.pure_name) || !on_stream()) return nullptr;
    if (op.transfers && crosses_devices(arguments)) return nullptr;
    const at::Context& context = at::globalContext();
    const bool is_ordered =
        context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly();
    if (op.ordered_on_cpu && !arguments[0].toTensor().is_cpu() && !is_ordered) return nullptr;
    const bool is_cudnn = op.convolves && arguments[0].toTensor().is_cuda();
    if (is_cudnn && !tape_.engines_agree(op, arguments)) return nullptr;
    auto recipe = std::make_shared<Recipe>();
    recipe->op = &op;
    if (is_cudnn) recipe->failures.emplace(arguments[0].toTensor().device(), arguments[6].toBool());
    if (draws(op, arguments)) {
      auto generator = generator_for(arguments);
      if (!generator) return nullptr;
      const bool is_counted = generator->device().is_cuda() && !op.is_pure;
      const int64_t length = is_counted ? tape_.draw_length(*generator, op, arguments) : 0;
      if (length < 0) return nullptr;
      RandomState& random = recipe->random.emplace(std::move(*generator));
      if (is_counted) random.end = random.whole.get_offset() + length;
    }
    recipe->arguments.reserve(arguments.size());
    for (const c10::IValue& item : arguments) {
      const bool has_tensors = item.isTensorList() || item.isOptionalTensorList();
      recipe->arguments.push_back(has_tensors ? c10::IValue(item.toList().copy()) : item);
    }
    bool can_replay = true, needs_gradient = false;
    each_tensor(arguments, [&](const at::Tensor& tensor, size_t argument, int member) {
      can_replay = can_replay && !tensor.is_inference() &&
                   add_input(recipe, arguments, tensor, argument, member, copies);
      needs_gradient |= op.convolves && tensor.requires_grad();
    });
    recipe->trains = (op.recurs || needs_gradient) && at::GradMode::is_enabled();
    return can_replay ? recipe : nullptr;
  }

  void finish(const std::shared_ptr<Recipe>& recipe, Arguments results) {
    if (recipe->failures && !recipe->failures->saw_none()) return;
    if (recipe->random && !recipe->random->was_alone()) {
      tape_.shares_generator = true;
      return;
    }
    if (!copy_borrowed(*recipe, results)) return;
    const Operator& op = *recipe->op;
    std::optional<bool> is_cpu;
    for (size_t index = 0; index < results.size(); ++index) {
      if (is_given(results[index]) && is_plain(results[index].toTensor())) {
        drop(recipe, index, results[index].toTensor());
        is_cpu = is_cpu.value_or(results[index].toTensor().is_cpu());
      }
    }
    recipe->settings = Settings(is_cpu.value_or(true), op.heavy);
    if (recipe->random && is_plain(results[0].toTensor())) {
      recipe->probed = probe(results[0].toTensor());
    }
    const Input* first = recipe->inputs.empty() ? nullptr : &recipe->inputs[0];
    if (first && first->value && first->argument == 0 && first->member < 0) {
      recipe->can_overwrite = op.in_place || (op.twin && takes_place_of(results[0], *first));
    }
  }

  // Nothing if the result of this cast is not known from its source's storage and version.
  std::optional<CastSource> source_of_cast(Arguments arguments) const {
    const at::Tensor& source = arguments[0].toTensor();
    const bool is_watched = source.storage().resizable() && !tape_.is_exposed(source.storage());
    if (!is_watched || source.is_inference() || !on_stream() || crosses_devices(arguments))
      return std::nullopt;
    return CastSource(source);
  }

  // With no `recipe`, the result is kept, for later casts to share.
  void finish_cast(const std::shared_ptr<Recipe>& recipe, const CastSource& source,
                   Arguments results) {
    const at::Tensor& result = results[0].toTensor();
    if (!is_plain(result)) return;
    if (const Cast* first = recipe ? tape_.casts.find(source, result) : nullptr) {
      return share(*first, result);
    }
    if (recipe) finish(recipe, results);
    const auto* value = tape_.dropped(result.storage());
    tape_.casts.note(
        {source, Geometry(result), value ? *value : nullptr, value ? at::Tensor() : result});
  }

  void pack_mask(const Operator& op, Arguments results) {
    if (!op.draws_mask || !is_given(results.back()) || !on_stream()) return;
    const at::Tensor& mask = results.back().toTensor();
    if (!is_plain(mask) || !mask.numel() || !Geometry(mask).covers(mask.storage())) return;
    auto recipe = std::make_shared<Recipe>();
    recipe->mask.emplace(mask);
    drop(recipe, 0, mask);
  }

 private:
  std::optional<c10::Stream> current_stream() const {
    const at::Device device = tape_.device;
    if (device.is_cpu() || device.is_meta()) return std::nullopt;
    return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  }

  static std::pair<int64_t, uint64_t> state_of(const at::Tensor& tensor) {
    return {Version(tensor).expected(), probe(tensor)};
  }

  static bool crosses_devices(Arguments arguments) {
    const at::Device own = arguments[0].toTensor().device();
    return std::any_of(arguments.begin(), arguments.end(), [&](const c10::IValue& item) {
      return (item.isDevice() && item.toDevice() != own) ||
             (is_given(item) && item.toTensor().device() != own);
    });
  }

  static bool takes_place_of(const c10::IValue& result, const Input& input) {
    const at::Tensor& tensor = result.toTensor();
    return is_plain(tensor) && tensor.device() == input.device &&
           Geometry(tensor) == input.geometry && tensor.storage().nbytes() == input.value->bytes;
  }

  // False if the results are better kept.
  bool copy_borrowed(Recipe& recipe, Arguments results) {
    const auto is_due = [&](const Input& input) {
      const Anchor& anchor = input.anchor;
      return anchor.is_borrowed && !anchor.is_private && !tape_.borrowed.is_own(anchor.storage);
    };
    if (std::ranges::none_of(recipe.inputs, is_due)) return true;
    size_t bytes = 0;
    each_tensor(results, [&](const at::Tensor& result, size_t, int) {
      bytes += is_plain(result) ? result.nbytes() : 0;
    });
    for (const Input& input : recipe.inputs) {
      if (is_due(input) && !Borrowed::is_worth_copying(input, bytes)) return false;
    }
    for (Input& input : recipe.inputs) {
      if (is_due(input)) tape_.borrowed.move_to_copy(input);
    }
    return true;
  }

  void share(const Cast& first, const at::Tensor& result) {
    auto recipe = std::make_shared<Recipe>();
    Input& input = recipe->inputs.emplace_back(0, -1, result);
    if ((input.value = first.value)) {
      ++input.value->readers;
      input.value->is_shared = true;
    } else {
      add_anchor(recipe, first.kept, false);
    }
    drop(recipe, 0, result);
    if (const auto* value = tape_.dropped(result.storage())) (*value)->is_shared = true;
  }

  // `copies` loses a bit for each tensor that is read. Returns whether the call can be replayed.
  bool add_input(const std::shared_ptr<Recipe>& recipe, Arguments arguments,
                 const at::Tensor& tensor, size_t argument, int member, uint64_t& copies) {
    const Operator& op = *recipe->op;
    if (member < 0) {
      recipe->arguments[argument] = c10::IValue();
    } else {
      recipe->arguments[argument].toList().set(member, c10::IValue());
    }
    // A batch norm's statistics must advance once, and are not read.
    const bool is_statistic = (argument == 3 || argument == 4) && op.updates_statistics(arguments);
    if (is_statistic && is_given(arguments[1]) && !op.needs_statistics) return true;
    const Storage& storage = tensor.storage();
    Input& input = recipe->inputs.emplace_back(argument, member, tensor);
    const bool is_target = op.in_place && argument == 0;
    if (is_statistic || (is_target && op.fills && input.geometry.covers(storage))) return true;

    const bool must_copy = std::exchange(copies, copies >> 1) & 1;
    if ((input.value = dropped_here(tensor))) {
      ++input.value->readers;
      return true;
    }
    if (is_target) return false;  // It would have to be copied, which frees nothing.
    add_anchor(recipe, tensor, must_copy);
    return true;
  }

  // For the last input of `recipe`.
  void add_anchor(const std::shared_ptr<Recipe>& recipe, const at::Tensor& tensor, bool must_copy) {
    const Storage& storage = tensor.storage();
    Input& input = recipe->inputs.back();
    input.anchor.storage = storage;
    input.anchor.version = Version(tensor);
    input.anchor.probed = probe(storage, input.geometry);
    const bool is_shared = tape_.borrowed.may_be_shared(storage) || tape_.is_exposed(storage);
    if (must_copy || (is_shared && !is_weight(tensor))) {
      input.snapshot();
    } else {
      input.anchor.is_borrowed = recipe->op && tape_.borrowed.includes(tensor);
      tape_.add_anchor(recipe, recipe->inputs.size() - 1);
    }
  }

  void drop(const std::shared_ptr<Recipe>& recipe, size_t index, const at::Tensor& tensor) {
    if (tape_.is_exposed(tensor.storage())) return;
    auto value = std::make_shared<Value>(recipe, layer_, tensor);
    recipe->order = recipe_count_++;
    recipe->outputs.emplace_back(index, value);
    tape_.add(std::move(value), tensor.storage());
  }

  Tape& tape_;
  const std::shared_ptr<Layer> layer_;
  const bool chained_;
  const std::optional<c10::Stream> stream_;
  int recipe_count_ = 0;
};

}  // namespace recomp
