"""What a layer does at each operator of its tape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

# An action is 0 (keep the results) or a sum of these.
REPLAY = 1
NARROW = 2
# From this bit up, one bit per tensor argument that will be overwritten and must be copied.
SNAPSHOT_SHIFT = 2


@dataclass(frozen=True)
class Program:
    """The operators that a layer is expected to run, and an action for each."""

    path: Sequence[Hashable] = ()
    actions: Sequence[int] = ()
    # The action for an operator that is not on the path.
    default: int = 0
    # Whether the next layer may drop this one's output, as within a ``sqrt`` segment.
    seals: bool = False
    # Before each operator and after the last: whether autograd saves a dropped value there.
    hooked: Sequence[bool] = (True,)

    @cached_property
    def quiet(self) -> list[Hashable]:
        """The path, with None wherever something is to be done, and None after its end."""
        steps = zip(self.path, self.actions, self.hooked, self.hooked[1:], strict=False)
        return [None if action or on != then else op for op, action, on, then in steps] + [None]

    @cached_property
    def is_bare(self) -> bool:
        return not (any(self.actions) if self.path else self.default)

    @cached_property
    def _positions(self) -> dict[Hashable, list[int]]:
        positions = defaultdict(list)
        for position, operator in enumerate(self.path):
            positions[operator].append(position)
        return dict(positions)

    def rejoin(self, operator: Hashable, position: int) -> int | None:
        """Where to go on after a departure, as when a loop over experts runs more or less often.

        A place that follows the same operator as the last one run is preferred, then the nearest.
        """
        previous = self.path[position - 1]
        return min(
            self._positions.get(operator, ()),
            key=lambda at: (self.path[at - 1] is not previous, abs(at - position)),
            default=None,
        )


BARE = Program()
LEANEST = Program(default=REPLAY)
SEGMENT = Program(default=REPLAY, seals=True)
