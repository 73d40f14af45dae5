"""What the rest of the package may ask of a device. Nothing outside ``devices`` names a kind."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch


class Memory(NamedTuple):
    capacity: int
    # What the allocator has taken but is not using counts as free.
    free: int


class Work(NamedTuple):
    """What one operator call asks of a device."""

    bytes_moved: int
    flops: float
    # The type that it multiplies matrices in, if it does.
    matmul_dtype: torch.dtype | None
    # The least time that the host has spent in such a call.
    host_seconds: float


class Device(Protocol):
    torch_device: torch.device
    # The share of free memory that is left for fragmentation, and that a prediction is raised by.
    margin: float
    prediction_margin: float
    # Allocations are multiples of this.
    granule: int
    # Whether ``allocated`` reads an allocator; and whether that holds tensors and nothing else.
    counts_allocations: bool
    counts_only_tensors: bool
    # Whether the host goes on while an operator runs.
    is_asynchronous: bool
    # FLOPs to draw one random number, and the bytes of a generator's state on the device.
    draw_flops: int
    generator_state_bytes: int
    # Whether optimizers default to ``foreach``, and collectives work on a copy of their tensor.
    prefers_foreach: bool
    stages_collectives: bool

    def memory(self) -> Memory: ...

    def allocated(self) -> int:
        """Bytes in use. Unless ``counts_only_tensors``, only differences mean anything."""

    def high_water(self) -> int:
        """The most that ``allocated`` has been since the user last reset it; 0 if not known."""

    def generator(self) -> torch.Generator | None:
        """The one that random operators draw from by default, if it can be rewound."""

    def stream(self) -> Hashable:
        """Identifies the stream that operators now go to."""

    def mark(self) -> Any:
        """A point in the device's work, which may not have been reached yet."""

    def has_reached(self, mark: Any) -> bool: ...

    def seconds_between(self, start: Any, stop: Any) -> float:
        """This waits for ``stop``."""

    def before_operator(self) -> Any:
        """In a learning step, what ``workspace`` needs to know from before the call."""

    def workspace(self, before: Any, func: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        """Terms whose sum bounds the bytes that a call allocated and freed again."""

    def price(self, work: Sequence[Work], spare_bytes: int) -> list[float]:
        """The device's seconds for each call. It may use ``spare_bytes`` to find them out."""
