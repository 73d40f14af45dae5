// Global settings and random state that a replayed operator must find as the original did.
// This only notices that settings differ. `_torch/settings.py` lists the same ones, and sets them.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <mutex>

#include "operators.h"

namespace recomp {

class Settings {
 public:
  Settings() = default;

  // The settings that hold now, for an operator of this kind.
  Settings(bool is_cpu, bool is_heavy) : is_cpu_(is_cpu), is_heavy_(is_heavy), code_(read()) {
    thread_local std::unordered_map<uint64_t, py::handle> known;
    py::handle& restore = known[code_];
    if (!restore) {
      py::gil_scoped_acquire gil;
      restore = ask("settings_now", is_cpu, is_heavy).release();
    }
    restore_ = restore;
  }

  bool hold() const { return !restore_ || read() == code_; }

  // The caller holds the GIL.
  void run_under(const std::function<void()>& call) const { restore_(py::cpp_function(call)); }

 private:
  uint64_t read() const {
    using Backend = at::Float32Backend;
    at::Context& context = at::globalContext();
    uint64_t code = 0;
    auto add = [&](auto setting, int bits) {
      code = code << bits | static_cast<uint64_t>(setting);
    };
    if (is_cpu_) {
      // Torch has no getter for flushing denormals, but the processor's flag governs this too.
      volatile double smallest = std::numeric_limits<double>::denorm_min();
      add(at::get_num_threads(), 16);
      add(smallest == 0, 1);
      add(context.userEnabledMkldnn(), 1);
    }
    if (is_heavy_) {
      const Backend backend = is_cpu_ ? Backend::MKLDNN : Backend::CUDA;
      add(context.deterministicAlgorithms(), 1);
      add(context.float32Precision(backend, at::Float32Op::MATMUL), 4);
      add(context.float32Precision(backend, at::Float32Op::CONV), 4);
    }
    if (is_heavy_ && is_cpu_) {
      add(context.deterministicMkldnn(), 1);
      add(context.userEnabledNNPACK(), 1);
    } else if (is_heavy_) {
      add(context.blasPreferredBackend(), 4);
      add(context.userEnabledCuDNN(), 1);
      add(context.benchmarkCuDNN(), 1);
      add(context.deterministicCuDNN(), 1);
      add(context.allowFP16ReductionCuBLAS(), 4);
      add(context.allowBF16ReductionCuBLAS(), 4);
      add(context.allowFP16AccumulationCuBLAS(), 1);
    }
    add(c10::get_default_dtype_as_scalartype(), 8);
    add(is_cpu_, 1);
    add(is_heavy_, 1);
    return code;
  }

  bool is_cpu_ = false, is_heavy_ = false;
  uint64_t code_ = 0;
  py::handle restore_;
};

// Where a generator stood.
struct RandomState {
  at::Generator generator;
  // A CUDA generator's state is swapped whole: after `set_state`, cuDNN's RNNs would seed their
  // dropout again.
  at::Generator whole;
  at::Tensor state;
  // Where the call leaves a CUDA generator, unless another thread draws too.
  std::optional<uint64_t> end;

  explicit RandomState(at::Generator source) : generator(std::move(source)) {
    std::scoped_lock lock(generator.mutex());
    if (generator.device().is_cuda()) {
      whole = generator.clone();
    } else {
      state = generator.get_state();
    }
  }

  bool was_alone() {
    if (!end) return true;
    std::scoped_lock lock(generator.mutex());
    return generator.get_offset() == *end;
  }

  // The generator stands there again for as long as the result lives.
  auto rewind() {
    std::scoped_lock lock(generator.mutex());
    const at::Generator present =
        whole.defined() ? generator.graphsafe_get_state() : at::Generator();
    const at::Tensor present_state = whole.defined() ? at::Tensor() : generator.get_state();
    put(whole.defined() ? whole.clone() : whole, state);
    return std::shared_ptr<void>(nullptr, [=, this](void*) {
      std::scoped_lock relock(generator.mutex());
      put(present, present_state);
    });
  }

  void put(const at::Generator& other, const at::Tensor& other_state) {
    other.defined() ? generator.graphsafe_set_state(other) : generator.set_state(other_state);
  }

  // A CPU generator that no other thread can draw from, or be disturbed through.
  at::Generator private_copy() const {
    at::Generator copy = at::detail::createCPUGenerator();
    copy.set_state(state);
    return copy;
  }
};

// Fused attention is tagged as random even without dropout.
inline bool draws(const Operator& op, Arguments arguments) {
  return op.random && (op.dropout_at < 0 || arguments[op.dropout_at].toDouble() > 0);
}

// The generator that a call draws from, if it can be rewound.
inline std::optional<at::Generator> generator_for(Arguments arguments) {
  std::optional<at::Device> device;
  for (const c10::IValue& item : arguments) {
    if (item.isGenerator() && item.toGenerator().defined()) return item.toGenerator();
    if (item.isDevice()) device = item.toDevice();
    if (!device && is_given(item)) device = item.toTensor().device();
  }
  if (device && !device->is_cpu() && !device->is_cuda()) return std::nullopt;
  return at::globalContext().defaultGenerator(device.value_or(at::kCPU));
}

}  // namespace recomp
