"""Where a meter's figures come from: a count of every allocation, or else what torch offers.

Invariant: neither resets the user's statistics, starts a profiler or waits for the device.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch

from recomp_plugin.devices.base import Device


class Counter(Protocol):
    # Whether it sees every allocation.
    is_exact: bool
    # The most by which the last peak may be too low.
    doubt: int

    def read(self) -> tuple[int, int]:
        """The bytes in use, and their most since the last call."""

    def freed_by_others(self) -> int:
        """By how much other threads lowered the level between the last two readings."""
        return 0

    def adopt(self, storages: Iterable[int]) -> None:
        """Count the storages at these addresses too, though they may be older than the count."""
        return None

    def close(self) -> None:
        return None


def open_counter(device: Device, library: ctypes.CDLL | None) -> Counter:
    """``library`` is ``csrc/counter.cpp``, if that has been built."""
    where = device.torch_device
    if library is not None and where.type in ("cpu", "cuda"):
        if where.type == "cuda":
            torch.cuda.init()
        index = -1 if where.type == "cpu" else where.index
        slot = library.open_slot(torch.cuda.current_device() if index is None else index)
        if slot >= 0:
            return _EveryAllocation(library, slot)
    return _Statistics(device)


class _EveryAllocation(Counter):
    is_exact, doubt = True, 0

    def __init__(self, library: ctypes.CDLL, slot: int) -> None:
        self._library, self._slot = library, slot
        self._figures = (ctypes.c_int64 * 3)()
        self._close = weakref.finalize(self, library.close_slot, slot)

    def read(self) -> tuple[int, int]:
        if self._slot >= 0:
            self._library.read_slot(self._slot, self._figures)
        return self._figures[0], self._figures[1]

    def freed_by_others(self) -> int:
        return max(0, -self._figures[2])

    def adopt(self, storages: Iterable[int]) -> None:
        for address in storages if self._slot >= 0 else ():
            self._library.adopt(self._slot, ctypes.c_void_p(address))

    def close(self) -> None:
        self._slot = -1
        self._close()


class _Statistics(Counter):
    """A peak between two readings only shows if it raises the allocator's high-water mark."""

    is_exact, doubt = False, 0

    def __init__(self, device: Device) -> None:
        self._device, self._last = device, device.read()

    def read(self) -> tuple[int, int]:
        before, now = self._last, self._device.read()
        rose, self._last = now.high_water > before.high_water, now
        self.doubt = 0 if rose else min(now.high_water - now.allocated, now.freed - before.freed)
        return now.allocated, now.high_water if rose else now.allocated
