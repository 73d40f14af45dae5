// The casts of the running layer since its last write, as in `tape/casts.py`.
#pragma once

#include "values.h"

namespace recomp {

// A cast's source, as it was when that began.
struct CastSource {
  WeakStorage storage;
  int64_t version;
  Geometry geometry;

  explicit CastSource(const at::Tensor& tensor)
      : storage(tensor.storage().getWeakStorageImpl()),
        version(Version(tensor).expected()),
        geometry(tensor) {}
  bool operator==(const CastSource&) const = default;
};

struct Cast {
  CastSource source;
  Geometry geometry;
  // Its result: a dropped value, or else a tensor that is kept.
  std::shared_ptr<Value> value;
  at::Tensor kept;
};

class Casts {
 public:
  void forget() { casts_.clear(); }

  void note(Cast cast) { casts_.push_back(std::move(cast)); }

  // The cast that one from `source` to `result` repeats, if it does.
  const Cast* find(const CastSource& source, const at::Tensor& result) const {
    const auto found = std::find_if(casts_.rbegin(), casts_.rend(), [&](const Cast& cast) {
      return cast.source == source && cast.geometry == Geometry(result);
    });
    return found == casts_.rend() ? nullptr : &*found;
  }

 private:
  std::vector<Cast> casts_;
};

}  // namespace recomp
