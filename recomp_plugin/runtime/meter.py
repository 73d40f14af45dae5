"""Measure a step's memory and time without resetting a counter or waiting for the device."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import torch

from recomp_plugin.runtime import device as devices

# A sample is skipped until this many times its own duration has passed since the last.
_SAMPLE_SPACING = 20


class Meter:
    """The peak is sampled at layer and rebuild boundaries, so on CPU it can miss a kernel's own.

    On CUDA a rise of the high-water mark gives the true peak. Times there come from events that
    are read once they have passed, so they may describe the step before.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.peak = 0
        self.step_seconds = self.rebuild_seconds = 0.0
        self._cuda = device.type == "cuda"
        self._offset = self._high_water = 0
        self._next_sample = 0.0
        self._marks: list[Any] = []
        self._unread: deque[list[Any]] = deque(maxlen=4)

    def start_step(self, present: int) -> None:
        """``present`` is the bytes of live tensors, which CUDA's allocator knows itself."""
        if self._cuda:
            self._high_water = devices.cuda_counters(self.device)["peak"]
        else:
            self._offset = present - devices.allocated(self.device)
        self.peak = 0
        self._marks = [self._now()]

    def level(self) -> int:
        start = time.perf_counter()
        level = devices.allocated(self.device) + self._offset
        self.peak = max(self.peak, level)
        self._next_sample = start + _SAMPLE_SPACING * (time.perf_counter() - start)
        return level

    def sample(self, *_: Any) -> None:
        if time.perf_counter() >= self._next_sample:
            self.level()

    def start_rebuild(self) -> None:
        self._marks.append(self._now())

    def stop_rebuild(self) -> None:
        self._marks.append(self._now())
        self.sample()

    def stop_step(self) -> None:
        self.level()
        marks, self._marks = [*self._marks, self._now()], []
        if not self._cuda:
            self._read([mark - marks[0] for mark in marks])
            return
        high_water = devices.cuda_counters(self.device)["peak"]
        if high_water > self._high_water:
            self.peak = high_water
        self._unread.append(marks)
        while self._unread and self._unread[0][-1].query():
            marks = self._unread.popleft()
            self._read([marks[0].elapsed_time(mark) / 1e3 for mark in marks])

    def _read(self, times: list[float]) -> None:
        self.step_seconds = times[-1]
        self.rebuild_seconds = sum(
            b - a for a, b in zip(times[1:-1:2], times[2:-1:2], strict=False)
        )

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event
