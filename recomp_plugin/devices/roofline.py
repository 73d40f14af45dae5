"""Price operators on a device that runs behind the host.

A call that has not been timed, or is too short for that, is priced as the larger of its bytes over
the device's bandwidth and its FLOPs over its rate (Williams, Waterman and Patterson, 2009). Both
are measured once, on calls that are queued back to back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from recomp_plugin.devices.base import Device, Work

# Large enough to pass a GPU's cache and to keep it busy for longer than a launch takes.
_MOST_BYTES = 1 << 29
_LARGEST_SIDE = 4096
_REPEATS = 8


class Roofline:
    def __init__(self) -> None:
        # By matmul type, or None for bandwidth: the bytes that it was measured with, and the speed.
        self._speeds: dict[torch.dtype | None, tuple[int, float]] = {}

    def price(self, device: Device, work: Sequence[Work], spare_bytes: int) -> list[float]:
        size = min(max(spare_bytes, 1 << 12), _MOST_BYTES)
        work = list(map(_in_a_timed_type, work))
        for dtype in {None, *(call.matmul_dtype for call in work)}:
            # A small model measures low, which must not hold for a larger one later.
            if dtype not in self._speeds or 4 * self._speeds[dtype][0] < size:
                with torch.no_grad():
                    self._speeds[dtype] = size, _measure(device, dtype, size)
        speeds = {dtype: speed for dtype, (_, speed) in self._speeds.items()}
        return [
            max(moved / speeds[None], flops / speeds[dtype] if dtype else 0.0)
            for moved, flops, dtype, _ in work
        ]


def _in_a_timed_type(call: Work) -> Work:
    """``mm`` takes no 8-bit type. Those multiply twice as fast as the 16-bit ones."""
    if call.matmul_dtype is None or call.matmul_dtype.itemsize > 1:
        return call
    return call._replace(flops=call.flops / 2, matmul_dtype=torch.bfloat16)


def _measure(device: Device, dtype: torch.dtype | None, size: int) -> float:
    """Bytes a second; or with a ``dtype``, FLOPs a second."""
    if dtype is None:
        data = torch.ones(size // 4, dtype=torch.float32, device=device.torch_device)
        return 2 * data.nbytes / _seconds(device, data.neg_)
    side = max(8, min(_LARGEST_SIDE, math.isqrt(size // (2 * dtype.itemsize))) // 8 * 8)
    matrix, product = torch.ones(2, side, side, dtype=dtype, device=device.torch_device)
    return 2 * side**3 / _seconds(device, lambda: torch.mm(matrix, matrix, out=product))


def _seconds(device: Device, call: Callable[[], Any]) -> float:
    call()
    start = device.mark()
    for _ in range(_REPEATS):
        call()
    return max(1e-9, device.seconds_between(start, device.mark()) / _REPEATS)
