// An operator's seconds on an H100: the larger of its bytes over the bandwidth and its FLOPs over
// the rate. Change these only toward figures from a real card.
#pragma once

#include <ATen/Context.h>

#include "tensors.h"

namespace sim {

constexpr double kBandwidth = 2.8e12, kHalfRate = 720e12, kTf32Rate = 360e12, kFloatRate = 50e12;
constexpr double kAttentionRate = 450e12, kConvolutionRate = 350e12;
// Kernels that broadcast, stride or cast are not vectorised, and are bound by elements a second.
constexpr double kElementRate = 330e9;
constexpr double kLeastKernel = 1.5e-6;
// The wrapper's boxing and its readings of the clock, which no real run pays.
constexpr double kOwnSecondsPerCall = 1.5e-6;

inline bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

inline double bytes_of(const Tensors& tensors) {
  double total = 0;
  for (const auto& t : tensors) total += std::min(t.numel() * t.itemsize(), t.storage().nbytes());
  return total;
}

inline double matmul_rate(const Tensor& t) {
  if (t.itemsize() <= 2) return kHalfRate;
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::TF32 ? kTf32Rate : kFloatRate;
}

inline double attention_seconds(const Call& call) {
  const bool is_backward = call.name.ends_with("backward");
  bool is_causal = false;
  for (const auto& arg : call.args) {
    if (arg.isBool()) is_causal = arg.toBool();
  }
  if (call.name == "_scaled_dot_product_flash_attention") is_causal = call.args[4].toBool();
  const Tensor &query = call.inputs[is_backward], &key = call.inputs[1 + is_backward];
  const double flops = (is_backward ? 10.0 : 4.0) * query.numel() * key.size(-2);
  return flops / (is_causal ? 2 : 1) / kAttentionRate;
}

inline double arithmetic_seconds(const Call& call) {
  const std::string_view name = call.name;
  const Tensors &in = call.inputs, &out = call.outputs;
  if (is_among(name, {"mm", "bmm", "addmm", "addmm_", "baddbmm", "_scaled_mm"})) {
    const Tensor& left = in[name.find("add") != name.npos];
    return 2.0 * out[0].numel() * left.size(-1) / matmul_rate(left);
  }
  if (name == "_grouped_mm") return 2.0 * in[0].numel() * in[1].size(-1) / matmul_rate(in[0]);
  if (name == "convolution") {
    const Tensor& positions = call.args[6].toBool() ? in[0] : out[0];
    return 2.0 * positions.numel() * in[1].numel() / in[1].size(0) / kConvolutionRate;
  }
  if (name == "convolution_backward") {
    const Tensor& positions = in[call.args[7].toBool()];
    return 4.0 * positions.numel() * in[2].numel() / in[2].size(0) / kConvolutionRate;
  }
  return name.starts_with("_scaled_dot_product") ? attention_seconds(call) : 0;
}

inline bool is_unvectorised(const Call& call) {
  if (call.outputs.size() != 1) return false;
  if (!is_among(call.name, {"copy_", "mul", "add", "add_", "neg", "div", "where", "cat"})) {
    return false;
  }
  const Tensor& out = call.outputs[0];
  return std::ranges::any_of(call.inputs, [&](const Tensor& t) {
    return t.is_cuda() && (t.strides() != out.strides() || !t.is_non_overlapping_and_dense() ||
                           t.itemsize() < out.itemsize());
  });
}

inline double device_seconds(const Call& call) {
  const std::string_view name = call.name;
  // The link's time is the runtime's to charge.
  if (name == "copy_" && call.inputs[0].is_cuda() != call.inputs[1].is_cuda()) return 0;
  const double made = bytes_of(call.outputs);
  double bytes = bytes_of(call.inputs) + made;
  if (is_among(name, {"copy_", "fill_", "zero_"})) bytes -= made;
  if (is_among(name, {"index_select", "gather", "index", "nll_loss_forward"})) bytes = 2 * made;
  if (name == "nll_loss_backward") bytes = made;
  if (name.find("batch_norm") != name.npos) bytes *= 1.6;  // Statistics take a pass of their own.
  const double elements = is_unvectorised(call) ? call.outputs[0].numel() : 0;
  return std::max({bytes / kBandwidth, elements / kElementRate, arithmetic_seconds(call)});
}

}  // namespace sim
