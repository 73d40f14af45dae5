// Make sure that cuDNN replays a convolution with the engine that it used in forward, as
// `tape/convolutions.py` does.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <thread>

#include "operators.h"

namespace recomp {

// How often the allocator has found no room.
inline int64_t failures_on(at::Device device) {
  return c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).num_ooms;
}

// A convolution's arguments for Python. The caller holds the GIL.
inline py::list to_python(Arguments arguments) {
  py::list list;
  for (const c10::IValue& item : arguments) {
    list.append(is_given(item)    ? py::cast(item.toTensor())
                : item.isList()   ? py::cast(item.toIntVector())
                : item.isBool()   ? py::cast(item.toBool())
                : item.isDouble() ? py::cast(item.toDouble())
                : item.isDevice() ? py::cast(item.toDevice())
                : item.isInt()    ? py::cast(item.toInt())
                                  : py::none());
  }
  return list;
}

// Made as a convolution is recorded.
class FailureWatch {
 public:
  FailureWatch(at::Device device, bool is_transposed)
      : device_(device), failures_(failures_on(device)) {
    // A transposed one has the engine of another's gradient, which backward's thread runs.
    if (!is_transposed) thread_ = std::this_thread::get_id();
  }

  bool saw_none() const { return failures_on(device_) == failures_; }

  // Failures since forward were in calls that cannot have changed this thread's engine.
  void begin_replay() {
    if (thread_ && thread_ != std::this_thread::get_id()) failures_ = failures_on(device_);
  }

 private:
  at::Device device_;
  int64_t failures_;
  std::optional<std::thread::id> thread_;
};

}  // namespace recomp
