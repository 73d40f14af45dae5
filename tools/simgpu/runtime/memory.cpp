// Device memory, pinned memory, and the link between them. All devices share one capacity.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "runtime.h"

using namespace sim;

namespace {

constexpr size_t kContextBytes = 520 << 20, kGranule = 2 << 20;
// Seconds of the host's time.
constexpr double kMallocSeconds = 2e-4, kPinSecondsPerByte = 0.6 / kGiB;
// Bytes a second.
constexpr double kPinnedLink = 43e9, kPageableLink = kPinnedLink / 4;

using Blocks = std::map<const char*, size_t>;
Blocks& device_blocks = *new Blocks;
Blocks& pinned_blocks = *new Blocks;
size_t used = kContextBytes;
thread_local bool is_muted = false;

char* reserve(size_t size) {
  void* start = mmap(nullptr, size + kGranule, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) abort();
  return static_cast<char*>(start) + -reinterpret_cast<size_t>(start) % kGranule;
}

bool take(size_t size) {
  Lock lock(mutex);
  spend(kMallocSeconds);
  if (used + size > kCapacity) return false;
  used += size;
  return true;
}

size_t release(Blocks& blocks, char* start) {
  Lock lock(mutex);
  const auto block = blocks.extract(start);
  if (!block) return 0;
  munmap(start, block.mapped());
  return block.mapped();
}

bool holds(const Blocks& blocks, const void* pointer) {
  Lock lock(mutex);
  auto after = blocks.upper_bound(static_cast<const char*>(pointer));
  return after != blocks.begin() && (--after, pointer < after->first + after->second);
}

int pin(const char* start, size_t size) {
  Lock lock(mutex);
  pinned_blocks[start] = size;
  counters.pinned += size;
  spend(kPinSecondsPerByte * size);
  return 0;
}

}  // namespace

void sim_mute(bool value) { is_muted = value; }

API(cudaMemGetInfo, size_t* free, size_t* total) {
  *free = kCapacity - used;
  *total = kCapacity;
  return 0;
}

API(cudaMalloc, char** start, size_t size) {
  Lock lock(mutex);
  if (!take(size)) return last_error = cudaErrorMemoryAllocation;
  device_blocks[*start = reserve(size)] = size;
  return 0;
}

API(cudaFree, char* start) {
  Lock lock(mutex);
  used -= release(device_blocks, start);
  finish_device();
  return 0;
}

API(cudaHostAlloc, char** start, size_t size) { return pin(*start = reserve(size), size); }
API(cudaHostRegister, char* start, size_t size) { return pin(start, size); }

API(cudaFreeHost, char* start) {
  Lock lock(mutex);
  counters.pinned -= release(pinned_blocks, start);
  return 0;
}

API(cudaHostUnregister, char* start) {
  Lock lock(mutex);
  if (const auto block = pinned_blocks.extract(start)) counters.pinned -= block.mapped();
  return 0;
}

API(cudaPointerGetAttributes, cudaPointerAttributes* out, void* pointer) {
  *out = {};
  out->type = holds(device_blocks, pointer)   ? cudaMemoryTypeDevice
              : holds(pinned_blocks, pointer) ? cudaMemoryTypeHost
                                              : cudaMemoryTypeUnregistered;
  out->devicePointer = out->hostPointer = pointer;
  return 0;
}

API(cuPointerGetAttribute, void** out, int, void* pointer) { return *out = pointer, 0; }

API(cudaMemcpyAsync, void* to, const void* from, size_t size, int, void* stream) {
  const bool is_from_host = !holds(device_blocks, from), is_to_host = !holds(device_blocks, to);
  if (size <= kSimSmall && !is_muted) {
    memmove(to, from, size);
  } else if (size <= kSimSmall && is_to_host) {
    memset(to, 0, size);
  }
  launch();
  if (is_from_host == is_to_host) return 0;
  Lock lock(mutex);
  const bool is_pinned = holds(pinned_blocks, is_from_host ? from : to);
  sim_occupy(stream, size / (is_pinned ? kPinnedLink : kPageableLink));
  counters.copied += size;
  if (!is_pinned && is_to_host) finish_stream(stream);
  return 0;
}

API(cudaMemcpy, void* to, const void* from, size_t size, int kind) {
  return sim_cudaMemcpyAsync(to, from, size, kind, nullptr);
}

KERNEL(cudaMemset)
KERNEL(cudaMemsetAsync)
KERNEL(cudaMemcpyToSymbol)

// Expandable segments. A handle is its size.
API(cuMemGetAllocationGranularity, size_t* size) { return *size = kGranule, 0; }

API(cuMemAddressReserve, char** start, size_t size) {
  Lock lock(mutex);
  device_blocks[*start = reserve(size)] = size;
  return 0;
}

API(cuMemAddressFree, char* start) { return release(device_blocks, start), 0; }

API(cuMemCreate, size_t* handle, size_t size) {
  return take(*handle = size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

API(cuMemRelease, size_t handle) {
  Lock lock(mutex);
  used -= handle;
  return 0;
}

API(cuMemUnmap, void* start, size_t size) { return madvise(start, size, MADV_DONTNEED), 0; }
NOTHING(cuMemMap)
NOTHING(cuMemSetAccess)
