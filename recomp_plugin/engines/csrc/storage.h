// Tensors as storages and geometries, as in `tape/storage.py`.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstring>

namespace recomp {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::Storage;
using Address = const c10::StorageImpl*;
// While one of these exists, no other storage can have its address.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// While this is above zero, operators on this thread are the engine's own.
inline thread_local int own_work = 0;

struct OwnWork {
  OwnWork() { ++own_work; }
  ~OwnWork() { --own_work; }
};

// Operators go straight to their kernels: past autograd, autocast, transforms and modes.
struct KernelsOnly : OwnWork {
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set,
                                        c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks};
};

// Whether dtype, sizes, strides and offset say all there is to say about tensors with these keys.
inline bool is_plain(DispatchKeySet keys) {
  keys = keys - c10::autograd_dispatch_keyset_with_ADInplaceOrView - c10::autocast_dispatch_keyset;
  return keys.highestFunctionalityKey() <= DispatchKey::Dense;
}

inline bool is_plain(const at::Tensor& tensor) {
  return tensor.has_storage() && is_plain(tensor.key_set());
}

// Null if the tensor's elements are not in a storage of its own.
inline const Storage* storage_of(const at::Tensor& tensor) {
  const Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage && !tensor.key_set().has(DispatchKey::Python) ? &storage : nullptr;
}

struct Geometry {
  at::ScalarType dtype = at::kByte;
  at::DimVector sizes, strides;
  int64_t offset = 0;

  Geometry() = default;
  explicit Geometry(const at::Tensor& tensor)
      : dtype(tensor.scalar_type()),
        sizes(tensor.sizes()),
        strides(tensor.strides()),
        offset(tensor.storage_offset()) {}
  bool operator==(const Geometry&) const = default;

  int64_t itemsize() const { return static_cast<int64_t>(c10::elementSize(dtype)); }

  int64_t numel() const { return c10::multiply_integers(sizes); }

  // Elements from the first to the last, gaps included.
  int64_t extent() const {
    int64_t last = 0;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] == 0) return 0;
      last += (sizes[i] - 1) * strides[i];
    }
    return last + 1;
  }

  bool fits(const Storage& storage) const {
    const int64_t count = extent();
    return count == 0 || (offset + count) * itemsize() <= static_cast<int64_t>(storage.nbytes());
  }

  // Whether each byte of the storage belongs to exactly one element.
  bool covers(const Storage& storage) const {
    return numel() == extent() && numel() * itemsize() == static_cast<int64_t>(storage.nbytes());
  }

  at::Tensor on(Storage storage) const {
    const DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                           c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes),
                                                        at::IntArrayRef(strides), offset);
    return tensor;
  }
};

// A tensor's version counter, and what it read when this was made.
class Version {
 public:
  Version() = default;
  explicit Version(const at::Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()), expected_(found()) {}

  int64_t found() { return counter_.enabled() ? counter_.current_version() : 0; }
  int64_t expected() const { return expected_; }
  bool holds() { return found() == expected_; }
  void advance(int64_t count) { expected_ += count; }

 private:
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  int64_t expected_ = 0;
};

// A digest of a few bytes of a CPU tensor, to notice writes that bypass its version counter.
// Elsewhere reading would wait for the device, so only a storage that was freed is noticed.
inline uint64_t probe(const Storage& storage, const Geometry& geometry) {
  constexpr int64_t kFirstBytes = 256, kSamples = 32;
  if (!geometry.fits(storage)) return 0;
  const int64_t extent = geometry.extent(), itemsize = geometry.itemsize();
  if (storage.device_type() != at::kCPU || extent == 0) return 1;
  // The gaps of a strided view may belong to another one.
  const int64_t count = extent == geometry.numel() ? extent * itemsize : itemsize;
  const auto* bytes =
      static_cast<const unsigned char*>(storage.data()) + geometry.offset * itemsize;
  uint64_t digest = 1;
  auto add = [&](uint64_t word) {
    digest = (digest << 5 | digest >> 59) * 0x9e3779b97f4a7c15 + word;
  };
  const int64_t first = std::min(count, kFirstBytes);
  int64_t at = 0;
  for (uint64_t word; at + 8 <= first; at += 8) {
    std::memcpy(&word, bytes + at, 8);
    add(word);
  }
  for (; at < first; ++at) add(bytes[at]);
  // An odd step meets every byte of an element in turn.
  for (at = count - 2; at > 0 && count > first; at -= count / kSamples | 1) add(bytes[at]);
  return digest;
}

inline uint64_t probe(const at::Tensor& tensor) {
  return probe(tensor.storage(), Geometry(tensor));
}

// Moves `geometry` to a copy of the memory under it, and returns that copy.
inline Storage private_copy(const Storage& storage, Geometry& geometry) {
  // Kernels choose vector widths by address, so a copy keeps the original's alignment.
  constexpr uintptr_t kAlignment = 64;
  KernelsOnly guard;
  Geometry flat = geometry;
  flat.sizes = {geometry.extent()};
  flat.strides = {1};
  const auto start = reinterpret_cast<uintptr_t>(storage.data()) + flat.offset * flat.itemsize();
  const int64_t lead = static_cast<int64_t>(start % kAlignment) / flat.itemsize();
  const at::Tensor source = flat.on(storage);
  const at::Tensor memory = at::empty({lead + flat.sizes[0]}, source.options());
  memory.narrow(0, lead, flat.sizes[0]).copy_(source);
  geometry.offset = lead;
  return memory.storage();
}

inline Storage whole_copy(const Storage& storage) {
  Geometry bytes;
  bytes.sizes = {static_cast<int64_t>(storage.nbytes())};
  bytes.strides = {1};
  return bytes.on(storage).clone().storage();
}

}  // namespace recomp
