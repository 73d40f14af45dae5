"""Pick one choice per layer so that the step fits at the least cost.

At any moment the step holds what earlier layers keep, plus what the live layer or the loss head
needs. So this is a multiple-choice knapsack with one constraint per layer on a running sum, which
a dynamic programme solves in time linear in the layers. It keeps a bounded number of states, and
counts a buffer that several layers share only roughly; the caller checks the result on the exact
timeline.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recomp_plugin.planning.graph import Choice, Ints
from recomp_plugin.planning.timeline import Intervals, Room, Timeline, join
from recomp_plugin.planning.trace import NEVER, Costs, Floats

_STATES = 512


@dataclass(frozen=True)
class _Window:
    """One layer's stretch of forward and of backward, with one cell for all that lies between."""

    forward: slice
    backward: slice
    buffers: Ints
    # Where each allocation starts and ends, in a table with a row per choice.
    cells: Ints
    rows: int
    width: int


@dataclass(frozen=True)
class Offer:
    """For each choice of one layer: bytes kept, and by how much it alone overruns the room."""

    kept: Floats
    overrun: Floats
    cost: Floats


class Search:
    def __init__(self, timeline: Timeline, menus: Sequence[Sequence[Choice]]) -> None:
        self.timeline = timeline
        self.menus = menus
        trace = timeline.trace
        owned = [[self._owned(i, choice) for choice in menu] for i, menu in enumerate(menus)]
        starts = [0.0, *(layer.call.start for layer in timeline.layers[1:]), trace.turn]
        last = [layer.clock[layer.clock < NEVER].max(initial=0) + 0.45 for layer in timeline.layers]
        ends = np.maximum.accumulate([trace.turn, *reversed(last[1:]), trace.end])[::-1]
        every = join(
            [timeline.base(True), timeline.base(False), *(i for row in owned for i in row)]
        )
        self.times = np.unique(np.concatenate([every.starts, every.ends, starts, ends]))
        first, final = np.searchsorted(self.times, starts), np.searchsorted(self.times, ends)
        self._windows = [
            self._window(row, slice(first[i], first[i + 1]), slice(final[i + 1], final[i]))
            for i, row in enumerate(owned)
        ]
        self._base = {
            blocks: (base.buffers, np.searchsorted(self.times, np.concatenate(base[1:])))
            for blocks in (False, True)
            for base in [timeline.base(blocks)]
        }
        self._replayed = [
            np.array(
                [
                    [index in running for index in range(len(layer.graph.ops))]
                    for running in map(set, map(layer.graph.running, menu))
                ],
                dtype=np.float64,
            ).reshape(len(menu), -1)
            for layer, menu in zip(timeline.layers, menus, strict=True)
        ]

    def _owned(self, index: int, choice: Choice) -> Intervals:
        layer = self.timeline.layers[index]
        held, made = self.timeline.own(index, choice)
        shared = layer.buffers[[value.buffer for value in layer.graph.values if value.is_shared]]
        alone = ~np.isin(held.buffers, shared) if len(shared) else slice(None)
        return join([Intervals(held.buffers[alone], held.starts[alone], held.ends[alone]), made])

    def _window(self, row: list[Intervals], forward: slice, backward: slice) -> _Window:
        middle = forward.stop - forward.start
        width = middle + 2 + backward.stop - backward.start
        alive = join(row)

        def cell(times: Floats, between: int) -> Ints:
            at = np.searchsorted(self.times, times)
            local = np.where(
                at >= backward.start, at - backward.start + middle + 1, middle + between
            )
            local = np.where(at <= forward.stop, at - forward.start, local)
            local = np.where((at == forward.stop) & (at == backward.start), middle + 1, local)
            return np.asarray(np.clip(local, 0, width - 1))

        offsets = np.repeat(np.arange(len(row)) * width, [len(part.buffers) for part in row])
        cells = np.concatenate([cell(alive.starts, 0) + offsets, cell(alive.ends, 1) + offsets])
        return _Window(forward, backward, alive.buffers, cells, len(row), width)

    def offers(self, blocks: bool, costs: Costs, prices: Floats, room: Room) -> list[Offer]:
        """``prices`` holds the cost of each operator of the trace."""
        buffers, cells = self._base[blocks]
        sizes = costs.sizes[buffers]
        base = np.cumsum(np.bincount(cells, np.concatenate([sizes, -sizes]), len(self.times)))
        limit = np.minimum(
            room.activations, room.total - self.timeline.others(self.times, costs, room)
        )
        over = base - (limit - room.margin_bytes) / (1 + room.margin)
        offers = []
        for layer, window, replayed in zip(
            self.timeline.layers, self._windows, self._replayed, strict=True
        ):
            sizes = costs.sizes[window.buffers]
            changes = np.bincount(
                window.cells, np.concatenate([sizes, -sizes]), window.rows * window.width
            )
            own = np.cumsum(changes.reshape(window.rows, window.width), axis=1, dtype=np.float64)
            around = np.concatenate(
                [over[window.forward], [-np.inf], over[window.backward], [-np.inf]]
            )
            kept = own[:, window.forward.stop - window.forward.start]
            cost = replayed @ prices[layer.costs]
            offers.append(Offer(kept, (own + around).max(axis=1), cost))
        return offers


def cheapest(offers: Sequence[Offer], allowance: float) -> list[int] | None:
    """The index of each layer's choice, such that no overrun passes ``allowance``."""
    kept, cost = np.zeros(1), np.zeros(1)
    steps = []
    for offer in offers:
        state, pick = np.nonzero(kept[:, None] + offer.overrun <= allowance)
        if not len(state):
            return None
        kept, cost = kept[state] + offer.kept[pick], cost[state] + offer.cost[pick]
        order = np.lexsort((cost, kept))
        best = np.minimum.accumulate(cost[order])
        order = order[np.concatenate([[True], best[1:] < best[:-1]])]
        if len(order) > _STATES:
            # The leanest state always stays, so thinning can lose optimality but not a fit.
            grid = np.linspace(kept[order[0]], kept[order[-1]], _STATES)
            order = order[np.unique(np.searchsorted(kept[order], grid, side="right") - 1)]
        kept, cost = kept[order], cost[order]
        steps.append((state[order], pick[order]))
    at, picks = int(cost.argmin()), []
    for state, pick in reversed(steps):
        picks.append(int(pick[at]))
        at = int(state[at])
    return picks[::-1]


def overrun(offers: Sequence[Offer], picks: Sequence[int]) -> float:
    """The worst overrun of ``picks``, as ``cheapest`` reckons it."""
    kept, worst = 0.0, -np.inf
    for offer, pick in zip(offers, picks, strict=True):
        worst = max(worst, kept + offer.overrun[pick])
        kept += offer.kept[pick]
    return float(worst)
