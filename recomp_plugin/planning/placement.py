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


class LossHead(enum.Enum):
    """The ways to run cross-entropy's backward, from the fastest to the leanest."""

    WHOLE = ""
    BLOCKS = "Cross-entropy's backward takes a block of rows at a time."

    @property
    def note(self) -> str:
        return self.value
