// Dropped values, the recipes that rebuild them and the anchors that recipes read.
//
// Invariant, as in `tape/values.py`: a value holds its recipe, a recipe holds its inputs, and
// nothing points the other way except weakly.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "convolutions.h"
#include "masks.h"
#include "settings.h"

namespace recomp {

struct Recipe;
struct Saved;
struct Schedule;

// What is left of one call of one layer until its backward.
struct Layer {
  std::string name;
  std::vector<std::weak_ptr<Saved>> saves;
  // What remains of its rebuild program.
  std::shared_ptr<Schedule> schedule;
  // Whether it has run a custom autograd function.
  bool has_functions = false;
};

// A storage at one version, which the tape does not keep alive.
struct Value {
  std::shared_ptr<Recipe> recipe;
  std::shared_ptr<Layer> layer;
  WeakStorage original;
  size_t bytes;
  // Catches a write that the recorder was not shown.
  Version version;
  // The original, once something forces it to be kept for autograd after all; and the rebuilt one.
  Storage pinned, data;
  std::shared_ptr<Parked> parked;
  std::atomic<int> readers = 0;
  bool is_saved = false, is_overwritten = false;
  // Whether its data may be another value's too, so that no replay may overwrite that.
  bool is_shared = false;
  // For sqrt: the version and probe of a layer's output, as it left the layer.
  std::optional<std::pair<int64_t, uint64_t>> handed_on;

  Value(std::shared_ptr<Recipe> maker, std::shared_ptr<Layer> owner, const at::Tensor& tensor)
      : recipe(std::move(maker)),
        layer(std::move(owner)),
        original(tensor.storage().getWeakStorageImpl()),
        bytes(tensor.storage().nbytes()),
        version(tensor) {}

  ~Value() { release_recipe(); }

  bool has_original() const { return !is_overwritten && !original.expired(); }

  // A chain of recipes can be as long as its layer, so it is freed without recursion.
  void release_recipe() {
    thread_local std::vector<std::shared_ptr<Recipe>>* waiting = nullptr;
    if (!recipe) return;
    if (waiting) {
      waiting->push_back(std::move(recipe));
      return;
    }
    std::vector<std::shared_ptr<Recipe>> own;
    waiting = &own;
    recipe.reset();
    while (!own.empty()) {
      const auto next = std::move(own.back());
      own.pop_back();
    }
    waiting = nullptr;
  }
};

// A kept tensor that a recipe reads, with what it takes to notice that it has changed.
struct Anchor {
  Storage storage;
  Version version;
  uint64_t probed = 0;
  // Of the whole storage, once somebody has a way to write it that no version counts.
  std::optional<int64_t> digest;
  // Whether it is a copy of the recipe's own, which cannot change.
  bool is_private = false;
  // Whether it is to be copied once its call has run: see `borrowed.h`.
  bool is_borrowed = false;
  std::shared_ptr<Parked> parked;
};

inline int64_t fingerprint(const Storage& storage) {
  OwnWork own;
  py::gil_scoped_acquire gil;
  return py::cast<int64_t>(ask("fingerprint", storage));
}

// One tensor argument: a view of a dropped value, an anchor, or else a blank that is only written.
struct Input {
  size_t argument;
  int member;
  Geometry geometry;
  at::Device device;
  std::shared_ptr<Value> value;
  Anchor anchor;

  Input(size_t position, int place, const at::Tensor& tensor)
      : argument(position), member(place), geometry(tensor), device(tensor.device()) {}

  bool is_intact() {
    return anchor.is_private || (anchor.version.holds() && geometry.fits(anchor.storage) &&
                                 probe(anchor.storage, geometry) == anchor.probed &&
                                 (!anchor.digest || fingerprint(anchor.storage) == *anchor.digest));
  }

  // Moves to a private copy, ahead of a write that has advanced the version by `counted`.
  void snapshot(int64_t counted = 0) {
    if (anchor.version.found() == anchor.version.expected() + counted)
      anchor.version.advance(counted);
    if (!anchor.is_private && is_intact()) {
      anchor.storage = private_copy(anchor.storage, geometry);
      anchor.is_private = true;
    }
  }
};

// One operator call, with its tensors taken out of `arguments`. With no `op`, it is a packed mask,
// or else it gives the memory of its one input.
struct Recipe {
  const Operator* op = nullptr;
  std::optional<PackedMask> mask;
  torch::jit::Stack arguments;
  c10::SmallVector<Input, 2> inputs;
  c10::SmallVector<std::pair<size_t, std::weak_ptr<Value>>, 1> outputs;
  Settings settings;
  std::optional<RandomState> random;
  std::optional<FailureWatch> failures;
  // A few bytes of a random result, which another thread's draw may have got ahead of.
  std::optional<uint64_t> probed;
  // Its place among the layer's recipes.
  int order = 0;
  // Whether the result can take the memory of the first argument, a dropped value.
  bool can_overwrite = false;
  // Whether it ran as if a gradient were wanted, which some kernels ask.
  bool trains = false;

  ~Recipe() {
    for (Input& input : inputs) {
      if (input.value) --input.value->readers;
    }
  }

  std::string name() const { return op ? op->name : mask ? "restore" : "share"; }
};

// What autograd is given in place of a tensor that it saves: the tensor, or a dropped value.
struct Saved {
  at::Tensor kept;
  std::shared_ptr<Parked> parked;
  std::shared_ptr<Value> value;
  Geometry geometry;
  Version version;
  // The number of the autograd node that saved it.
  uint64_t node = 0;
  // The tensor that autograd would have held itself, where `tensor.data = new` would reach it.
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> source;
  // Whether it is a custom function's, whose backward may overwrite it.
  bool may_be_written = false;
  // Whether it belongs to one of torch's own nodes, which read each once.
  bool is_read_once = false;
  std::shared_ptr<Layer> layer;
  std::shared_ptr<class Tape> tape;
};

}  // namespace recomp
