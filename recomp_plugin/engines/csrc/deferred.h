// Give a deferred tensor its memory when C++ code asks for that with no operator.
//
// Invariant: every way to a tensor's address first asks it for its storage, which is a virtual
// call.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "tape.h"

namespace recomp {

class OnDemand final : public c10::TensorImpl {
 public:
  using c10::TensorImpl::TensorImpl;

  bool has_storage() const override { return bool(storage()); }

  const Storage& storage() const override {
    if (is_asked_by_foreign_code() && !storage_.data()) {
      auto* self = const_cast<OnDemand*>(this);
      const at::Tensor tensor(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(self));
      py::gil_scoped_acquire gil;
      self->storage_ = py::cast<at::Tensor>(py::cast(tensor).attr("ordinary")()).storage();
    }
    return storage_;
  }

 private:
  // Torch's own functions pass through `__torch_function__`, which switches itself off, and
  // autograd's nodes run without the GIL.
  bool is_asked_by_foreign_code() const {
    using namespace at::impl;
    return is_python_dispatch() && !own_work &&
           PythonTorchFunctionTLS::get_disabled_state() == TorchFunctionDisabledState::ENABLED &&
           (torch::autograd::get_current_graph_task_id() == -1 || PyGILState_Check());
  }
};

// The same as `wrapper`, a new tensor of a subclass that has no memory.
inline py::object with_memory_on_demand(const py::object& wrapper) {
  const at::Tensor like = py::cast<at::Tensor>(wrapper);
  const auto tensor = at::detail::make_tensor<OnDemand>(
      Storage(like.storage()), like.key_set() - c10::python_ks, like.dtype());
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  py::object result = py::cast(at::Tensor(tensor));
  result.attr("__class__") = py::type::of(wrapper);
  impl->set_python_dispatch(true);
  return result;
}

}  // namespace recomp
