// Copy what a recipe reads and somebody else may write, as `tape/borrowed.py` does.
#pragma once

#include <unordered_map>

#include "values.h"

namespace recomp {

class Borrowed {
 public:
  // Says of a tensor whether it is a weight.
  py::object is_weight;

  // `own` and `older` are the layer's arguments from this step's graph, and from an earlier one.
  void begin_layer(int64_t round, const std::vector<at::Tensor>& own,
                   const std::vector<at::Tensor>& older) {
    if (std::exchange(round_, round) != round) copies_.clear();
    own_.clear();
    older_.clear();
    for (const at::Tensor& tensor : own) note_own(tensor);
    for (const at::Tensor& tensor : older) older_.push_back(address_of(tensor));
  }

  void note_own(const at::Tensor& tensor) { own_.push_back(address_of(tensor)); }

  bool includes(const at::Tensor& tensor) {
    const Address address = address_of(tensor);
    const bool is_leaf = tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf();
    if (!is_weight || !(is_leaf || has(older_, address))) return false;
    // Asking takes the GIL, and a weight's storage stays one.
    thread_local std::unordered_map<Address, WeakStorage> weights;
    if (weights.contains(address) || has(own_, address)) return false;
    if (copies_.contains(address)) return true;
    py::gil_scoped_acquire gil;
    OwnWork own;
    if (!py::cast<bool>(is_weight(tensor))) return true;
    if (weights.size() % 256 == 255) {
      std::erase_if(weights, [](const auto& entry) { return entry.second.expired(); });
    }
    weights.emplace(address, tensor.storage().getWeakStorageImpl());
    return false;
  }

  static bool is_worth_copying(const Input& input, size_t result_bytes) {
    constexpr size_t kMostForResults = 2;
    const size_t bytes = input.geometry.extent() * input.geometry.itemsize();
    return bytes <= kMostForResults * result_bytes;
  }

  void move_to_copy(Input& input) {
    Anchor& anchor = input.anchor;
    Geometry& geometry = input.geometry;
    const Address address = anchor.storage.unsafeGetStorageImpl();
    const Region region{anchor.version.found(), geometry.dtype, geometry.offset, geometry.extent()};
    anchor.is_private = true;
    for (auto [entry, end] = copies_.equal_range(address); entry != end; ++entry) {
      const Copy& known = entry->second;
      if (auto copy = known.copy.lock(); copy && known.region == region) {
        anchor.storage = Storage(std::move(copy));
        geometry.offset = known.offset;
        return;
      }
    }
    const WeakStorage source = anchor.storage.getWeakStorageImpl();
    anchor.storage = private_copy(anchor.storage, geometry);
    copies_.emplace(address,
                    Copy{source, anchor.storage.getWeakStorageImpl(), region, geometry.offset});
  }

  void forget(const Storage& storage) { copies_.erase(storage.unsafeGetStorageImpl()); }

 private:
  using Region = std::tuple<int64_t, at::ScalarType, int64_t, int64_t>;
  struct Copy {
    WeakStorage source, copy;
    Region region;
    int64_t offset;
  };

  static Address address_of(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  }

  static bool has(const std::vector<Address>& list, Address address) {
    return std::find(list.rbegin(), list.rend(), address) != list.rend();
  }

  int64_t round_ = -1;
  std::vector<Address> own_, older_;
  std::unordered_multimap<Address, Copy> copies_;
};

}  // namespace recomp
