"""Any accelerator, through what ``torch.accelerator`` offers for all of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from recomp_plugin.devices.base import Device, Memory, Reading, Work
from recomp_plugin.devices.roofline import Roofline
from recomp_plugin.devices.streams import CopyStream

# Where torch cannot say how much memory there is, nothing is dropped for lack of it.
_UNKNOWN = Memory(1 << 50, 1 << 50)
# A caching allocator does not split a block of more than this if no more than this would be left.
_SMALL = 1 << 20


class Accelerator(Device):
    margin = 0.10
    # For blocks that are larger than their tensors.
    prediction_margin = 0.02
    granule = 512
    slack = 2 * _SMALL
    is_asynchronous = True
    draw_flops = 10
    generator_state_bytes = 0
    prefers_foreach = True
    stages_collectives = False
    # With fewer rows than keep all of its processors busy, a GPU shares each row among several.
    least_summed_rows = 1024
    sums_by_address = True

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self._roofline = Roofline()
        self.has_statistics = self._has_counters()

    def _has_counters(self) -> bool:
        try:
            self._counters()
            self._free_and_capacity()
        except (RuntimeError, ValueError, KeyError):
            return False
        return True

    def _counters(self) -> Reading:
        stats = torch.accelerator.memory_stats(self.torch_device)
        sizes = (stats[f"allocated_bytes.all.{key}"] for key in ("current", "peak", "freed"))
        return Reading(*sizes, *(stats.get(key, 0) for key in ("num_alloc_retries", "num_ooms")))

    def _free_and_capacity(self) -> tuple[int, int]:
        return torch.accelerator.get_memory_info(self.torch_device)

    def memory(self) -> Memory:
        if not self.has_statistics:
            return _UNKNOWN
        free, capacity = self._free_and_capacity()
        reserved = torch.accelerator.memory_reserved(self.torch_device)
        return Memory(capacity, free + reserved - self.read().allocated)

    def read(self) -> Reading:
        return self._counters() if self.has_statistics else Reading()

    def rounding(self, size: int) -> int:
        return -size % self.granule + _SMALL // 2 * (size > _SMALL)

    def fragments(self) -> bool:
        return True

    def generator(self) -> torch.Generator | None:
        return None

    def stream(self) -> Hashable:
        return torch.accelerator.current_stream(self.torch_device).stream_id

    def current_stream(self) -> AbstractContextManager[Any]:
        return torch.accelerator.current_stream(self.torch_device)

    def make_current(self) -> None:
        if self.torch_device.index is not None:
            torch.accelerator.set_device_index(self.torch_device.index)

    def copy_stream(self) -> CopyStream | None:
        return CopyStream(self.torch_device)

    def mark(self) -> Any:
        event = torch.Event(self.torch_device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.torch_device))
        return event

    def is_idle(self) -> bool:
        return torch.accelerator.current_stream(self.torch_device).query()

    def has_reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def seconds_between(self, start: Any, stop: Any) -> float:
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3

    def price(self, work: Sequence[Work], spare_bytes: int) -> list[float]:
        return self._roofline.price(self, work, spare_bytes)
