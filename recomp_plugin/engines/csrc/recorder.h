// Run one layer under a program, as `tape/recorder.py` does, with no Python per operator.
//
// An observer sees calls at every depth, and above autograd. The call that a dispatch mode would
// see is the outermost that does not just pass its work on; it is called open while it runs.
// Invariant: a program can only ask. Whatever is not understood is kept, and its writes are heeded.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/PyInterpreter.h>

#include "capture.h"
#include "observer.h"
#include "program.h"

namespace recomp {

// The function that Python installs as the pack hook.
inline PyObject* pack_hook = nullptr;

// Holding an operator's own output would tie a cycle through its node.
inline void detach(Saved& saved) {
  if (saved.kept.is_leaf()) return;
  OwnWork own;
  const bool is_subclass = saved.kept.key_set().has(DispatchKey::Python);
  c10::impl::ExcludeDispatchKeyGuard no_modes(is_subclass ? DispatchKeySet() : c10::python_ks);
  saved.kept = saved.kept.tensor_data();
}

class Recorder : public Observer {
 public:
  // `on_write` is told of each storage that is about to be written, unless it is None.
  Recorder(std::shared_ptr<Tape> tape, std::shared_ptr<const Program> program, std::string name,
           bool chained, py::object on_write)
      : tape_(std::move(tape)),
        layer_(std::make_shared<Layer>(Layer{std::move(name), {}, {}})),
        cursor_(std::move(program)),
        capture_(*tape_, layer_, chained),
        on_write_(std::move(on_write)) {}

  void begin(int64_t round, int64_t first_node, py::handle arguments, py::handle buffers) {
    tape_->borrowed.begin_layer(round, first_node, arguments, buffers);
    tape_->recording_thread = std::this_thread::get_id();
    start();
  }

  // Whether it left its program, got lost, and met another thread's draw; and what it could not
  // follow.
  std::tuple<bool, bool, bool, std::string> end() {
    stop();
    after_saves_ = py::object();
    tape_->recording_thread.reset();
    tape_->casts.forget();
    tape_->forget_dead_values();
    raise_failure();
    return {cursor_.has_departed(), cursor_.is_lost(), tape_->shares_generator, obstacle_};
  }

  void hand_on(const std::vector<at::Tensor>& outputs) {
    for (const at::Tensor& output : outputs) capture_.hand_on(output);
  }

  // How many custom functions are running, or having their tensors saved.
  void set_function_depth(int depth) {
    function_depth_ = depth;
    layer_->has_functions = true;
  }

  // A known function is about to save its tensors, which its backward may overwrite.
  void expect_writable_saves() { writable_node_ = at::sequence_number::peek(); }

  bool is_in_known_kernel() const { return open_.call && (open_.op->is_pure || !open_.is_opaque); }

  // Calls `callback` after `count` more saves, or else at the next operator.
  void call_after_saves(int count, py::object callback) {
    saves_left_ = count;
    after_saves_ = std::move(callback);
  }

  void pack(const std::shared_ptr<Saved>& saved) {
    ++tape_->save_count;
    tape_->borrowed.note_saved(saved->kept);
    saved->node = at::sequence_number::peek();
    saved->layer = layer_;
    saved->tape = tape_;
    saved->may_be_written = function_depth_ || saved->node == writable_node_;
    saved->is_read_once =
        !saved->may_be_written && open_.call && open_.op->handle && !open_.is_opaque;
    if (function_depth_) {
      keep(saved, true);
      if (after_saves_ && --saves_left_ == 0) end_saving();
    } else if (open_.call && !depth_ && saved->node <= open_.node + 1) {
      pending_.push_back(saved);  // Autograd saves a result before the observer has seen it.
    } else {
      settle(saved, true);
    }
  }

 private:
  struct Open {
    const at::RecordFunction* call = nullptr;
    const Operator* op = nullptr;
    Placement placement = Placement::kKeep;
    std::shared_ptr<Recipe> recipe;
    std::optional<CastSource> cast;
    c10::SmallVector<Storage, 2> written;
    // Whether calls inside it may write more than its schema says.
    bool is_opaque = false;
    bool has_muted_hooks = false, skips_calls = false, is_aside = false;
    // The number of the autograd node that it may make.
    uint64_t node = 0;
  };

