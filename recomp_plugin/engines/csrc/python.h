// What the engine asks of Python. None of it is called per operator in a settled step.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace recomp {

namespace py = pybind11;

// The namespace that `engines/native.py` connects. It is never released, since recipes can outlive
// the interpreter's modules.
inline py::handle services;

// The caller holds the GIL.
template <typename... Args>
py::object ask(const char* name, Args&&... args) {
  return services.attr(name)(std::forward<Args>(args)...);
}

// Raises the exception that the service `name` makes of `args`.
template <typename... Args>
[[noreturn]] void raise(const char* name, Args&&... args) {
  py::object error = ask(name, std::forward<Args>(args)...);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
  throw py::error_already_set();
}

// Stands for a storage that has been offloaded: `Parked` in `tape/values.py`.
class Parked {
 public:
  explicit Parked(py::object own) : own_(std::move(own)) {}
  ~Parked() {
    py::gil_scoped_acquire gil;
    own_ = py::object();
  }

  c10::Storage for_autograd(bool may_be_written) const {
    return py::cast<c10::Storage>(own_.attr("for_autograd")(may_be_written));
  }
  c10::Storage for_recipe() const { return py::cast<c10::Storage>(own_.attr("for_recipe")()); }

 private:
  py::object own_;
};

inline bool is_weight(const at::Tensor& tensor) {
  py::gil_scoped_acquire gil;
  py::object parameter = services.attr("Parameter");
  auto is_parameter = [&](const at::Tensor& candidate) {
    return PyObject_TypeCheck(py::cast(candidate).ptr(),
                              reinterpret_cast<PyTypeObject*>(parameter.ptr()));
  };
  return is_parameter(tensor) || (tensor.is_view() && is_parameter(at::Tensor(tensor._base())));
}

}  // namespace recomp
