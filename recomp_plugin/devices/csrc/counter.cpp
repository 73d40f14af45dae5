// Count what torch's allocators hand out, on every thread. `devices/counter.py` is its interface.
//
// Invariant: a reading's peak is the highest level since that slot was last read. Neither hook can
// be taken off again, so with no slot open they only pass calls on.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#ifdef WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include <atomic>
#include <bit>
#include <mutex>
#include <thread>

namespace {

constexpr int kCpu = -1;

struct Reading {
  int64_t level = 0, peak = 0;
};

struct Slot : Reading {
  int device = kCpu;
  // On CUDA, all that the device had ever freed at the last event.
  int64_t freed = 0;
  // On the CPU, who read it last, and what all other threads have added since.
  std::thread::id reader;
  int64_t by_others = 0;
};

// A bit for each slot.
using Slots = uint64_t;

struct Block {
  int64_t size = 0;
  Slots counted_by = 0;
};

// Tensors are still freed while the process exits, so none of this is ever destroyed.
auto& mutex = *new std::mutex;
// `raw_allocate` needs the data and its context to be one pointer, so sizes are kept here.
auto& blocks = *new ska::flat_hash_map<void*, Block>;
Slot slots[64];
std::atomic<Slots> on_cpu = 0, on_cuda = 0;

template <typename Visit>
void each(Slots set, Visit visit) {
  for (; set; set &= set - 1) visit(slots[std::countr_zero(set)]);
}

void add(Slots set, int64_t size) {
  each(set, [=](Slot& slot) {
    slot.peak = std::max(slot.peak, slot.level += size);
    if (slot.reader != std::this_thread::get_id()) slot.by_others += size;
  });
}

struct Counting final : c10::Allocator {
  static inline c10::Allocator* inner = nullptr;

  c10::DataPtr allocate(size_t size) override {
    void* data = inner->raw_allocate(size);
    if (data && on_cpu) {
      std::lock_guard lock(mutex);
      blocks[data] = {static_cast<int64_t>(size), on_cpu};
      add(on_cpu, size);
    }
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    if (on_cpu) {
      std::lock_guard lock(mutex);
      if (const auto found = blocks.find(data); found != blocks.end()) {
        add(found->second.counted_by, -found->second.size);
        blocks.erase(found);
      }
    }
    inner->raw_deallocate(data);
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

bool hook_cpu() {
  if (!c10::GetCPUAllocator()->raw_deleter()) return false;
  Counting::inner = c10::GetCPUAllocator();
  auto* counting = new Counting;
  c10::SetCPUAllocator(counting, 1);
  return c10::GetCPUAllocator() == counting;
}

#ifdef WITH_CUDA
namespace cuda = c10::cuda::CUDACachingAllocator;

auto allocated_on(int device) { return cuda::getDeviceStats(device).allocated_bytes[0]; }

// An event gives the size that was asked for, and a block can be a MiB larger. But a peak always
// ends with a free, and the allocator's own sums say how much that has taken off.
void on_event(const cuda::TraceEntry& event) {
  if (event.action_ != cuda::TraceEntry::FREE_REQUESTED || !on_cuda) return;
  const auto now = allocated_on(event.device_);
  std::lock_guard lock(mutex);
  each(on_cuda, [&](Slot& slot) {
    if (slot.device != event.device_) return;
    // The user may have reset the sums.
    const int64_t size = std::max<int64_t>(event.size_, now.freed - slot.freed);
    slot.peak = std::max(slot.peak, now.current + size);
    slot.freed = now.freed;
  });
}

bool hook_cuda() {
  try {
    cuda::attachAllocatorTraceTracker(on_event);
    return true;
  } catch (const c10::Error&) {  // Only the caching allocator has events.
    return false;
  }
}
#else
bool hook_cuda() { return false; }
#endif

bool hook(int device) {
  // A forked child has no thread that would unlock.
  [[maybe_unused]] static const int forks =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  if (device == kCpu) {
    static const bool is_hooked = hook_cpu();
    return is_hooked;
  }
  static const bool is_hooked = hook_cuda();
  return is_hooked;
}

}  // namespace

// Python holds the GIL through each of these.
#pragma GCC visibility push(default)
extern "C" {

// A slot that counts a CUDA device, or the CPU's allocations from now on; -1 if there is none.
int open_slot(int device) {
  const int number = std::countr_one(on_cpu | on_cuda);
  if (number == std::ssize(slots) || !hook(device)) return -1;
  Slot slot;
  slot.device = device;
#ifdef WITH_CUDA
  if (device != kCpu) slot.freed = allocated_on(device).freed;
#endif
  std::lock_guard lock(mutex);
  slots[number] = slot;
  (device == kCpu ? on_cpu : on_cuda) |= Slots{1} << number;
  return number;
}

void close_slot(int number) {
  const Slots others = ~(Slots{1} << number);
  std::lock_guard lock(mutex);
  on_cpu &= others;
  on_cuda &= others;
  if (!on_cpu) blocks.clear();
  for (auto& entry : blocks) entry.second.counted_by &= others;
}

// Gives the level, the peak, and what other threads have added.
void read_slot(int number, int64_t* figures) {
  Slot& slot = slots[number];
#ifdef WITH_CUDA
  // Before our lock, since events come with the allocator's own held.
  if (slot.device != kCpu) slot.level = allocated_on(slot.device).current;
#endif
  std::lock_guard lock(mutex);
  figures[0] = slot.level;
  figures[1] = std::max(slot.level, std::exchange(slot.peak, slot.level));
  figures[2] = std::exchange(slot.by_others, 0);
  slot.reader = std::this_thread::get_id();
}

// Counts a CPU storage that is older than the slot, if its memory came from torch's allocator.
void adopt(int number, c10::StorageImpl* storage) {
  c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (slots[number].device != kCpu || !data || data.get() != data.get_context()) return;
  if (data.get_deleter() != &Counting::release &&
      !data.compare_exchange_deleter(Counting::inner->raw_deleter(), &Counting::release))
    return;
  std::lock_guard lock(mutex);
  Block& block = blocks[data.get()];
  if (!block.counted_by) block.size = static_cast<int64_t>(storage->nbytes());
  add(Slots{1} << number & ~block.counted_by, block.size);
  block.counted_by |= Slots{1} << number;
}
}
#pragma GCC visibility pop
