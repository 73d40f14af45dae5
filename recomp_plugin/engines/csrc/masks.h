// Keep a mask of zeros and ones as one bit per element, as `tape/placements/packed.py` does.
#pragma once

#include <ATen/ops/add.h>
#include <ATen/ops/arange.h>

#include "storage.h"

namespace recomp {

class PackedMask {
 public:
  // `mask` covers its storage.
  explicit PackedMask(const at::Tensor& mask) : count_(mask.numel()), dtype_(mask.scalar_type()) {
    KernelsOnly guard;
    Storage flags = mask.storage();
    const int64_t padded = (count_ + 63) / 64 * 64;
    if (padded != count_ || dtype_ != at::kBool) {
      flags = at::empty({padded}, mask.options().dtype(at::kChar)).storage();
      stretch(flags, at::kChar, count_)
          .copy_(stretch(mask.storage(), dtype_ == at::kBool ? at::kChar : dtype_, count_));
      if (padded != count_) stretch(flags, at::kChar, padded - count_, count_).zero_();
    }
    for (int64_t planes = 4; planes; planes /= 2) {
      const int64_t half = planes * padded / 64;
      bits_ = at::add(stretch(flags, at::kLong, half), stretch(flags, at::kLong, half, half),
                      1 << planes);
      flags = bits_.storage();
    }
  }

  Storage restore() const {
    constexpr int64_t kLowestBits = 0x0101010101010101;
    const at::Tensor shifts = at::arange(8, bits_.options()).unsqueeze(1);
    const at::Tensor planes = bits_.bitwise_right_shift(shifts).bitwise_and_(kLowestBits);
    if (c10::elementSize(dtype_) == 1 && c10::isIntegralType(dtype_, true)) return planes.storage();
    return stretch(planes.storage(), at::kChar, count_).to(dtype_).storage();
  }

 private:
  static at::Tensor stretch(const Storage& storage, at::ScalarType dtype, int64_t count,
                            int64_t start = 0) {
    Geometry geometry;
    geometry.dtype = dtype;
    geometry.sizes = {count};
    geometry.strides = {1};
    geometry.offset = start;
    return geometry.on(storage);
  }

  int64_t count_;
  at::ScalarType dtype_;
  at::Tensor bits_;
};

}  // namespace recomp
