"""A layer program: what a layer's forward does at each of its operators.

Invariant: it only says which results to drop. A layer that leaves it stays exact, and loses memory
or time at worst.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from recomp_plugin.planning.placement import RECOMPUTE, Placement


class Action(NamedTuple):
    """What becomes of one operator's results, if they are not simply kept."""

    placement: Placement
    # One bit for each tensor argument that will be overwritten later, and so must be copied.
    copies: int = 0


DROP = Action(RECOMPUTE)


@dataclass(frozen=True, eq=False)
class LayerProgram:
    """The operators that a layer is expected to run, and an action for each."""

    path: Sequence[Hashable] = ()
    actions: Sequence[Action | None] = ()
    # The action for an operator that is not on the path.
    default: Action | None = None
    # Whether the next layer may drop this one's output, as within a ``sqrt`` segment.
    offers_output: bool = False
    # Before each operator and after the last: whether autograd saves a dropped value there.
    hooked: Sequence[bool] = (True,)
    # For a compiled graph, the share that it keeps of what it could drop.
    share: float | None = None
    # The program in the form that an engine runs, made when that engine first meets it.
    translations: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def quiet(self) -> list[Hashable]:
        """The path, with None wherever something is to be done, and None after its end."""
        steps = zip(self.path, self.actions, self.hooked, self.hooked[1:], strict=False)
        return [None if action or on != then else op for op, action, on, then in steps] + [None]

    @cached_property
    def keeps_everything(self) -> bool:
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


KEEP_ALL = LayerProgram()
# Under torch's checkpoint, whose hooks take every save.
CHECKPOINTED = LayerProgram()
DROP_ALL = LayerProgram(default=DROP)
DROP_ALL_IN_SEGMENT = LayerProgram(default=DROP, offers_output=True)
