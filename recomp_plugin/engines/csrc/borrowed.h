// Copy what a recipe reads and somebody else may write, as `tape/borrowed.py` does.
#pragma once

#include <torch/csrc/autograd/python_variable.h>

#include <unordered_map>

#include "values.h"

namespace recomp {

class Borrowed {
 public:
  // Says of a tensor whether it is a weight.
  py::object is_weight;

  // The step's graph has the nodes from `first_node` on.
  void begin_layer(int64_t round, int64_t first_node, py::handle arguments, py::handle buffers) {
    if (std::exchange(round_, round) != round) copies_.clear();
    own_.clear();
    older_.clear();
    unaliased_.clear();
    sort(buffers, first_node, 0);
    lone_ = unaliased_;
    sort(arguments, first_node, 0);
  }

  // Sharing memory with NumPy makes it fixed-size.
  bool may_be_shared(const Storage& storage) const {
    return !storage.resizable() && !has(lone_, storage.unsafeGetStorageImpl());
  }

  bool is_unaliased(const at::Tensor& tensor) const { return has(unaliased_, address_of(tensor)); }

  void note_saved(const at::Tensor& tensor) {
    if (!is_unaliased(tensor)) return;
    note_own(tensor);
    spared_.push_back(address_of(tensor));
  }

  bool is_spared(const Storage& storage) const {
    return has(spared_, storage.unsafeGetStorageImpl());
  }

  void note_own(const at::Tensor& tensor) { own_.push_back(address_of(tensor)); }

  bool is_own(const Storage& storage) const { return has(own_, storage.unsafeGetStorageImpl()); }

  bool includes(const at::Tensor& tensor) {
    const Address address = address_of(tensor);
    const bool is_leaf = tensor.is_view() ? tensor._base().is_leaf() : tensor.is_leaf();
    if (!is_weight || !tensor.numel() || !(is_leaf || has(older_, address))) return false;
    // Asking takes the GIL, and a weight's storage stays one.
    thread_local std::unordered_map<Address, WeakStorage> weights;
    if (weights.contains(address) || has(own_, address)) return false;
    if (has(others_, address)) return true;
    py::gil_scoped_acquire gil;
    OwnWork own;
    if (!py::cast<bool>(is_weight(tensor))) {
      others_.push_back(address);
      return true;
    }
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

  void sort(py::handle item, int64_t first_node, int depth) {
    constexpr int kDeepest = 5;
    if (THPVariable_Check(item.ptr())) {
      const at::Tensor& tensor = THPVariable_Unpack(item.ptr());
      if (!storage_of(tensor)) return;
      const at::Tensor base = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
      if (!base.is_leaf()) {
        const py::object number = py::cast(base).attr("grad_fn").attr("_sequence_nr")();
        if (py::cast<uint64_t>(number) >= static_cast<uint64_t>(first_node))
          return note_own(tensor);
        older_.push_back(address_of(tensor));
      }
      const bool has_object = tensor.storage().unsafeGetStorageImpl()->pyobj_slot()->load_pyobj();
      if (tensor.storage().use_count() == 1u + has_object) unaliased_.push_back(address_of(tensor));
    } else if (depth < kDeepest && PyDict_Check(item.ptr())) {
      for (const auto& entry : py::reinterpret_borrow<py::dict>(item)) {
        sort(entry.second, first_node, depth + 1);
      }
    } else if (depth < kDeepest && (PyTuple_Check(item.ptr()) || PyList_Check(item.ptr()))) {
      for (const py::handle member : item) sort(member, first_node, depth + 1);
    }
  }

  static Address address_of(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  }

  static bool has(const std::vector<Address>& list, Address address) {
    return std::find(list.rbegin(), list.rend(), address) != list.rend();
  }

  int64_t round_ = -1;
  // Of the running layer; and of the step, where `others_` are known to be no weights.
  std::vector<Address> own_, older_, unaliased_, lone_;
  std::vector<Address> spared_, others_;
  std::unordered_multimap<Address, Copy> copies_;
};

}  // namespace recomp
