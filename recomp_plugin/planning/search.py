"""Pick one choice per layer so that the step fits at the least cost.

At any moment the step holds what earlier layers keep, plus what the live layer or the loss head
needs. So this is a multiple-choice knapsack with one constraint per layer on a running sum.
``cheapest`` solves it by dynamic programming, with a bounded number of states. ``greedy`` comes
within about one span of that in a tenth of the time, which is what a new shape can afford.

Both count only roughly a buffer that several layers share, and take offloaded bytes to flow out of
each layer while the next one runs. The caller checks the result on the exact timeline.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recomp_plugin.planning.graph import Ints, LayerPlan
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.timeline import Intervals, MemoryLimits, Timeline, join, signed
from recomp_plugin.planning.trace import NEVER, Costs, Floats

_STATES = 512


class Entry(NamedTuple):
    """One line of a layer's menu."""

    choice: LayerPlan
    # The buffers that could then be offloaded.
    movable: tuple[int, ...] = ()


class Offers(NamedTuple):
    """Tables with a row for each layer, and a column for each of its choices in order of ρ."""

    # Bytes held from the layer's forward to its backward.
    kept: Floats
    # By how much the layer alone overruns the limits, in its own forward or backward.
    overrun: Floats
    cost: Floats

    def loads(self, picks: Sequence[int] | Ints) -> Floats:
        """Each layer's overrun under ``picks``, with what the layers before it keep."""
        rows = np.arange(len(picks))
        kept = self.kept[rows, picks]
        return np.asarray(np.cumsum(kept) - kept + self.overrun[rows, picks])

    def may_fit(self) -> bool:
        """False if no picks can. A checkpointed layer keeps less than nothing."""
        least = np.minimum(0, self.kept.min(axis=1))
        return bool((np.cumsum(least) - least + self.overrun.min(axis=1)).max() <= 0)

    def total_cost(self, picks: Sequence[int]) -> float:
        return float(self.cost[np.arange(len(picks)), picks].sum())


class Search:
    """Lays every choice of every layer out in flat arrays, so that a shape is priced at once.

    A choice's own level is constant over *pieces* of time, which lie in its layer's stretch of
    forward or of backward. One more piece stands for all that lies between the two.
    """

    def __init__(self, timeline: Timeline, menus: Sequence[Sequence[Entry]]) -> None:
        self.timeline = timeline
        self.menus = menus
        trace, layers = timeline.trace, timeline.layers
        starts = [0.0, *(layer.call.start for layer in layers[1:]), trace.backward_start]
        last = [layer.clock[layer.clock < NEVER].max(initial=0) + 0.45 for layer in layers]
        ends = np.maximum.accumulate([trace.backward_start, *reversed(last[1:]), trace.end])[::-1]

        buffers, born, died, bounds, between, running, runners = ([] for _ in range(7))
        firsts: list[int] = []
        count = 0
        for index, (layer, menu) in enumerate(zip(layers, menus, strict=True)):
            for choice, _ in menu:
                alive = self._owned(index, choice)
                edges = starts[index], starts[index + 1], ends[index + 1], ends[index]
                pieces, middle, first, final = _pieces(alive, *edges)
                buffers.append(alive.buffers)
                born.append(first + count)
                died.append(final + count)
                bounds.append(pieces)
                between.append(middle + count)
                running.append(layer.replayed(choice))
                runners.append(np.full(len(running[-1]), len(firsts)))
                firsts.append(count)
                count += len(pieces)
        self._buffers, self._cells = np.concatenate(buffers), np.concatenate([*born, *died])
        self._bounds, self._between = np.concatenate(bounds), np.array(between)
        self._firsts = np.array(firsts)
        # The piece between is no time of the layer's own, and the last piece only closes the rest.
        self._unwatched = np.concatenate([self._between, self._firsts[1:] - 1, [count - 1]])
        self._running, self._runners = np.concatenate(running), np.concatenate(runners)
        entries = [entry for menu in menus for entry in menu]
        pairs = [(at, buffer) for at, entry in enumerate(entries) for buffer in entry.movable]
        self._senders, self._sent = np.array(pairs, np.intp).reshape(-1, 2).T
        # A short menu is filled up with its last choice.
        sizes = np.array([len(menu) for menu in menus])[:, None]
        self._table = (
            np.cumsum(sizes)[:, None] - sizes + np.minimum(np.arange(sizes.max()), sizes - 1)
        )
        self._ranges: dict[LossHead, tuple[Ints, Ints]] = {}

    def choices(self, picks: Sequence[int]) -> list[LayerPlan]:
        pairs = zip(self.menus, picks, strict=True)
        return [menu[min(pick, len(menu) - 1)].choice for menu, pick in pairs]

    def _owned(self, index: int, choice: LayerPlan) -> Intervals:
        layer = self.timeline.layers[index]
        held, made = self.timeline.own(index, choice)
        shared = layer.buffers[[value.buffer for value in layer.graph.values if value.is_shared]]
        alone = ~np.isin(held.buffers, shared) if len(shared) else slice(None)
        return join([Intervals(held.buffers[alone], held.starts[alone], held.ends[alone]), made])

    def _base_ranges(self, loss_head: LossHead) -> tuple[Ints, Ints]:
        """The distinct ranges of the base's times that pieces cover, as pairs, and each piece's."""
        if loss_head not in self._ranges:
            times = self.timeline.base(loss_head)[1]
            low = np.searchsorted(times, self._bounds, side="right") - 1
            high = np.maximum(low + 1, np.searchsorted(times, np.roll(self._bounds, -1)))
            low[self._unwatched], high[self._unwatched] = len(times), len(times)
            codes, which = np.unique(low * (len(times) + 1) + high, return_inverse=True)
            self._ranges[loss_head] = np.stack(np.divmod(codes, len(times) + 1), 1).ravel(), which
        return self._ranges[loss_head]

    def offers(
        self, loss_head: LossHead, costs: Costs, prices: Floats, limits: MemoryLimits
    ) -> Offers:
        """``prices`` holds the cost of each operator of the trace."""
        alive, times, cells = self.timeline.base(loss_head)
        base = np.cumsum(np.bincount(cells, signed(costs.sizes[alive.buffers]), len(times)))
        others = self.timeline.others(times, costs, limits)
        limit = np.minimum(limits.activations, limits.total - others)
        over = np.append(base - (limit - limits.margin_bytes) / (1 + limits.margin), -np.inf)
        pairs, which = self._base_ranges(loss_head)
        most = np.maximum.reduceat(over, pairs)[::2][which]

        changes = np.bincount(self._cells, signed(costs.sizes[self._buffers]), len(self._bounds))
        own = np.cumsum(changes, dtype=np.float64)
        overrun = np.maximum.reduceat(own + most, self._firsts)
        cost = np.bincount(self._runners, prices[self._running], len(self._firsts)).astype(float)
        return Offers(own[self._between][self._table], overrun[self._table], cost[self._table])

    def with_offload(self, offers: Offers, costs: Costs, capacities: Floats) -> Offers:
        """``capacities`` are the bytes that the link carries during each layer."""
        movable = np.bincount(self._senders, costs.sizes[self._sent], len(self._firsts))
        space = self.timeline.trace.link.limit / len(capacities)
        sent = np.minimum(movable[self._table], np.minimum(np.roll(capacities, -1), space)[:, None])
        # The layer before, which is taken to be alike, has as much on its way.
        return Offers(offers.kept - sent, offers.overrun + sent, offers.cost)