  void before(const at::RecordFunction& call) override {
    ++tape_->call_count;
    if (open_.call) {
      ++depth_;
      if (open_.is_opaque || !open_.written.empty()) {
        before_inner(call);
      } else {
        *open_.op->has_inner_calls = true;
      }
      return;
    }
    const Operator* op = operator_of(call);
    if (!op) return;
    if (op->foreign) op = tape_->facts_of(op);
    if (op->only_views && !op->is_composite) {
      open_.call = &call;
      open_.op = op;
      open_.skips_calls = *op->has_inner_calls && skip_calls();
      return;
    }
    const Arguments arguments = last(call.inputs(), op->argument_count);
    const auto local = c10::impl::tls_local_dispatch_key_set();
    DispatchKeySet keys;
    each_tensor(arguments,
                [&](const at::Tensor& tensor, size_t, int) { keys = keys | tensor.key_set(); });
    const bool is_usual = is_plain(keys) && !c10::InferenceMode::is_enabled() &&
                          is_plain(local.included_ - c10::default_included_set);
    if (is_usual && op->passes_on(keys, local.excluded_)) return;

    Stopwatch stopwatch(tape_->recording_seconds);
    open_.call = &call;
    open_.op = op;
    open_.node = at::sequence_number::peek();
    open_.is_opaque = !is_usual || op->foreign;
    if (after_saves_ && !op->only_views) end_saving();
    open_.is_aside = !capture_.on_stream();
    if (open_.is_aside) note_side_stream(arguments);
    // Traces leave out a layer's own backward, and work that torch hides, such as making a
    // constant.
    const bool is_on_path = !(op->foreign || op->only_views || op->reshapes || function_depth_ ||
                              local.excluded_.has(DispatchKey::Python) ||
                              torch::autograd::get_current_graph_task_id() != -1);
    if (is_on_path && !is_usual) {
      obstacle_ = "it uses a dispatch mode, a transform or unusual tensors";
    } else if (is_on_path) {
      prepare(open_, arguments, cursor_.advance(*op));
    }
    if (op->reshapes) protect(arguments[0].toTensor());
    if (op->writes && !op->reshapes) {
      op->each_written(arguments,
                       [&](const Storage& storage) { open_.written.push_back(storage); });
      for (const Storage& storage : open_.written) protect(storage);
    }
    if (open_.placement == Placement::kKeep && is_on_path && is_usual && !tape_->offloads &&
        !op->is_pure) {
      mute_hooks(arguments);
    }
    open_.skips_calls = !open_.is_opaque && !op->writes && *op->has_inner_calls && skip_calls();
  }

  void prepare(Open& open, Arguments arguments, Action action) {
    const bool is_doubtful =
        !cursor_.is_on_path() && tape_->unrepeatable.contains(open.op->identity);
    open.placement = open.op->pinned || is_doubtful ? Placement::kKeep : action.placement;
    if (open.placement == Placement::kRecompute) {
      open.recipe = capture_.begin(*open.op, arguments, action.copies);
    }
    if (open.op->casts && (open.recipe || open.placement == Placement::kLend)) {
      open.cast = capture_.source_of_cast(arguments);
    }
  }

  void note_side_stream(Arguments arguments) {
    each_tensor(arguments, [&](const at::Tensor& tensor, size_t, int) {
      if (const Storage* storage = storage_of(tensor)) tape_->note_side_stream(*storage);
    });
  }

  void before_inner(const at::RecordFunction& call) {
    const Operator* op = operator_of(call);
    if (!op) return;
    const Arguments arguments = last(call.inputs(), op->argument_count);
    if (open_.is_opaque && op->writes) {
      op->each_written(arguments, [&](const Storage& storage) {
        protect(storage);
        tape_->retire(storage);
      });
    } else if (op->is_clone && depth_ == 1 && !open_.is_opaque && !function_depth_ &&
               !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality)) {
      // Autograd is keeping a copy of what the open call will overwrite.
      copy_.call = &call;
      copy_.op = op;
      prepare(copy_, arguments, cursor_.next_copy());
    }
  }

  void after(const at::RecordFunction& call) override {
    if (!open_.call) return;
    if (open_.call != &call) {
      --depth_;
      if (copy_.call != &call) return;
      finish(std::exchange(copy_, {}), call);
      for (const Storage& storage : open_.written) protect(storage);
      return;
    }
    depth_ = 0;
    open_.call = nullptr;
    if (std::exchange(open_.skips_calls, false)) resume_calls();
    if (open_.op->only_views && !open_.is_opaque && pending_.empty()) return;
    Stopwatch stopwatch(tape_->recording_seconds);
    const Open open = std::exchange(open_, {});
    if (open.has_muted_hooks) at::SavedTensorDefaultHooks::set_tracing(false);
    for (const Storage& storage : open.written) tape_->retire(storage);
    const auto& results = call.outputs();
    // Whatever happens, no save may be left holding its own node.
    const auto settled = c10::make_scope_exit([&] {
      for (const auto& saved : pending_) {
        bool is_result = results.empty();
        each_tensor(Arguments(results.data(), results.size()),
                    [&](const at::Tensor& result, size_t, int) {
                      is_result |= result.is_same(saved->kept);
                    });
        settle(saved, is_result);
      }
      pending_.clear();
    });
    finish(open, call);
  }

