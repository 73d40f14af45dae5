"""What a placement must provide that keeps a value in another form."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from recomp_plugin.planning.placement import Placement
from recomp_plugin.tape.operators import Operator


class StoredCost(NamedTuple):
    # What stays on the device, and what restoring takes beside its result.
    bytes: int
    scratch_bytes: int
    # Of storing it and restoring it.
    flops: float
    bytes_moved: int
    kernels: int


class StoredForm(Protocol):
    placement: Placement

    def offer(self, op: Operator, tensor: Tensor) -> StoredCost | None:
        """What storing ``tensor``, the last result of ``op``, would cost; None if it cannot be."""

    def store(self, tensor: Tensor) -> tuple[Any, ...]:
        """The arguments for ``restore``."""

    def restore(self, *stored: Any) -> Tensor:
        """A tensor whose storage has the bytes that the original's had."""
