"""Where a tensor waits for backward, and how the loss head takes its own."""

from __future__ import annotations

import enum
from dataclasses import dataclass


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


class LossHead(enum.Enum):
    """The ways to run the output projection and its loss, from the plainest to the leanest."""

    WHOLE = ""
    BLOCKS = "Cross-entropy's backward takes a block of rows at a time."
    RESIDENT = "The logits are held once, and the loss takes a block of rows at a time."
    NEVER_MADE = (
        "The logits are never made, so gradients equal plain training's only up to rounding "
        "(exact=False)."
    )

    @property
    def note(self) -> str:
        return self.value


# The ways under which an allocation exists.
WHOLE, BLOCKS, RESIDENT, NEVER_MADE = (frozenset({way}) for way in LossHead)
PLAIN, DEFERRED = WHOLE | BLOCKS, RESIDENT | NEVER_MADE
