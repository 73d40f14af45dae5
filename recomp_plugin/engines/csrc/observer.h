// See this thread's operator calls through torch's RecordFunction, which leaves dispatch unchanged.
//
// Invariant: no exception leaves a callback, where torch would only log it.
#pragma once

#include "operators.h"

namespace recomp {

class Observer {
 public:
  virtual ~Observer() { stop(); }

  void start() {
    if (std::exchange(is_started_, true)) return;
    if (!innermost_) {
      callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                 .needsInputs(true)
                                                 .needsOutputs(true)
                                                 .scopes({at::RecordScope::FUNCTION}));
    }
    outer_ = std::exchange(innermost_, this);
  }

  // It may be called again, as it is after an interrupt.
  void stop() {
    if (!std::exchange(is_started_, false)) return;
    for (Observer** link = &innermost_; *link; link = &(*link)->outer_) {
      if (*link != this) continue;
      *link = outer_;
      if (!innermost_) at::removeCallback(callback_);
      return;
    }
  }

  // Raises, once, what kept anchors from being copied before a write.
  void raise_failure() {
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  template <typename Kind>
  static Kind* innermost() {
    for (Observer* observer = innermost_; observer; observer = observer->outer_) {
      if (auto* found = dynamic_cast<Kind*>(observer)) return found;
    }
    return nullptr;
  }

 protected:
  // Both are called without the GIL, for calls at every depth.
  virtual void before(const at::RecordFunction& call) = 0;
  virtual void after(const at::RecordFunction&) {}
  // Showing a call costs about as much as a small kernel, so those inside another can be left out.
  bool skip_calls() {
    if (innermost_ != this || outer_) return false;
    at::disableCallback(callback_);
    return true;
  }
  static void resume_calls() { at::reenableCallback(callback_); }
  // The write will go ahead whatever happens, so a failure to prepare for it has to be raised
  // later.
  template <typename Prepare>
  void before_write(Prepare&& prepare) {
    try {
      prepare();
    } catch (...) {
      if (!failure_) failure_ = std::current_exception();
    }
  }
  // `before` or `after` has thrown.
  virtual void note_failure(const char*) {}

 private:
  template <void (Observer::*tell)(const at::RecordFunction&)>
  static void tell_all(const at::RecordFunction& call) {
    // Torch hands callbacks on to its own threads, where nobody is observing.
    if (own_work) return;
    OwnWork own;
    for (Observer* observer = innermost_; observer; observer = observer->outer_) {
      try {
        (observer->*tell)(call);
      } catch (py::error_already_set& error) {
        py::gil_scoped_acquire gil;
        if (error.matches(PyExc_KeyboardInterrupt)) {
          PyErr_SetInterrupt();
        } else {
          observer->note_failure(error.what());
        }
      } catch (const std::exception& error) {
        observer->note_failure(error.what());
      }
    }
  }

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
    tell_all<&Observer::before>(call);
    return nullptr;
  }

  static void on_end(const at::RecordFunction& call, at::ObserverContext*) {
    tell_all<&Observer::after>(call);
  }

  static inline thread_local Observer* innermost_ = nullptr;
  static inline thread_local at::CallbackHandle callback_ = 0;
  Observer* outer_ = nullptr;
  bool is_started_ = false;
  std::exception_ptr failure_;
};

// Records nothing, and tells Python of each storage that is about to be written.
class WriteGuard : public Observer {
 public:
  explicit WriteGuard(py::object on_write) : on_write_(std::move(on_write)) {}

 private:
  void before(const at::RecordFunction& call) override {
    const Operator* op = open_ ? nullptr : operator_of(call);
    if (!op || op->is_composite) return;
    const Arguments arguments = last(call.inputs(), op->argument_count);
    bool are_plain = true;
    each_tensor(arguments,
                [&](const at::Tensor& tensor, size_t, int) { are_plain &= is_plain(tensor); });
    // What a plain kernel calls can only write its own results and what the schema declares.
    if (are_plain && !op->foreign) open_ = &call;
    if (!op->writes) return;
    op->each_written(arguments, [&](const Storage& storage) {
      py::gil_scoped_acquire gil;
      before_write([&] { on_write_(storage); });
    });
  }

  void after(const at::RecordFunction& call) override {
    if (open_ == &call) open_ = nullptr;
  }

  py::object on_write_;
  const at::RecordFunction* open_ = nullptr;
};

}  // namespace recomp