  void finish(const Open& open, const at::RecordFunction& call) {
    const Operator& op = *open.op;
    const Arguments stack(call.outputs().data(), call.outputs().size());
    if (stack.size() < op.result_count || stack.empty()) return;  // The kernel has thrown.
    const Arguments results = last(stack, op.result_count);
    if (open.is_aside) note_side_stream(results);
    if (!(op.only_views || op.reshapes || (op.writes && !op.batch_norm && !op.foreign))) {
      each_tensor(results,
                  [&](const at::Tensor& result, size_t, int) { tape_->borrowed.note_own(result); });
    }
    if (open.cast) {
      capture_.finish_cast(open.recipe, *open.cast, results);
    } else if (open.recipe) {
      capture_.finish(open.recipe, results);
    } else if (open.placement == Placement::kPack) {
      capture_.pack_mask(op, results);
    } else if (op.reshapes && is_given(results[0]) && is_plain(results[0].toTensor())) {
      // The version has advanced, and no byte has changed.
      const auto* value = tape_->dropped(results[0].toTensor().storage());
      if (value && (*value)->version.found() == (*value)->version.expected() + 1) {
        (*value)->version.advance(1);
      }
    }
  }

  void protect(const at::Tensor& tensor) {
    if (const Storage* storage = storage_of(tensor)) protect(*storage);
  }

  void protect(const Storage& storage) {
    before_write([&] {
      tape_->protect_anchors(storage);
      if (on_write_.is_none()) return;
      py::gil_scoped_acquire gil;
      on_write_(storage);
    });
  }

  // If a call can save no dropped value, autograd may keep its tensors without asking.
  void mute_hooks(Arguments arguments) {
    bool reads_dropped = false;
    each_tensor(arguments, [&](const at::Tensor& tensor, size_t, int) {
      reads_dropped =
          reads_dropped || tape_->dropped(tensor.storage()) || tape_->borrowed.is_unaliased(tensor);
    });
    const auto& hooks = at::SavedTensorDefaultHooks::get_tls_state();
    if (reads_dropped || open_.op->writes || hooks.is_tracing || hooks.stack.empty()) return;
    if (hooks.stack.top().first.ptr(getPyInterpreter()) != pack_hook) return;
    open_.has_muted_hooks = true;
    at::SavedTensorDefaultHooks::set_tracing(true);
  }

  void settle(const std::shared_ptr<Saved>& saved, bool may_be_own_output) {
    const at::Tensor& tensor = saved->kept;
    if (is_plain(tensor) && (saved->value = capture_.dropped_here(tensor)) &&
        capture_.on_stream()) {
      saved->value->is_saved = true;
      saved->geometry = Geometry(tensor);
      layer_->saves.push_back(saved);
      if (!may_be_own_output) {
        saved->source.emplace(tensor.getIntrusivePtr());
        tape_->add_source(saved);
      }
      saved->kept.reset();
      return;
    }
    saved->value.reset();
    keep(saved, may_be_own_output);
  }

  void keep(const std::shared_ptr<Saved>& saved, bool may_be_own_output) {
    if (!tape_->offloads || !is_plain(saved->kept)) {
      if (may_be_own_output) detach(*saved);
      return;
    }
    if (!may_be_own_output || saved->kept.is_leaf()) {
      saved->source.emplace(saved->kept.getIntrusivePtr());
      tape_->add_source(saved);
    }
    KernelsOnly guard;
    saved->kept = saved->kept.tensor_data();
    tape_->add_kept(saved);
  }

  void end_saving() {
    py::gil_scoped_acquire gil;
    std::exchange(after_saves_, py::object())();
  }

  void note_failure(const char* what) override {
    const std::string message = what;
    obstacle_ = "the native engine failed in it (" + message.substr(0, message.find('\n')) + ")";
  }

  const std::shared_ptr<Tape> tape_;
  const std::shared_ptr<Layer> layer_;
  Cursor cursor_;
  Capture capture_;
  py::object on_write_, after_saves_;
  // The open call, autograd's copy inside it, and how many calls deep inside it the thread is.
  Open open_, copy_;
  int depth_ = 0;
  std::vector<std::shared_ptr<Saved>> pending_;
  int function_depth_ = 0, saves_left_ = 0;
  std::optional<uint64_t> writable_node_;
  std::string obstacle_;
};

}  // namespace recomp
