"""What each policy may drop. The rest of the package asks these fields, and never a name."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property


class Drops(enum.IntEnum):
    """What a layer drops before any limit asks for more."""

    NOTHING = 0
    ATTENTION = 1
    # The attention span, and every span up to ``max_rho``.
    CHEAP_SPANS = 2
    EVERYTHING = 3


@dataclass(frozen=True)
class Policy:
    drops: Drops
    # Whether it searches for the cheapest plan that fits. With a budget it starts from nothing.
    searches: bool = False
    # Whether layer inputs are dropped too, within segments of about √L layers.
    has_segments: bool = False

    @cached_property
    def recomputes(self) -> bool:
        return self.drops is not Drops.NOTHING

    @property
    def can_drop_everything(self) -> bool:
        return self.searches or self.drops is Drops.EVERYTHING


POLICIES = {
    "selective": Policy(Drops.CHEAP_SPANS, searches=True),
    "attention": Policy(Drops.ATTENTION),
    "full": Policy(Drops.EVERYTHING),
    "sqrt": Policy(Drops.EVERYTHING, has_segments=True),
    "none": Policy(Drops.NOTHING),
}
