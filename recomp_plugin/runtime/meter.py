"""Measure a step's memory and time without resetting a counter or waiting for the device."""

from __future__ import annotations

import time
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

from recomp_plugin.runtime import device as devices

# A sample is skipped until this many times its own duration has passed since the last.
_SAMPLE_SPACING = 20
# And a survey waits for this many times the duration of all its samples.
_SURVEY_SPACING = 500


class _Survey(NamedTuple):
    """Of a step that was sampled throughout: which sample was highest, and when to look again."""

    highest: int
    due: float


class Meter:
    """The peak is sampled at layer and rebuild boundaries, so on CPU it can miss a kernel's own.

    Reading the allocator is slow. So one step of a plan is surveyed, and the following ones are
    read where that found the peak, and where backward starts.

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
        self._surveys: weakref.WeakKeyDictionary[Any, _Survey] = weakref.WeakKeyDictionary()
        # The plan being surveyed; or else the one sample to take, counted from the step's start.
        self._surveyed: Any = None
        self._only: int | None = None
        self._count = self._highest = 0
        self._spent = self._started = 0.0
        # Time within steps. A pause between them must not make every step a survey.
        self._clock = 0.0
        self._marks: list[Any] = []
        self._unread: deque[list[Any]] = deque(maxlen=4)

    def start_step(self, present: int) -> None:
        """``present`` is the bytes of live tensors, which CUDA's allocator knows itself."""
        if self._cuda:
            self._high_water = devices.cuda_counters(self.device)["peak"]
        else:
            self._offset = present - devices.allocated(self.device)
        self.peak = self._count = self._highest = 0
        self._surveyed, self._only, self._spent = None, None, 0.0
        self._started, self._marks = time.perf_counter(), [self._now()]

    def focus(self, plan: object | None) -> None:
        """The step follows ``plan``. With None it is sampled throughout."""
        survey = None if plan is None else self._surveys.get(plan)
        if survey is None or self._clock >= survey.due:
            self._surveyed, self._only = plan, None
        else:
            self._only = survey.highest

    def level(self) -> int:
        start = time.perf_counter()
        level = devices.allocated(self.device) + self._offset
        if level > self.peak:
            self.peak, self._highest = level, self._count
        duration = time.perf_counter() - start
        self._spent += duration
        self._next_sample = start + _SAMPLE_SPACING * duration
        return level

    def sample(self, *_: Any, force: bool = False) -> None:
        self._count += 1
        if self._count == self._only or (
            self._only is None and (force or time.perf_counter() >= self._next_sample)
        ):
            self.level()

    def turn(self) -> int:
        """The level at which backward starts, which is read in every step."""
        self._count += 1
        return self.level()

    def start_rebuild(self) -> None:
        self._marks.append(self._now())

    def stop_rebuild(self) -> None:
        self._marks.append(self._now())
        self.sample()

    def stop_step(self) -> None:
        self.sample(force=True)
        self._clock += time.perf_counter() - self._started
        if self._surveyed is not None:
            due = self._clock + _SURVEY_SPACING * self._spent
            self._surveys[self._surveyed], self._surveyed = _Survey(self._highest, due), None
        marks, self._marks = [*self._marks, self._now()], []
        if not self._cuda:
            self._read([mark - marks[0] for mark in marks])
            return
        high_water = devices.cuda_counters(self.device)["peak"]
        if high_water > self._high_water:
            self.peak = high_water
        self._unread.append(marks)
        if not self.step_seconds:  # The first step has no earlier one to report.
            marks[-1].synchronize()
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
