// The native half of the state that all layers of one step share. `tape/tape.py` is the other.
//
// Invariant: before any write that is seen, recipes get a copy of the old contents and autograd
// keeps the new, as in plain training. While a layer is being recorded, its thread uses the tape
// without the GIL, so other threads leave it alone. At all other times the GIL guards it.
#pragma once

#include <c10/util/hash.h>

#include <chrono>
#include <thread>
#include <unordered_set>

#include "borrowed.h"
#include "casts.h"
#include "rebuild.h"

// From `graph_task.h`, which would bring in every operator and double the time to compile.
namespace torch::autograd {
TORCH_API bool get_current_graph_task_keep_graph();
TORCH_API int get_current_graph_task_id();
}  // namespace torch::autograd

namespace recomp {

// Adds the time until it goes out of scope to `seconds`.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds), start_(Clock::now()) {}
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  double& seconds_;
  Clock::time_point start_;
};

class Tape : public std::enable_shared_from_this<Tape> {
 public:
  Tape(at::Device own, bool may_offload) : device(own), offloads(may_offload) {}

  const at::Device device;
  // Whether every save goes through the hooks, and is listed here with every anchor.
  const bool offloads;
  std::optional<std::thread::id> recording_thread;
  // The identities of the operators that are kept wherever a layer is off its program's path.
  std::unordered_set<int> unrepeatable;
  Casts casts;
  Borrowed borrowed;
  // Whether another thread has been seen to draw from a generator during a call.
  bool shares_generator = false;
  // Operator calls that were seen, saved tensors that passed through the hooks, and time taken.
  int64_t call_count = 0, save_count = 0;
  double recording_seconds = 0, rebuilding_seconds = 0;

  bool is_available() const {
    return !recording_thread || *recording_thread == std::this_thread::get_id();
  }

  // `is_known` says of a foreign operator's Python facts whether it is pure, and `agree` of a
  // convolution and its arguments whether backward's thread would give the same bits.
  void ask_through(py::object is_known, py::object agree, py::object draw_length,
                   py::object is_weight) {
    is_known_ = std::move(is_known);
    agree_ = std::move(agree);
    draw_length_ = std::move(draw_length);
    borrowed.is_weight = std::move(is_weight);
  }

  // By how much a call advances a CUDA generator, as in `tape/draws.py`. -1 if it must be kept.
  int64_t draw_length(const at::Generator& generator, const Operator& op, Arguments arguments) {
    if (shares_generator || !draw_length_) return -1;
    size_t key = std::hash<const void*>()(&op);
    for (const c10::IValue& item : arguments) {
      if (is_given(item)) key = c10::hash_combine(key, c10::get_hash(item.toTensor().sizes()));
      if (is_given(item)) key = c10::hash_combine(key, item.toTensor().itemsize());
      if (item.isIntList()) key = c10::hash_combine(key, c10::get_hash(item.toIntVector()));
      if (item.isDouble()) key = c10::hash_combine(key, c10::get_hash(item.toDouble()));
    }
    if (const auto known = draw_lengths_.find(key); known != draw_lengths_.end()) {
      return known->second;
    }
    py::gil_scoped_acquire gil;
    OwnWork own;
    py::list given = to_python(arguments);
    if (op.generator_at >= 0) given[op.generator_at] = generator;
    return draw_lengths_[key] = py::cast<int64_t>(draw_length_(generator, op.described, given));
  }

  bool engines_agree(const Operator& op, Arguments arguments) {
    if (!failures_on(arguments[0].toTensor().device())) return true;
    py::gil_scoped_acquire gil;
    return agree_ && py::cast<bool>(agree_(op.described, to_python(arguments)));
  }

  const Operator* facts_of(const Operator* op) {
    if (!op->as_pure || !is_known_) return op;
    const auto [entry, is_new] = known_.try_emplace(op, false);
    if (is_new) {
      py::gil_scoped_acquire gil;
      entry->second = py::cast<bool>(is_known_(op->described));
    }
    return entry->second ? op->as_pure.get() : op;
  }

