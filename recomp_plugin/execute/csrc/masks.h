// Keep a mask of zeros and ones as one bit per element, as `tape/placements/packed.py` does.
#pragma once

#include <ATen/ops/arange.h>

#include "memory.h"

namespace recomp {

class PackedMask {
 public:
  // `mask` covers its storage.
  explicit PackedMask(const at::Tensor& mask) : count_(mask.numel()), dtype_(mask.scalar_type()) {
    KernelsOnly guard;
    const at::Tensor flags = at::empty({(count_ + 63) / 64 * 64}, mask.options().dtype(at::kChar));
    flat(flags.storage(), at::kChar)
        .copy_(flat(mask.storage(), dtype_ == at::kBool ? at::kChar : dtype_));
    if (count_ % 64) flags.narrow(0, count_, flags.numel() - count_).zero_();
    bits_ = flags.view(at::kLong).view({8, -1}).bitwise_left_shift_(shifts(flags)).sum(0);
  }

  Storage restore() const {
    constexpr int64_t kLowestBits = 0x0101010101010101;
    const at::Tensor planes = bits_.bitwise_right_shift(shifts(bits_)).bitwise_and_(kLowestBits);
    if (c10::elementSize(dtype_) == 1 && c10::isIntegralType(dtype_, true)) return planes.storage();
    return flat(planes.storage(), at::kChar).to(dtype_).storage();
  }

 private:
  at::Tensor flat(const Storage& storage, at::ScalarType dtype) const {
    Geometry geometry;
    geometry.dtype = dtype;
    geometry.sizes = {count_};
    geometry.strides = {1};
    return geometry.on(storage);
  }

  static at::Tensor shifts(const at::Tensor& like) {
    return at::arange(8, like.options().dtype(at::kLong)).unsqueeze(1);
  }

  int64_t count_;
  at::ScalarType dtype_;
  at::Tensor bits_;
};

}  // namespace recomp
