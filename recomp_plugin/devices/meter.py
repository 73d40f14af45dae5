"""Measure a step's memory without resetting a counter or waiting for the device.

Invariant: a peak here is one that the allocator has shown, so it is never above the true one but
for the noise of a heap.
"""

from __future__ import annotations

import time
from typing import Any

from recomp_plugin.devices.base import Device, Reading

# A sample is skipped until this many times its own duration has passed since the last.
_SAMPLE_SPACING = 20
# Where the peak has been predicted, samples may take this share of a step's time.
_SPARING_SHARE = 0.01
# A progress bar's thread works for less than this in a step, and one that makes batches for more.
_BUSY_SECONDS = 5e-4


class Meter:
    """*Activations* are the allocator's level less ``beside``: all else known to be there."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.peak = self.activation_peak = self.beside = 0
        # The most that activations are known to have been since the reading before the last.
        self.recent_peak = 0
        # The host's time in reading, since the step began.
        self.spent = 0.0
        # Whether the step has raised the high-water mark, so that ``peak`` is exact.
        self.has_mark = self.is_sparing = False
        self._offset = self._high_water = self._steady = 0
        self._next_sample = self._last_seconds = 0.0
        self._others: dict[int, float] = {}

    def start_step(self, steady: int, passing: int, last_seconds: float) -> Reading:
        """The bytes that are known to be there: for the whole step, and for a part of it.

        An allocator that holds more than tensors is taken to hold just those.
        """
        device = self.device
        self._last_seconds, reading = last_seconds, device.read()
        self._offset = 0 if device.counts_only_tensors else steady + passing - reading.allocated
        self._high_water, self._others = reading.high_water, device.others_work()
        self.beside = self.peak = reading.allocated + self._offset
        self._steady = self.beside - passing
        self.activation_peak, self.spent = 0, 0.0
        self.has_mark = self.is_sparing = False
        return reading

    def read(self, workspace: int = 0, passing: int | None = None) -> int:
        """Activations now. A kernel has just given back ``workspace``; ``passing`` has changed."""
        start, reading = time.perf_counter(), self.device.read()
        level = reading.allocated + self._offset
        rose, self._high_water = reading.high_water > self._high_water, reading.high_water
        rose = rose and not self.device.marks_trials()
        self.has_mark |= rose
        top, before = reading.high_water if rose else level + workspace, self.beside
        if passing is not None:
            self.beside = self._steady + passing
        self.recent_peak = max(top - max(before, self.beside), level - self.beside)
        self.peak = max(self.peak, top)
        self.activation_peak = max(self.activation_peak, self.recent_peak)
        duration = time.perf_counter() - start
        self.spent += duration
        self._next_sample = start + _SAMPLE_SPACING * duration
        return level - self.beside

    def is_disturbed(self) -> bool:
        """Whether other threads have worked since the step began, so that readings mean little."""
        before, now = self._others, self.device.others_work()
        worked = [seconds - before.get(thread, 0) for thread, seconds in now.items()]
        return sum(worked) > _BUSY_SECONDS or not before.keys() <= now.keys()

    def beside_with(self, passing: int) -> int:
        return self._steady + passing

    def sample(self, *_: Any) -> None:
        """Read, if that has not cost too much time of late."""
        if self.is_sparing:
            is_due = self.spent < _SPARING_SHARE * self._last_seconds
        else:
            is_due = time.perf_counter() >= self._next_sample
        if is_due:
            self.read()
