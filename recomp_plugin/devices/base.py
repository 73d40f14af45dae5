"""What the rest of the package may ask of a device. Nothing outside ``devices`` names a kind."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from recomp_plugin.devices.streams import CopyStream
from recomp_plugin.devices.temporaries import temporary_bytes


class Memory(NamedTuple):
    capacity: int
    # What the allocator has taken but is not using counts as free.
    free: int


class Reading(NamedTuple):
    """An allocator's counters. One that it does not keep stays at 0."""

    allocated: int = 0
    # The most that has been allocated since the user last reset it, and all that was ever freed.
    high_water: int = 0
    freed: int = 0
    # How often it had to empty its cache to find room, and how often it found none.
    retries: int = 0
    failures: int = 0


class Work(NamedTuple):
    """What one operator call asks of a device."""

    bytes_moved: int
    flops: float
    # The type that it multiplies matrices in, if it does.
    matmul_dtype: torch.dtype | None
    # The least time that the host has spent in such a call.
    host_seconds: float


class Device(Protocol):
    """A class that inherits from it gets the methods that have a body here."""

    torch_device: torch.device
    # The share of free memory that is left for fragmentation, and that a prediction is raised by.
    margin: float
    prediction_margin: float
    # Allocations are multiples of this.
    granule: int
    # A step has not grown until its level is this far above its prediction.
    slack: int
    # Whether torch keeps figures of its allocator, which ``read`` gives.
    has_statistics: bool
    # Whether the host goes on while an operator runs.
    is_asynchronous: bool
    # FLOPs to draw one random number, and the bytes of a generator's state on the device.
    draw_flops: int
    generator_state_bytes: int
    # Whether optimizers default to ``foreach``, and collectives work on a copy of their tensor.
    prefers_foreach: bool
    stages_collectives: bool
    # With at least this many rows, a sum along each row has the bits that it has with more.
    least_summed_rows: int
    # Whether the order in which a row is added up depends on its address.
    sums_by_address: bool

    def memory(self) -> Memory: ...

    def read(self) -> Reading:
        return Reading()

    def failures(self) -> int:
        """How often the allocator has found no room."""
        return self.read().failures

    def marks_trials(self) -> bool:
        """Whether a peak may be a library's trial, which takes what is free."""
        return False

    def rounding(self, size: int) -> int:
        """By how much the block that a tensor of ``size`` bytes is given is likely to exceed it."""

    def fragments(self) -> bool:
        """Whether changing sizes can strand more memory than ``margin`` leaves."""

    def defragment(self) -> str:
        """Put an end to that, if it is for the plugin to do. Return what was done, if anything."""
        return ""

    def return_freed(self) -> None:
        """Hand back memory that has been freed, where it would otherwise not be used again."""
        return None

    def kernel_flags(self) -> Hashable:
        """The settings that ``why_unrepeatable`` goes by."""
        return None

    def why_unrepeatable(self, is_transposed: bool) -> str:
        """Why a convolution may give other bits when it is replayed; empty if it will not."""
        return ""

    def generator(self) -> torch.Generator | None:
        """The one that random operators draw from by default, if it can be rewound."""

    def stream(self) -> Hashable:
        """Identifies the stream that operators now go to."""

    def current_stream(self) -> AbstractContextManager[Any]:
        """A block under this sends its operators to where they go now."""
        return nullcontext()

    def make_current(self) -> None:
        """Call first in a new thread, which would otherwise open a context on device 0."""
        return None

    def copy_stream(self) -> CopyStream | None:
        """A new one; None if the device's memory is the host's."""
        return None

    def mark(self) -> Any:
        """A point in the device's work, which may not have been reached yet."""

    def is_idle(self) -> bool:
        """Whether it has done all that it has been given."""
        return True

    def has_reached(self, mark: Any) -> bool: ...

    def seconds_between(self, start: Any, stop: Any) -> float:
        """This waits for ``stop``."""

    def temporary_bytes(self, func: Any, args: Any, result: Any) -> int:
        """Of a call that is not made, or not counted."""
        return temporary_bytes(func, args, result)

    def multiplies_rows_alike(self, left: torch.Tensor) -> bool:
        """Whether a product is better taken in blocks of rows, and then has the same bits."""
        return False

    def price(self, work: Sequence[Work], spare_bytes: int) -> list[float]:
        """The device's seconds for each call. It may use ``spare_bytes`` to find them out."""
