// Wraps every CUDA kernel of torch. The real one runs first, for its checks, allocations and
// launches. Then its stream is charged a modelled time, and the CPU's kernel writes the values.
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "convolution.h"
#include "cost.h"
#include "values.h"

using c10::DispatchKey;
using c10::DispatchKeySet;
using namespace sim;

namespace {

thread_local int depth = 0;

// For the simulator's own work: no mode or observer sees it, and the host's clock stands still.
struct Unseen {
  at::RecordFunctionGuard unobserved{false};
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  double start = sim_thread_seconds();

  ~Unseen() { sim_discount(sim_thread_seconds() - start + kOwnSecondsPerCall); }
};

// Inside a real kernel, whose own calls write no values.
struct Nested {
  Nested() { sim_mute(++depth > 0); }
  ~Nested() { sim_mute(--depth > 0); }
};

c10::Device device_of(const Stack& args) {
  for (const auto& arg : args) {
    if (arg.isTensor() && arg.toTensor().is_cuda()) return arg.toTensor().device();
  }
  return {at::kCUDA, c10::cuda::current_device()};
}

// A view with gaps counts from its first byte to its last.
void note_accesses(const Call& call, cudaStream_t stream) {
  std::vector<SimAccess> accesses;
  for (const Tensors* tensors : {&call.read, &call.written}) {
    for (const Tensor& t : *tensors) {
      if (!t.has_storage() || !t.numel() || !(t.is_cuda() || t.is_pinned())) continue;
      int64_t extent = 1;
      for (int64_t d = 0; d < t.dim(); d++) extent += (t.size(d) - 1) * t.stride(d);
      const char* start = static_cast<const char*>(t.const_data_ptr());
      accesses.push_back({start, start + extent * t.itemsize(), tensors == &call.written});
    }
  }
  sim_access(stream, call.op.schema().name().c_str(), accesses.data(), accesses.size());
}

// The size of these results is in their values, or they are no tensors. So the CPU goes first.
void run_data_dependent(const c10::OperatorHandle& op, const Stack& args, Stack* stack) {
  Unseen unseen;
  const c10::cuda::CUDAGuard guard(device_of(args));
  cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream());
  torch::jit::drop(*stack, args.size());
  for (const auto& value : run_on_cpu(op, args)) {
    if (value.isBool()) {  // Tensors without values are not known to be equal.
      stack->emplace_back(value.toBool() && std::ranges::all_of(tensors_in(args), is_computed));
      continue;
    }
    const Tensor& made = value.toTensor();
    const Tensor result = at::empty(made.sizes(), made.options().device(at::kCUDA));
    on_cpu(result).copy_(made);
    stack->push_back(result);
  }
}

void wrapper(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() != DispatchKey::CUDA) return op.redispatchBoxed(keys, stack);
  const auto& schema = op.schema();
  const std::string_view name = std::string_view(schema.name()).substr(sizeof("aten:"));
  const Stack args(stack->end() - schema.arguments().size(), stack->end());
  const bool has_dynamic_size = op.hasTag(at::Tag::dynamic_output_shape) && name != "index";
  if (name == "equal" || (has_dynamic_size && !schema.is_mutable())) {
    return run_data_dependent(op, args, stack);
  }
  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  const uint64_t position = is_random ? generator_position(args, device_of(args)) : 0;
  const long before = sim_launched();
  bool fell_back = false;
  if (Nested nested; name == "convolution" || name == "convolution_backward") {
    fell_back = run_convolution(args, name != "convolution", stack);
  } else {
    op.redispatchBoxed(keys, stack);
  }
  if (sim_launched() == before || (depth && name != "copy_")) return;

  Unseen unseen;
  const c10::cuda::CUDAGuard guard(device_of(args));
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  Call call{op, name, args, torch::jit::last(*stack, schema.returns().size())};
  const double seconds = device_seconds(call) + kLeastKernel * (sim_launched() - before);
  sim_occupy(stream, seconds);
  sim_charge(schema.name().c_str(), seconds);
  if (depth) return;
  call.sort_arguments();
  note_accesses(call, stream);
  const bool drew = is_random && generator_position(args, device_of(args)) != position;
  if (!write_values(call, drew ? position : 0)) return;
  round_by_alignment(call);
  if (fell_back) round_otherwise(call.outputs[0], 0);
}

bool computes_tensors(const c10::OperatorHandle& op) {
  const auto& name = op.schema().name();
  if (is_among(name,
               {"aten::copy_", "aten::equal", "aten::convolution", "aten::convolution_backward"})) {
    return true;
  }
  if (!name.starts_with("aten::") || !op.hasKernelForDispatchKey(DispatchKey::CUDA)) return false;
  if (op.hasKernelForDispatchKey(DispatchKey::BackendSelect)) return false;
  if (op.hasTag(at::Tag::inplace_view)) return false;
  return std::ranges::all_of(op.schema().returns(), [](const c10::Argument& result) {
    const bool is_view = result.alias_info() && !result.alias_info()->isWrite();
    const c10::TypeKind kind = result.type()->kind();
    return !is_view && kind != c10::TypeKind::BoolType && kind != c10::TypeKind::NumberType;
  });
}

}  // namespace

// BackendSelect is the last key before the backend's, and few operators use it.
extern "C" void sim_wrap_kernels() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                            DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && computes_tensors(*op)) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&wrapper>());
    }
  }
}

// These two return the setting that held before.
extern "C" long sim_compute_all_values(long all) { return std::exchange(has_all_values, all); }

extern "C" long sim_give_convolutions(long workspace) {
  return std::exchange(convolution_workspace, workspace);
}
