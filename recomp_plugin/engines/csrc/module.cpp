// The native engine as `engines/native.py` sees it.
#include <torch/csrc/Exceptions.h>

#include "deferred.h"
#include "recorder.h"

namespace recomp {
namespace {

constexpr const char* kSaved = "recomp_native.Saved";

std::shared_ptr<Saved>* saved_in(PyObject* capsule) {
  return static_cast<std::shared_ptr<Saved>*>(PyCapsule_GetPointer(capsule, kSaved));
}

// The two hooks run for every saved tensor, so they do without pybind11's dispatch.
PyObject* pack_tensor(PyObject*, PyObject* tensor) {
  HANDLE_TH_ERRORS
  auto saved = std::make_unique<std::shared_ptr<Saved>>(std::make_shared<Saved>());
  (*saved)->kept = py::cast<at::Tensor>(py::handle(tensor));
  (*saved)->version = Version((*saved)->kept);
  if (Recorder* recorder = Observer::innermost<Recorder>()) {
    recorder->pack(*saved);
  } else {
    detach(**saved);
  }
  return PyCapsule_New(saved.release(), kSaved,
                       [](PyObject* capsule) { delete saved_in(capsule); });
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_tensor(PyObject*, PyObject* capsule) {
  HANDLE_TH_ERRORS
  const auto* saved = saved_in(capsule);
  return saved ? py::cast(unpack(**saved)).release().ptr() : nullptr;
  END_HANDLE_TH_ERRORS
}

PyMethodDef hooks[] = {{"pack", pack_tensor, METH_O, nullptr},
                       {"unpack", unpack_tensor, METH_O, nullptr},
                       {nullptr, nullptr, 0, nullptr}};

// Python may call from any thread, at any time.
template <typename Result, typename... Args>
auto if_available(Result (Tape::*method)(Args...)) {
  return [method](Tape& tape, Args... args) {
    OwnWork own;
    return tape.is_available() ? (tape.*method)(args...) : Result();
  };
}

}  // namespace
}  // namespace recomp

PYBIND11_MODULE(recomp_native, module) {
  using namespace recomp;
  using Encoded = std::pair<int, uint64_t>;
  if (PyModule_AddFunctions(module.ptr(), hooks) < 0) throw py::error_already_set();
  pack_hook = py::object(module.attr("pack")).release().ptr();
  module.def("connect", [](py::object given) { services = given.release(); });
  module.def("with_memory_on_demand", &with_memory_on_demand);
  module.def("unobserved", [](const py::object& call) {
    OwnWork own;
    call();
  });

  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init<const std::vector<std::string>&, const std::vector<Encoded>&, Encoded>());

  py::class_<Tape, std::shared_ptr<Tape>>(module, "Tape", py::module_local())
      .def(py::init<at::Device, bool>())
      .def("keep_off_path",
           [](Tape& tape, const std::string& identity) {
             tape.unrepeatable.insert(number_of(identity));
           })
      .def("ask", &Tape::ask_through)
      .def("has_anchors", &Tape::has_anchors)
      .def("has_live_anchors", if_available(&Tape::has_live_anchors))
      .def("before_write", if_available(&Tape::before_write))
      .def("protect_anchors", if_available(&Tape::protect_anchors))
      .def("note_escape", if_available(&Tape::note_escape))
      .def("note_exposure", if_available(&Tape::note_exposure))
      .def("note_side_stream", if_available(&Tape::note_side_stream))
      .def("is_on_side_stream", if_available(&Tape::is_on_side_stream))
      .def("note_rebinding", if_available(&Tape::note_rebinding))
      .def("take_held", if_available(&Tape::take_held))
      .def("count_holders", if_available(&Tape::count_holders))
      .def("park", if_available(&Tape::park))
      .def("end_forward", if_available(&Tape::end_forward))
      .def("close", if_available(&Tape::close))
      .def("work", [](const Tape& tape) {
        return std::tuple(tape.call_count, tape.save_count, tape.recording_seconds,
                          tape.rebuilding_seconds);
      });

  py::class_<Recorder>(module, "Recorder", py::module_local())
      .def(py::init<std::shared_ptr<Tape>, std::shared_ptr<Program>, std::string, bool,
                    py::object>())
      .def("start", &Recorder::begin)
      .def("stop", torch::wrap_pybind_function([](Recorder& recorder) { return recorder.end(); }))
      .def("hand_on", &Recorder::hand_on)
      .def("set_function_depth", &Recorder::set_function_depth)
      .def("expect_writable_saves", &Recorder::expect_writable_saves)
      .def("is_in_known_kernel", &Recorder::is_in_known_kernel)
      .def("call_after_saves", &Recorder::call_after_saves);

  py::class_<WriteGuard>(module, "WriteGuard", py::module_local())
      .def(py::init<py::object>())
      .def("start", [](WriteGuard& guard) { guard.start(); })
      .def("stop", [](WriteGuard& guard) {
        guard.stop();
        guard.raise_failure();
      });
}
