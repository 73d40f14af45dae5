// The host's clock, and the account of the device's time by operator.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <map>
#include <string>

#include "runtime.h"

using namespace sim;

namespace {

constexpr double kLaunchSeconds = 4e-6;
const double kHostScale = setting("SIM_HOST", 1.0);

auto& charges = *new std::map<std::string, std::pair<long, double>>;
double waited = 0, own = 0;
thread_local long launched = 0;

double seconds_of(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

double cost_of_a_reading() {
  double least = 1;
  for (int i = 0; i < 1000; i++) {
    const double start = seconds_of(CLOCK_PROCESS_CPUTIME_ID);
    least = std::min(least, seconds_of(CLOCK_PROCESS_CPUTIME_ID) - start);
  }
  return least;
}

}  // namespace

void sim::spend(double seconds) {
  Lock lock(mutex);
  waited += seconds;
}

void sim::wait_until(double time) {
  Lock lock(mutex);
  counters.syncs++;
  waited += std::max(0.0, time - sim_now());
}

int sim::launch() {
  Lock lock(mutex);
  launched++;
  counters.launches++;
  waited += kLaunchSeconds * kHostScale;
  return 0;
}

double sim_now() {
  Lock lock(mutex);
  return (seconds_of(CLOCK_PROCESS_CPUTIME_ID) - own) * kHostScale + waited;
}

double sim_read() {
  static const double cost = cost_of_a_reading();
  static double last = 0;
  Lock lock(mutex);
  own += cost;
  return last = std::max(last, sim_now());
}

double sim_thread_seconds() { return seconds_of(CLOCK_THREAD_CPUTIME_ID); }

void sim_discount(double seconds) {
  Lock lock(mutex);
  own += seconds;
}

long sim_launched() { return launched; }

SimCounters sim_counters() { return counters; }

void sim_charge(const char* name, double seconds) {
  Lock lock(mutex);
  auto& [calls, total] = charges[name];
  calls++;
  total += seconds;
}

const char* sim_profile() {
  Lock lock(mutex);
  static std::string text;
  text.clear();
  for (const auto& [name, sum] : charges) {
    text += name + " " + std::to_string(sum.first) + " " + std::to_string(sum.second) + "\n";
  }
  charges.clear();
  return text.c_str();
}

// `std::chrono::steady_clock::now`. An extension that was compiled on this machine gets the
// simulated clock, and installed libraries the real one.
API(_ZNSt6chrono3_V212steady_clock3nowEv) {
  thread_local auto& is_library = *new std::map<void*, bool>;
  const auto [caller, is_new] = is_library.try_emplace(__builtin_return_address(0));
  if (Dl_info info; is_new && dladdr(caller->first, &info)) {
    caller->second = strstr(info.dli_fname, "-packages/") || strstr(info.dli_fname, "libstdc++");
  }
  return 1e9 * (caller->second ? seconds_of(CLOCK_MONOTONIC) : sim_read());
}
