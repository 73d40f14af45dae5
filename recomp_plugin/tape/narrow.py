"""Keep a mask of zeros and ones as one bit per element.

The mask is cut into eight equal planes, and plane k goes into bit k of every byte. That takes a
shift and a sum over 64-bit words, on any device, and is far cheaper than drawing the mask again.
"""

from __future__ import annotations

import torch
from torch import Tensor

_LOWEST_BITS = 0x0101010101010101


def packed_bytes(elements: int) -> int:
    return -(-elements // 64) * 8


def pack(mask: Tensor) -> Tensor:
    """Pack a mask that covers its storage, in storage order."""
    count = mask.numel()
    # int8, because conversions to and from bool or uint8 are not vectorised on CPU.
    flags = torch.empty(packed_bytes(count) * 8, dtype=torch.int8, device=mask.device)
    flat = mask.as_strided((count,), (1,), 0)
    flags[:count].copy_(flat.view(torch.int8) if mask.dtype is torch.bool else flat)
    if count % 64:
        flags[count:].zero_()
    planes = flags.view(torch.int64).view(8, -1)
    return planes.bitwise_left_shift_(_shifts(mask)).sum(0)


def unpack(bits: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    planes = (bits >> _shifts(bits)).bitwise_and_(_LOWEST_BITS)
    flags = planes.view(-1).view(torch.int8)[:count]
    return flags.view(dtype) if dtype is torch.bool else flags.to(dtype, copy=True)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, device=like.device).unsqueeze(1)
