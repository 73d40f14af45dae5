"""One of dynamo's graphs, and the variants of it that have been compiled.

A plan asks for a *share*: how much to keep of what the graph's layers could drop. Each layer takes
the richest entry of its menu that leaves the layers so far within that share, so layers that are
alike take at most two.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recomp_plugin.compiled.dataflow import OUTSIDE, Dataflow
from recomp_plugin.compiled.joint import Shapes
from recomp_plugin.compiled.menu import Menu
from recomp_plugin.planning.graph import Choice
from recomp_plugin.planning.trace import PREFERRED

# An entry for each layer.
Picks = tuple[int, ...]
# A graph of several layers takes minutes to compile, so where lengths change it has few variants.
_STEPS, _FEW_SHARES = 64, (1.0, 0.4, 0.0)


class Part(NamedTuple):
    """One joint graph. Under DDP the compiler cuts a graph into several."""

    key: int
    flow: Dataflow
    shapes: Shapes
    # The compiler's own choice.
    own: Choice
    menus: Sequence[Menu]
    # What its layers take in a step with no plan.
    first: Picks

    def choice(self, picks: Picks) -> Choice:
        outside = (index for index in self.own if self.flow.nodes[index].layer == OUTSIDE)
        pairs = zip(self.menus, picks, strict=True)
        return frozenset(outside).union(*(menu.entries[pick].choice for menu, pick in pairs))


@dataclass
class Family:
    parts: list[Part]
    # Whether it holds several layers, at sizes that change.
    is_coarse: bool = False
    compiled: set[Picks] = field(default_factory=set)
    # By how many bytes each pass of a variant was measured above its model, over the graph's size.
    errors: dict[Picks, tuple[float, float]] = field(default_factory=dict)

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(part.key for part in self.parts)

    @property
    def menus(self) -> list[Menu]:
        return [menu for part in self.parts for menu in part.menus]

    def picks(self, share: float | None) -> Picks:
        """None stands for a step with no plan. Later parts change nothing in earlier ones."""
        if share is None:
            return tuple(pick for part in self.parts for pick in part.first)
        if share == PREFERRED:
            return tuple(menu.preferred for menu in self.menus)
        if self.is_coarse:
            share = next(few for few in _FEW_SHARES if few <= share)
        room, picks = 0.5, []
        for entries, _ in self.menus:
            room += share * entries[0].bytes
            picks.append(next(at for at, entry in enumerate(entries) if entry.bytes <= room))
            room -= entries[picks[-1]].bytes
        return tuple(picks)

    def shares(self) -> dict[Picks, float]:
        """A share for each variant that plans may ask for."""
        menus = self.menus
        shares: Sequence[float] = [step / _STEPS for step in range(_STEPS, -1, -1)]
        if len(menus) == 1:
            shares = [entry.bytes / max(1, menus[0].entries[0].bytes) for entry in menus[0].entries]
        found = {self.picks(1.0): 1.0}
        for share in (0.0, *(_FEW_SHARES if self.is_coarse else shares), PREFERRED):
            found.setdefault(self.picks(share), share)
        found.setdefault(self.picks(None), 0.0)
        return found

    def by_part(self, picks: Picks) -> list[Picks]:
        rest = iter(picks)
        return [tuple(next(rest) for _ in part.menus) for part in self.parts]


class Variant(NamedTuple):
    family: Family
    # Tells it from the other graphs of a layer that breaks the graph.
    site: str
    picks: Picks
    function: Callable[..., Any]
    # For each symbol of the graph, which argument gives it.
    symbols: Mapping[Any, int]
