"""Where a tensor waits for backward, and how the loss head takes its own."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Placement:
    """What a plan does with one value. Those that store it in another form are in ``tape``."""

    # The word for it in a plan's ``decision``.
    name: str
    # Why a span has it, where that is not the policy or a limit.
    reason: str = ""
    # What a plan calls the step that turns the stored form back into the value.
    restoring: str = ""


KEEP = Placement("keep")
RECOMPUTE = Placement("drop")
OFFLOAD = Placement("offload")


class Trip(NamedTuple):
    """An offloaded storage is let go when the forward of so many layers later has ended, and is
    fetched when the backward of so many layers later begins. With zeros it stays."""

    leaves: int
    returns: int


# For the storages that a layer keeps, the largest first.
Trips = tuple[Trip, ...]
STAYS = Trip(0, 0)
# All that can go, and as soon as they can, though the device must wait for that.
ALL: Trips = (Trip(1, 1),) * 4096


# A row-wise part runs in so many tiles at any length, so that its memory grows in step with that.
TILES = 16


def tile_rows(rows: int) -> int:
    return -(-rows // TILES)


class LossHead(enum.Enum):
    """The ways to run the output projection and its loss, from the plainest to the leanest."""

    WHOLE = ""
    BLOCKS = "Cross-entropy's backward takes a block of rows at a time."
    HELD_SOFTMAX = (
        "The logits and their softmax are held once each, and nothing else of their size."
    )
    RESIDENT = "The logits are held once, and the loss takes a block of rows at a time."
    NEVER_MADE = (
        "The logits are never made, so gradients equal plain training's only up to rounding "
        "(exact=False)."
    )

    @property
    def note(self) -> str:
        return self.value


# The ways under which an allocation exists.
WHOLE, BLOCKS, HELD_SOFTMAX, _ONLY_LOGITS, NEVER_MADE = (frozenset({way}) for way in LossHead)
RESIDENT = HELD_SOFTMAX | _ONLY_LOGITS
PLAIN, DEFERRED = WHOLE | BLOCKS, RESIDENT | NEVER_MADE
