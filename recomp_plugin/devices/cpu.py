"""The CPU."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Hashable, Sequence
from typing import Any

import psutil
import torch

from recomp_plugin._torch.operators import emulates_bf16
from recomp_plugin.devices.base import Device, Memory, Work
from recomp_plugin.devices.host_memory import host_memory

_trim = getattr(ctypes.PyDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
# Handing memory back takes milliseconds, so it waits until the process has grown by this much.
_UNRETURNED = 8 << 20


class Cpu(Device):
    # The C heap fragments more than a caching allocator does.
    margin = 0.25
    prediction_margin = 0.005
    granule = 1
    slack = 1 << 12
    has_statistics = False
    is_asynchronous = False
    # Drawing is priced by its time, which is far above its arithmetic.
    draw_flops = 100
    generator_state_bytes = 5056
    prefers_foreach = False
    stages_collectives = True
    least_summed_rows = 2
    sums_by_address = False

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self._least_resident = 0

    def memory(self) -> Memory:
        capacity, free = host_memory()
        return Memory(capacity, max(0, free))

    def rounding(self, size: int) -> int:
        return 0

    def fragments(self) -> bool:
        return False

    def return_freed(self) -> None:
        """Autograd's small nodes split the heap's gaps, so the next tensor seldom fits one."""
        if _trim is not None:
            size = psutil.Process().memory_info().rss
            if size > self._least_resident + _UNRETURNED:
                _trim(0)
                size = self._least_resident = psutil.Process().memory_info().rss
            self._least_resident = min(size, self._least_resident)

    def generator(self) -> torch.Generator | None:
        return torch.default_generator if self.torch_device.type == "cpu" else None

    def stream(self) -> Hashable:
        return None

    def mark(self) -> Any:
        return time.perf_counter()

    def has_reached(self, mark: Any) -> bool:
        return True

    def seconds_between(self, start: Any, stop: Any) -> float:
        return float(stop - start)

    def temporary_bytes(self, func: Any, args: Any, result: Any) -> int:
        if func.name() in ("aten::mm", "aten::addmm") and emulates_bf16(result.dtype):
            return int(4 * result.numel())
        return super().temporary_bytes(func, args, result)

    def multiplies_rows_alike(self, left: torch.Tensor) -> bool:
        """Emulated bf16 holds a whole product in single precision. Threads split its sums."""
        return emulates_bf16(left.dtype) and left.shape[1] > 2 and torch.get_num_threads() == 1

    def price(self, work: Sequence[Work], spare_bytes: int) -> list[float]:
        return [call.host_seconds for call in work]
