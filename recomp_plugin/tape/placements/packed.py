"""Keep a mask of zeros and ones as one bit per element.

The mask is cut into eight equal planes, and plane k goes into bit k of every byte. Three additions
of 64-bit words do that, each of which folds the second half into the first. That works on any
device, and on a CPU it is far cheaper than drawing the mask again. ``engines/csrc/masks.h`` does
the same for the native engine.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recomp_plugin.planning.placement import Placement
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.placements.base import StoredCost
from recomp_plugin.tape.storage import covers_storage

_LOWEST_BITS = 0x0101010101010101
_UNPACK_FLOPS = 2
# For each packed byte: 21 in folding, and 25 in unfolding.
_BYTES_MOVED, _KERNELS = 46, 6


class PackedMask:
    placement = Placement("narrow", "mask kept as bits", "unpack_mask")

    def offer(self, op: Operator, tensor: Tensor) -> StoredCost | None:
        if not (op.draws_mask and tensor.numel() and covers_storage(tensor)):
            return None
        size = _packed_bytes(tensor.numel())
        planes = 0 if tensor.dtype is torch.bool else 8 * size
        casts = 2 * (planes + tensor.nbytes) * bool(planes)
        moved, kernels = _BYTES_MOVED * size + casts, _KERNELS + 2 * bool(planes)
        return StoredCost(size, planes, _UNPACK_FLOPS * tensor.numel(), moved, kernels)

    def store(self, tensor: Tensor) -> tuple[Any, ...]:
        count, is_bool = tensor.numel(), tensor.dtype is torch.bool
        flags = flat = tensor.as_strided((count,), (1,), 0)
        if count % 64 or not is_bool:
            # int8, because conversions to and from bool or uint8 are not vectorised on CPU.
            flags = torch.empty(_packed_bytes(count) * 8, dtype=torch.int8, device=tensor.device)
            flags[:count].copy_(flat.view(torch.int8) if is_bool else flat)
            flags[count:].zero_()
        words = flags.view(torch.int64)
        for planes in (4, 2, 1):
            words = torch.add(*words.view(2, -1), alpha=1 << planes)
        return words, count, tensor.dtype

    def restore(self, *stored: Any) -> Tensor:
        bits, count, dtype = stored
        planes: Tensor = (bits >> torch.arange(8, device=bits.device).unsqueeze(1)).bitwise_and_(
            _LOWEST_BITS
        )
        flags = planes.view(-1).view(torch.int8)[:count]
        return flags.view(dtype) if dtype is torch.bool else flags.to(dtype, copy=True)


def _packed_bytes(elements: int) -> int:
    return -(-elements // 64) * 8
