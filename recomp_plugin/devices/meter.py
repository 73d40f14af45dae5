"""Measure memory as each of the two budgets counts it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from recomp_plugin.devices.base import Device
from recomp_plugin.devices.counter import Counter


class Peak(NamedTuple):
    total: int
    activations: int


class Meter:
    """*Activations* are the allocator's level less ``beside``: all else known to be there."""

    def __init__(self, device: Device, counter: Counter) -> None:
        self.device, self.counter = device, counter
        # With neither a count nor torch's statistics, the level never moves.
        self.is_blind = not (counter.is_exact or device.has_statistics)
        self.level = self.beside = 0
        # The most that activations have been: since the step began, and between the last readings.
        self.activation_peak = self.recent_peak = 0
        # While this is set only levels count, since a library may be trying out kernels.
        self.skips_peaks = False
        self._total = self._activations = self._uncounted = self._steady = self._peeked = 0

    def adopt(self, storages: Iterable[int], known: int) -> None:
        """Count these too. With all else that is there for good, they make ``known`` bytes."""
        self.read()
        self.counter.adopt(storages)
        self.level = self.counter.read()[0] + self._uncounted
        self.allow_for(known)

    def allow_for(self, known: int) -> None:
        """So many bytes are there. On a CPU some may be older than the count, or mapped files."""
        if not self.device.has_statistics:
            counted = self.level - self._uncounted
            self._uncounted = max(0, known - counted)
            self.level = counted + self._uncounted

    def start_step(self, passing: int) -> None:
        """All that is there now is beside the step, and ``passing`` of it will not stay."""
        self.beside = self._total = self.level
        self._steady = self.level - passing
        self._activations = self.activation_peak = 0

    def peek(self) -> int:
        """The level now. The next reading is what it would have been without this one."""
        level, top = self.counter.read()
        self._peeked = max(self._peeked, top)
        return level + self._uncounted

    def read(self, passing: int | None = None, into: list[int] | None = None) -> int:
        """Activations now. ``passing`` is given if it has changed.

        ``into`` is a total and activations, and is raised to their peaks since one was last given.
        """
        level, top = self.counter.read()
        if self._peeked:
            top, self._peeked = max(top, self._peeked), 0
        self.level = level = level + self._uncounted
        top, before = level if self.skips_peaks else top + self._uncounted, self.beside
        if passing is not None:
            self.beside = self._steady + passing
        self.recent_peak = recent = max(top - max(before, self.beside), level - self.beside)
        self._total, self._activations = max(self._total, top), max(self._activations, recent)
        self.activation_peak = max(self.activation_peak, recent)
        if into is not None:
            into[:] = max(into[0], self._total), max(into[1], self._activations)
            self._total, self._activations = level, level - self.beside
        return level - self.beside