  bool has_anchors() const { return !is_available() || !anchors_.empty(); }

  bool has_live_anchors() {
    return std::ranges::any_of(anchors_,
                               [](const auto& each) { return !each.second.first.expired(); });
  }

  const std::shared_ptr<Value>* dropped(const Storage& storage) const {
    const auto found = values_.find(storage.unsafeGetStorageImpl());
    return found == values_.end() ? nullptr : &found->second;
  }

  void add(std::shared_ptr<Value> value, const Storage& storage) {
    values_[storage.unsafeGetStorageImpl()] = std::move(value);
  }

  void add_anchor(const std::shared_ptr<Recipe>& recipe, size_t input) {
    const Address address = recipe->inputs[input].anchor.storage.unsafeGetStorageImpl();
    anchors_.emplace(address, std::pair{std::weak_ptr(recipe), input});
    if (offloads) newly_held_.push_back(recipe->inputs[input].anchor.storage.getWeakStorageImpl());
  }

  // `saved` keeps an alias of its own.
  void add_kept(const std::shared_ptr<Saved>& saved) {
    kept_.emplace(saved->kept.storage().unsafeGetStorageImpl(), saved);
    newly_held_.push_back(saved->kept.storage().getWeakStorageImpl());
  }

  // The storages that have been saved, or read as anchors, since the last call.
  std::vector<Storage> take_held() {
    std::vector<Storage> found;
    for (const WeakStorage& storage : std::exchange(newly_held_, {})) {
      if (auto alive = storage.lock()) found.emplace_back(std::move(alive));
    }
    return found;
  }

  // The references to `storage` that `park` would let go of.
  size_t count_holders(const Storage& storage) {
    size_t count = keepers_of(storage).size();
    for (auto& [recipe, input] : readers_of(storage)) count += recipe->inputs[input].is_intact();
    const auto* value = dropped(storage);
    return count + (value && (*value)->pinned);
  }

  // Lets go of `storage`, and asks `own` for it. Returns whether a recipe will.
  bool park(const Storage& storage, py::object own) {
    const auto parked = std::make_shared<Parked>(std::move(own));
    for (const auto& saved : keepers_of(storage)) {
      saved->geometry = Geometry(saved->kept);
      saved->parked = parked;
      saved->kept.reset();
    }
    const auto readers = readers_of(storage);
    for (const auto& [recipe, input] : readers) {
      recipe->inputs[input].anchor.parked = parked;
      recipe->inputs[input].anchor.storage = Storage();
    }
    if (const auto* value = dropped(storage)) {
      (*value)->pinned = Storage();
      if ((*value)->is_saved) (*value)->parked = parked;
    }
    kept_.erase(storage.unsafeGetStorageImpl());
    return !readers.empty();
  }

  void add_source(const std::shared_ptr<Saved>& saved) { sources_.push_back(saved); }

  bool is_exposed(const Storage& storage) const {
    return !exposed_.empty() && exposed_.contains(storage.unsafeGetStorageImpl());
  }

  // The address of `storage` has left torch, so that it can change at any time.
  void note_exposure(const Storage& storage) {
    exposed_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }

  void protect_anchors(const Storage& storage, int64_t counted = 0) {
    casts.forget();
    borrowed.forget(storage);
    for (auto& [recipe, input] : readers_of(storage)) recipe->inputs[input].snapshot(counted);
    anchors_.erase(storage.unsafeGetStorageImpl());
  }

  // `storage` no longer holds the value that it did.
  void retire(const Storage& storage) {
    const auto found = values_.find(storage.unsafeGetStorageImpl());
    if (found == values_.end()) return;
    const std::shared_ptr<Value> value = std::move(found->second);
    values_.erase(found);
    value->is_overwritten = true;
    if (value->is_saved) value->pinned = storage;
  }

