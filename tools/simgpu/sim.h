// What `runtime/` offers to `kernels/` and to Python.
#pragma once

#include <cstddef>

// Where values are left out, a larger storage is never written, and reads as zeros.
constexpr size_t kSimSmall = 8 << 20;

struct SimCounters {
  long launches, syncs, pinned, copied;
  double busy;
};

// Bytes that a kernel reads or writes.
struct SimAccess {
  const char *start, *end;
  bool writes;
};

extern "C" {
// The host's clock: processor time less the simulator's own, with launches and waits added.
double sim_now();
// The same for the program. A reading is a system call here and nearly free elsewhere, so its cost
// is taken off.
double sim_read();
double sim_thread_seconds();
void sim_discount(double seconds);
// Launches by this thread so far.
long sim_launched();
// While muted, this thread's copies move nothing.
void sim_mute(bool value);
SimCounters sim_counters();
// A bit for each device on which the process has opened a context.
long sim_contexts();

// Queues `seconds` of work on a stream of the current device.
void sim_occupy(const void* stream, double seconds);
// The kernel that was queued last on `stream` makes these accesses.
void sim_access(const void* stream, const char* name, const SimAccess* accesses, size_t count);
// A line for each race since the last call.
const char* sim_races();

void sim_charge(const char* name, double seconds);
// A line of name, calls and seconds for each operator charged since the last call.
const char* sim_profile();
}
