// Stands in for CUDA's runtime, driver, cuBLAS, cuDNN and NVML, so that torch's CUDA build runs
// with no GPU. Device memory is untouched host memory, kernels do nothing, and streams are clocks.
//
// State is never destroyed, since torch frees memory while the process exits.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <mutex>

#include "sim.h"

// Defines a function by its symbol, whatever the headers declare.
#define API(name, ...)                                    \
  extern "C" long sim_##name(__VA_ARGS__) __asm__(#name); \
  long sim_##name(__VA_ARGS__)
#define NOTHING(name) \
  API(name) { return 0; }
#define KERNEL(name) \
  API(name) { return sim::launch(); }
#define HANDLE(name)         \
  API(name, void** handle) { \
    *handle = new char;      \
    return 0;                \
  }

namespace sim {

using Any = void*;

inline double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

constexpr double kGiB = 1 << 30;
inline const size_t kCapacity = setting("SIM_GIB", 79.18) * kGiB;

inline std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
inline SimCounters counters;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local int current_device = 0;

// The host spends this long in a call, or waits until then.
void spend(double seconds);
void wait_until(double time);
int launch();

// The host waits for one stream of the current device, or for all.
void finish_stream(const void* stream);
void finish_device();

}  // namespace sim