  // That stream may use `storage` for as long as plain training holds it, so it stays.
  void note_side_stream(const Storage& storage) {
    on_side_streams_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
    retire(storage);
  }

  bool is_on_side_stream(const Storage& storage) {
    return on_side_streams_.contains(storage.unsafeGetStorageImpl());
  }

  void before_write(const Storage& storage) {
    protect_anchors(storage);
    retire(storage);
  }

  // Code outside the layers has an alias with a version counter of its own, or none.
  void note_escape(const Storage& storage) {
    if (const auto* value = dropped(storage)) (*value)->handed_on.reset();
    borrowed.forget(storage);
    if (borrowed.is_spared(storage)) protect_anchors(storage);
    std::optional<int64_t> digest;
    for (auto& [recipe, input] : readers_of(storage)) {
      if (recipe->inputs[input].anchor.digest) continue;
      if (!digest) digest = fingerprint(storage);
      recipe->inputs[input].anchor.digest = digest;
    }
  }

  void note_rebinding(const at::Tensor& tensor) {
    if (tensor.weak_use_count() <= 1) return;
    KernelsOnly guard;
    for (const auto& reference : sources_) {
      const auto saved = reference.lock();
      if (saved && saved->source->_unsafe_get_target() == tensor.unsafeGetTensorImpl()) {
        saved->kept = tensor.tensor_data();
      }
    }
  }

  void forget_dead_values() {
    std::vector<std::shared_ptr<Value>> dead;
    for (auto entry = values_.begin(); entry != values_.end();) {
      if (entry->second->has_original()) {
        ++entry;
      } else {
        dead.push_back(std::move(entry->second));
        entry = values_.erase(entry);
      }
    }
  }

  void end_forward() { decltype(values_)().swap(values_); }

  // The step is over. Saved tensors that remain can still be rebuilt.
  void close() {
    is_known_ = agree_ = draw_length_ = borrowed.is_weight = py::object();
    sources_.clear();
  }

  // Rebuilds `value` for the node that saved it, and returns its data.
  Storage fetch(const std::shared_ptr<Value>& value, uint64_t node) {
    const auto lock = lock_rebuilds();
    if (value->data) return value->data;
    const bool is_retained =
        torch::autograd::get_current_graph_task_keep_graph() && !at::GradMode::is_enabled();
    if (is_retained) retain_for(value->layer);
    Stopwatch stopwatch(rebuilding_seconds);
    rebuild(value, node, is_retained ? &retained_ : nullptr);
    return value->data;
  }

 private:
  // Backward can run on several threads, and a rebuild lets go of the GIL around each kernel.
  std::unique_lock<std::recursive_mutex> lock_rebuilds() {
    std::unique_lock lock(rebuilding_, std::try_to_lock);
    if (!lock) {
      py::gil_scoped_release released;
      lock.lock();
    }
    return lock;
  }

  using Reader = std::pair<std::shared_ptr<Recipe>, size_t>;

  // A list of its own, since its user may call Python, and so let other threads in.
  c10::SmallVector<Reader, 4> readers_of(const Storage& storage) const {
    c10::SmallVector<Reader, 4> readers;
    auto [entry, end] = anchors_.equal_range(storage.unsafeGetStorageImpl());
    for (; entry != end; ++entry) {
      auto recipe = entry->second.first.lock();
      const size_t input = entry->second.second;
      if (recipe && recipe->inputs[input].anchor.storage.unsafeGetStorageImpl() == entry->first) {
        readers.emplace_back(std::move(recipe), input);
      }
    }
    return readers;
  }

  std::vector<std::shared_ptr<Saved>> keepers_of(const Storage& storage) const {
    std::vector<std::shared_ptr<Saved>> keepers;
    auto [entry, end] = kept_.equal_range(storage.unsafeGetStorageImpl());
    for (; entry != end; ++entry) {
      auto saved = entry->second.lock();
      if (saved && saved->kept.defined() && saved->kept.storage().is_alias_of(storage)) {
        keepers.push_back(std::move(saved));
      }
    }
    return keepers;
  }

