// Streams and events: when their work ends, and what is ordered before it.
#include <cstdio>
#include <set>

#include "order.h"
#include "runtime.h"

using namespace sim;

namespace {

// A point in a stream's work.
struct Point {
  double time = 0;
  Ended ended;

  void follow(const Point& other) {
    time = std::max(time, other.time);
    ended.merge(other.ended);
  }
};

struct Stream {
  size_t number;
  Point end;
};

auto& streams = *new std::map<std::pair<const void*, int>, Stream>;
auto& accesses = *new Accesses;
auto& races = *new std::set<std::string>;
// What the host has waited for. Its threads count as one.
auto& seen_by_host = *new Ended;

// Each device has a default stream of its own.
Stream& stream_of(const void* handle) {
  const std::pair key(handle, handle ? 0 : current_device);
  return streams.try_emplace(key, Stream{streams.size(), {}}).first->second;
}

// Whatever is queued now comes after all that the host has done.
Point& end_of(const void* handle) {
  Point& end = stream_of(handle).end;
  end.time = std::max(end.time, sim_now());
  end.ended.merge(seen_by_host);
  return end;
}

int query(const Point& point) {
  Lock lock(mutex);
  if (point.time > sim_now()) return cudaErrorNotReady;
  seen_by_host.merge(point.ended);
  return cudaSuccess;
}

void wait_for(const Point& point) {
  Lock lock(mutex);
  wait_until(point.time);
  seen_by_host.merge(point.ended);
}

}  // namespace

void sim::finish_stream(const void* stream) {
  Lock lock(mutex);
  wait_for(stream_of(stream).end);
}

void sim::finish_device() {
  Lock lock(mutex);
  Point all;
  for (const auto& entry : streams) all.follow(entry.second.end);
  wait_for(all);
}

void sim_occupy(const void* stream, double seconds) {
  Lock lock(mutex);
  end_of(stream).time += seconds;
  if (!stream) counters.busy += seconds;
}

void sim_access(const void* handle, const char* name, const SimAccess* made, size_t count) {
  Lock lock(mutex);
  Stream& stream = stream_of(handle);
  stream.end.ended.merge(seen_by_host);
  stream.end.ended.add_kernel(stream.number);
  for (size_t i = 0; i < count; i++) {
    const std::string race = accesses.add(made[i], name, stream.number, stream.end.ended);
    if (!race.empty() && races.insert(race).second) fprintf(stderr, "simgpu: %s\n", race.c_str());
  }
}

const char* sim_races() {
  Lock lock(mutex);
  static std::string text;
  text.clear();
  for (const std::string& race : races) text += race + "\n";
  races.clear();
  return text.c_str();
}

HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cudaStreamCreateWithPriority)
NOTHING(cudaStreamDestroy)
NOTHING(cudaThreadExchangeStreamCaptureMode)
API(cudaStreamIsCapturing, Any, int* status) { return *status = 0; }
API(cudaStreamGetCaptureInfo, Any, int* status) { return *status = 0; }
API(cudaStreamGetPriority, Any, int* priority) { return *priority = 0; }
API(cudaLaunchHostFunc, Any, void (*function)(void*), void* data) { return function(data), 0; }

API(cudaDeviceSynchronize) { return finish_device(), 0; }
API(cudaStreamSynchronize, void* stream) { return finish_stream(stream), 0; }

API(cudaStreamQuery, void* stream) {
  Lock lock(mutex);
  return query(stream_of(stream).end);
}

API(cudaStreamWaitEvent, void* stream, Point* event) {
  Lock lock(mutex);
  stream_of(stream).end.follow(*event);
  return 0;
}

API(cudaEventCreate, Point** event) { return *event = new Point, 0; }
API(cudaEventCreateWithFlags, Point** event) { return *event = new Point, 0; }
API(cudaEventDestroy, Point* event) { return delete event, 0; }

API(cudaEventRecord, Point* event, void* stream) {
  Lock lock(mutex);
  *event = end_of(stream);
  return 0;
}

API(cudaEventRecordWithFlags, Point* event, void* stream) {
  return sim_cudaEventRecord(event, stream);
}

API(cudaEventQuery, Point* event) { return query(*event); }

API(cudaEventSynchronize, Point* event) {
  if (query(*event) != cudaSuccess) wait_for(*event);
  return 0;
}

API(cudaEventElapsedTime, float* ms, Point* start, Point* stop) {
  return *ms = 1e3 * (stop->time - start->time), 0;
}