def _pieces(
    alive: Intervals, start: float, handover: float, resumption: float, end: float
) -> tuple[Floats, int, Ints, Ints]:
    """Cut a layer's forward, ``start`` to ``handover``, and its backward into pieces.

    Returns when each piece begins, which one lies between the two stretches, and the pieces at
    which the allocations start and end.
    """
    times = np.unique(np.concatenate([alive.starts, alive.ends, [start, resumption]]))
    forward = times[(start <= times) & (times < handover)]
    backward = times[(resumption <= times) & (times < end)]
    bounds = np.concatenate([forward, [handover], backward, [end]])

    def piece(when: Floats, waits: bool) -> Ints:
        """What ends between the stretches is still held there."""
        at = np.maximum(0, np.searchsorted(bounds, when, side="right") - 1)
        return np.asarray(at + (waits & (at == len(forward)) & (when > handover)))

    return bounds, len(forward), piece(alive.starts, False), piece(alive.ends, True)


def cheapest(offers: Offers, allowance: float) -> list[int] | None:
    """The index of each layer's choice, such that no load passes ``allowance``."""
    kept, cost = np.zeros(1), np.zeros(1)
    steps = []
    for own_kept, own_overrun, own_cost in zip(*offers, strict=True):
        state, pick = np.nonzero(kept[:, None] + own_overrun <= allowance)
        if not len(state):
            return None
        kept, cost = kept[state] + own_kept[pick], cost[state] + own_cost[pick]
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


def greedy(offers: Offers, allowance: float) -> list[int] | None:
    """Like ``cheapest``: take spans by their cost per byte until the step fits, then give back,
    from the last layer to the first, what it turns out not to need."""
    freed, added = -np.diff(offers.kept), np.diff(offers.cost)
    ratios = np.where(freed > 0, added / np.maximum(freed, 1), np.inf)
    # Among equals the earlier layer goes first, since what it keeps is held for longer.
    order = np.argsort(np.maximum.accumulate(ratios, axis=1), axis=None, kind="stable")
    layers = order // max(1, ratios.shape[1])

    def taking(count: int) -> Ints:
        return np.bincount(layers[:count], minlength=len(ratios))

    def fits(count: int) -> bool:
        return bool(offers.loads(taking(count)).max() <= allowance)

    count = bisect.bisect_left(range(int(np.isfinite(ratios).sum())), True, key=fits)
    if not fits(count):
        return cheapest(offers, allowance)  # So near the least, keeping fewer bytes need not help.
    picks, slack = taking(count).tolist(), np.inf
    loads = offers.loads(picks).tolist()
    kept, overrun, cost = (table.tolist() for table in offers)
    for layer in reversed(range(len(picks))):
        present = picks[layer]
        room = allowance - loads[layer] + overrun[layer][present]
        most = kept[layer][present] + slack
        for pick in range(present):
            is_cheaper = cost[layer][pick] < cost[layer][picks[layer]]
            if is_cheaper and kept[layer][pick] <= most and overrun[layer][pick] <= room:
                picks[layer] = pick
        slack = min(most - kept[layer][picks[layer]], room - overrun[layer][picks[layer]])
    return list(picks)
