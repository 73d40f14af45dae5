"""Keep a mask of zeros and ones as one bit per element.

The mask is cut into eight equal planes, and plane k goes into bit k of every byte. That takes a
shift and a sum over 64-bit words, on any device, and is far cheaper than drawing the mask again.
``execute/csrc/masks.h`` does the same for the native engine.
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


class PackedMask:
    placement = Placement("narrow", "mask kept as bits", "unpack_mask")

    def offer(self, op: Operator, tensor: Tensor) -> StoredCost | None:
        if not (op.draws_mask and tensor.numel() and covers_storage(tensor)):
            return None
        size = _packed_bytes(tensor.numel())
        planes = 0 if tensor.dtype is torch.bool else 8 * size
        return StoredCost(size, planes, _UNPACK_FLOPS * tensor.numel())

    def store(self, tensor: Tensor) -> tuple[Any, ...]:
        count = tensor.numel()
        # int8, because conversions to and from bool or uint8 are not vectorised on CPU.
        flags = torch.empty(_packed_bytes(count) * 8, dtype=torch.int8, device=tensor.device)
        flat = tensor.as_strided((count,), (1,), 0)
        flags[:count].copy_(flat.view(torch.int8) if tensor.dtype is torch.bool else flat)
        if count % 64:
            flags[count:].zero_()
        planes = flags.view(torch.int64).view(8, -1)
        return planes.bitwise_left_shift_(_shifts(tensor)).sum(0), count, tensor.dtype

    def restore(self, *stored: Any) -> Tensor:
        bits, count, dtype = stored
        planes: Tensor = (bits >> _shifts(bits)).bitwise_and_(_LOWEST_BITS)
        flags = planes.view(-1).view(torch.int8)[:count]
        return flags.view(dtype) if dtype is torch.bool else flags.to(dtype, copy=True)


def _packed_bytes(elements: int) -> int:
    return -(-elements // 64) * 8


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, device=like.device).unsqueeze(1)