  // Under `retain_graph` nothing is released, so one layer's rebuilds are held at a time.
  void retain_for(const std::shared_ptr<Layer>& layer) {
    if (!retained_layer_) {
      ask("after_backward", py::cpp_function([self = shared_from_this()] {
            const auto lock = self->lock_rebuilds();
            clear_retained(self->retained_);
            self->retained_layer_.reset();
          }));
    }
    if (std::exchange(retained_layer_, layer) != layer) clear_retained(retained_);
  }

  py::object is_known_, agree_, draw_length_;
  std::unordered_map<size_t, int64_t> draw_lengths_;
  std::unordered_map<const Operator*, bool> known_;
  std::recursive_mutex rebuilding_;
  std::unordered_map<Address, std::shared_ptr<Value>> values_;
  std::unordered_multimap<Address, std::pair<std::weak_ptr<Recipe>, size_t>> anchors_;
  std::unordered_multimap<Address, std::weak_ptr<Saved>> kept_;
  std::vector<WeakStorage> newly_held_;
  std::unordered_map<Address, WeakStorage> exposed_, on_side_streams_;
  std::vector<std::weak_ptr<Saved>> sources_;
  Retained retained_;
  std::shared_ptr<Layer> retained_layer_;
};

// The storage of a saved tensor that has been dropped or parked.
inline Storage storage_for(Saved& saved) {
  const std::shared_ptr<Value> value = saved.value;
  TORCH_CHECK(value || saved.parked, "one of torch's nodes has read a saved tensor twice");
  if (const auto parked = value ? value->parked : saved.parked) {
    OwnWork own;
    return parked->for_autograd(saved.may_be_written);
  }
  if (value->pinned) return value->pinned;
  if (auto original = value->original.lock(); original && !value->is_overwritten) {
    return Storage(std::move(original));
  }
  const Storage data = value->data ? value->data : saved.tape->fetch(value, saved.node);
  if (!data || !saved.geometry.fits(data))
    raise("replay_differs", value->layer->name, "an operator");
  return data;
}

// Whether the engine itself is asking, and no Python code, in a pass that then frees the graph.
inline bool is_last_read() {
  static const py::handle engine = py::object(services.attr("engine_code")).release();
  if (torch::autograd::get_current_graph_task_keep_graph()) return false;
  if (torch::autograd::get_current_graph_task_id() == -1) return false;
  PyFrameObject* caller = PyEval_GetFrame();
  return !caller ||
         py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(caller)))
             .is(engine);
}

// Gives the bytes that plain training would see, or raises what it would raise.
inline at::Tensor unpack(Saved& saved) {
  if (!saved.version.holds()) {
    const at::IntArrayRef shape =
        !saved.kept.defined() || saved.kept.is_nested() ? saved.geometry.sizes : saved.kept.sizes();
    raise("saved_tensor_changed", saved.layer ? saved.layer->name : "", shape,
          saved.version.found(), saved.version.expected());
  }
  const bool is_kept = saved.kept.defined();
  const at::Tensor tensor = is_kept ? saved.kept : saved.geometry.on(storage_for(saved));
  const Storage* storage = saved.may_be_written ? storage_of(tensor) : nullptr;
  // A rebuilt tensor then goes when its node has used it, as under torch's checkpoint. The engine
  // only releases it after summing the node's broadcast gradients, which can peak.
  if (saved.is_read_once && saved.value && saved.value->data && is_last_read()) saved.value.reset();
  if (!storage) return tensor;
  if (saved.tape->is_available()) {
    OwnWork own;
    ask("protect_open_tapes", *storage);
    saved.tape->protect_anchors(*storage);
  }
  if (is_kept || !saved.value || !saved.value->readers) return tensor;
  KernelsOnly guard;
  return saved.geometry.on(whole_copy(*storage));
}

}  // namespace recomp
