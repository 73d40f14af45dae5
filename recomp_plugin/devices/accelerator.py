"""Any accelerator, through what ``torch.accelerator`` offers for all of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from recomp_plugin.devices.base import Memory, Work
from recomp_plugin.devices.roofline import Roofline

# Where torch cannot say how much memory there is, nothing is dropped for lack of it.
_UNKNOWN = Memory(1 << 50, 1 << 50)


class Accelerator:
    margin = 0.10
    # A caching allocator may hand out a block up to a megabyte larger than was asked for.
    prediction_margin = 0.02
    granule = 512
    is_asynchronous = True
    draw_flops = 10
    generator_state_bytes = 0
    prefers_foreach = True
    stages_collectives = False

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self._roofline = Roofline()
        self.counts_allocations = self.counts_only_tensors = self._has_counters()

    def _has_counters(self) -> bool:
        try:
            self.counters()
            self._free_and_capacity()
        except (RuntimeError, ValueError, KeyError):
            return False
        return True

    def counters(self) -> dict[str, int]:
        """Bytes of tensors: ``current``, ``peak`` and ``freed``."""
        stats = torch.accelerator.memory_stats(self.torch_device)
        return {key: stats[f"allocated_bytes.all.{key}"] for key in ("current", "peak", "freed")}

    def _free_and_capacity(self) -> tuple[int, int]:
        return torch.accelerator.get_memory_info(self.torch_device)

    def memory(self) -> Memory:
        if not self.counts_allocations:
            return _UNKNOWN
        free, capacity = self._free_and_capacity()
        reserved = torch.accelerator.memory_reserved(self.torch_device)
        return Memory(capacity, free + reserved - self.allocated())

    def allocated(self) -> int:
        return self.counters()["current"] if self.counts_allocations else 0

    def high_water(self) -> int:
        return self.counters()["peak"] if self.counts_allocations else 0

    def generator(self) -> torch.Generator | None:
        return None

    def stream(self) -> Hashable:
        return torch.accelerator.current_stream(self.torch_device).stream_id

    def mark(self) -> Any:
        event = torch.Event(self.torch_device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.torch_device))
        return event

    def has_reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def seconds_between(self, start: Any, stop: Any) -> float:
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3

    def before_operator(self) -> Any:
        return self.counters() if self.counts_allocations else None

    def workspace(self, before: Any, func: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        if before is None:
            return []
        now = self.counters()
        return [min(now["freed"] - before["freed"], now["peak"] - now["current"])]

    def price(self, work: Sequence[Work], spare_bytes: int) -> list[float]:
        return self._roofline.price(self, work, spare_bytes)
