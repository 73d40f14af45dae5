"""Measure a step's memory and time without resetting a counter or waiting for the device."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from recomp_plugin.devices import Device

# A sample is skipped until this many times its own duration has passed since the last.
_SAMPLE_SPACING = 20
# Where the peak has been predicted, samples may take this share of a step's time.
_SPARING_SHARE = 0.01


class Meter:
    """The peak is sampled, so it can miss a kernel's own, unless the high-water mark rises.

    On a device that runs behind the host, a step's time is read once the device has got there, so
    it may be that of the step before.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.peak = 0
        self.is_sparing = False
        self._offset = self._high_water = 0
        self._next_sample = self._seconds = self._spent = 0.0
        self._start: Any = None
        self._lag_mark: Any = None
        self._unread: deque[tuple[Any, Any]] = deque(maxlen=4)

    def start_step(self, present: int) -> None:
        """``present`` is the bytes of live tensors, for an allocator that holds more than those."""
        device = self.device
        self._start, self._lag_mark = device.mark(), None
        if device.counts_only_tensors:
            self._high_water = device.high_water()
        else:
            self._offset = present - device.allocated()
        self.peak, self._spent, self.is_sparing = 0, 0.0, False

    def level(self) -> int:
        start = time.perf_counter()
        level = self.device.allocated() + self._offset
        self.peak = max(self.peak, level)
        duration = time.perf_counter() - start
        self._spent += duration
        self._next_sample = start + _SAMPLE_SPACING * duration
        return level

    def sample(self, *_: Any) -> None:
        if self.is_sparing:
            is_due = self._spent < _SPARING_SHARE * self._seconds
        else:
            is_due = time.perf_counter() >= self._next_sample
        if is_due:
            self.level()

    def mark_lag(self) -> None:
        """Call a layer's work before ``waits_for_host``."""
        self._lag_mark = self.device.mark()

    def waits_for_host(self) -> bool:
        """Whether the device has caught up, so that the host's time is the step's."""
        mark, self._lag_mark = self._lag_mark, None
        return mark is None or self.device.has_reached(mark)

    def stop_step(self) -> float:
        """Return the step's seconds."""
        device = self.device
        self.sample()
        if device.counts_only_tensors and (high_water := device.high_water()) > self._high_water:
            self.peak = high_water
        self._unread.append((self._start, device.mark()))
        # The first step has no earlier one to report, and so waits.
        while self._unread and (not self._seconds or device.has_reached(self._unread[0][1])):
            self._seconds = device.seconds_between(*self._unread.popleft())
        return self._seconds
