"""Memory through one whole step, for any choice in each layer.

Invariant: the level at any time is the sum of the allocations alive then. The trace gives those
that every plan makes, and ``lifetimes`` those that a choice adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from recomp_plugin.planning import checkpoint, compiled
from recomp_plugin.planning.graph import LAYER_OUTPUT, Ints, LayerPlan, build_layers
from recomp_plugin.planning.lifetimes import lifetimes
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.trace import NEVER, Costs, Floats, Origin, Trace


class Intervals(NamedTuple):
    """Allocations, each the size of a buffer, alive from a start up to but not at an end."""

    buffers: Ints
    starts: Floats
    ends: Floats


@dataclass(frozen=True)
class MemoryLimits:
    """What a step may use, and what else is in memory meanwhile."""

    # For activations alone; and for them with gradients, the batch and leftovers.
    activations: float = math.inf
    total: float = math.inf
    gradient_bytes: int = 0
    # Without gradient buffers at the start, each gradient only counts once it has arrived.
    fresh_gradients: bool = False
    # The last step's outputs, which the caller holds until this forward has returned.
    leftover_bytes: int = 0
    # A prediction is raised by this share, and these bytes, before it is trusted.
    margin: float = 0.005
    margin_bytes: int = 1024
    # The part of ``margin`` for an allocator's rounding, which a learning step has been seen to
    # need no more of than its trace holds. So a plan as lean as that does without.
    spare_margin: float = 0.0
    # The last step's gradients are still there, but are cleared before backward.
    stale_gradients: bool = False
    # Whether the batch has yet to be taken off ``total``, as where nothing has been measured.
    counts_inputs: bool = True
    # Lower limits that a plan comes as near to as it can, and for which no step is refused.
    aim_activations: float = math.inf
    aim_total: float = math.inf
    # Room that a plan leaves if it can, on top of what the step holds as backward starts.
    rest_bytes: int = 0

    def for_activations(self) -> float:
        """The most that activations may be at any time, with the margin taken off."""
        beside = self.gradient_bytes + self.leftover_bytes
        return (min(self.activations, self.total - beside) - self.margin_bytes) / (1 + self.margin)

    def for_leanest(self) -> MemoryLimits:
        return replace(self, margin=self.margin - self.spare_margin, spare_margin=0.0)

    def aimed(self) -> MemoryLimits:
        """These limits with their aims made binding; the same object if they have none."""
        if self.aim_activations >= self.activations and self.aim_total >= self.total:
            return self
        activations = min(self.activations, self.aim_activations)
        return replace(self, activations=activations, total=min(self.total, self.aim_total))


@dataclass(frozen=True)
class Profile:
    """Bytes from each time until the next. Margins are included in the two peaks alone."""

    times: Floats
    activations: Floats
    activation_peak: int
    total_peak: int
    # The most by which the step overruns its limits; at most zero if it fits.
    excess: float

    def at(self, time: float) -> int:
        return int(self.activations[self.cells(time)])

    def cells(self, times: ArrayLike) -> Ints:
        return np.searchsorted(self.times, times, side="right") - 1


class Timeline:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.layers, self.deaths = build_layers(trace)
        self.births = np.array([buffer.born for buffer in trace.buffers])
        self._natural_deaths = np.array([buffer.died for buffer in trace.buffers])
        self.call_starts = np.array([call.start for call in trace.calls])
        self._origins = {
            origin: np.array(
                [i for i, b in enumerate(trace.buffers) if b.origin is origin], np.intp
            )
            for origin in Origin
        }
        self.is_resident = np.zeros(len(trace.buffers), dtype=bool)
        self.is_resident[self._origins[Origin.STATIC]] = True
        self.is_resident[self._origins[Origin.INPUT]] = True
        arrivals = np.array(sorted(trace.gradients), dtype=np.float64).reshape(-1, 2)
        self._arrival_times = arrivals[:, 0]
        self._arrived = np.concatenate([[0.0], np.cumsum(arrivals[:, 1])])
        self._own: dict[tuple[int, LayerPlan], tuple[Intervals, Intervals]] = {}
        self._base: dict[LossHead, tuple[Intervals, Floats, Ints]] = {}
        ways = trace.loss_heads | {LossHead.WHOLE}
        # The ways that the loss head can take in this step, the leanest last.
        self.loss_heads = [way for way in LossHead if way in ways]

    def survivors(self, costs: Costs, loss_head: LossHead) -> int:
        """Bytes that the caller still holds when the step ends."""
        buffers = self.base(loss_head)[0].buffers
        return int(costs.sizes[buffers[self._natural_deaths[buffers] == NEVER]].sum())

    def inputs(self, costs: Costs, limits: MemoryLimits) -> int:
        return int(costs.sizes[self._origins[Origin.INPUT]].sum()) * limits.counts_inputs

    def arrived(self, times: Floats) -> Floats:
        """The share of the gradients' bytes that has arrived by each time."""
        arrived = self._arrived[np.searchsorted(self._arrival_times, times, side="right")]
        return np.asarray(arrived / max(1.0, self._arrived[-1]))

    @cached_property
    def _call_inputs(self) -> tuple[Ints, Ints]:
        pairs = [(n, b) for n, layer in enumerate(self.layers) for b in layer.call.inputs]
        calls, buffers = np.array(pairs, np.intp).reshape(-1, 2).T
        return calls, buffers

    def call_inputs(self, costs: Costs) -> Floats:
        """The bytes of each layer call's inputs."""
        calls, buffers = self._call_inputs
        return np.bincount(calls, costs.sizes[buffers], len(self.layers)).astype(float)

    @cached_property
    def first_reads(self) -> Floats:
        """When the step's last backward first reads what each layer call saved."""
        start = self.trace.backward_start
        return np.array([call.first_read(start) for call in self.trace.calls])

    def base(self, loss_head: LossHead) -> tuple[Intervals, Floats, Ints]:
        """What every plan allocates; the times at which that changes; and its starts, then its
        ends, as indices of those times."""
        if loss_head not in self._base:
            trace = self.trace
            loss = [
                i for i in self._origins[Origin.LOSS] if loss_head in trace.buffers[i].loss_heads
            ]
            buffers = np.concatenate([self._origins[Origin.STEP], np.array(loss, np.intp)])
            alive = Intervals(buffers, self.births[buffers], self.deaths[buffers])
            marks: list[ArrayLike] = [
                alive.starts,
                alive.ends,
                [0.0, trace.backward_start],
                self._arrival_times,
            ]
            times, cells = np.unique(np.concatenate(marks), return_inverse=True)
            self._base[loss_head] = alive, times, cells[: 2 * len(buffers)]
        return self._base[loss_head]

    def own(self, index: int, choice: LayerPlan) -> tuple[Intervals, Intervals]:
        """What one layer adds: buffers that it keeps for longer, and ones that it makes."""
        if (index, choice) in self._own:
            return self._own[index, choice]
        layer = self.layers[index]
        if layer.call.variants or not isinstance(choice, frozenset):
            held_rows, made_rows = (
                compiled.allocations(layer, choice, self.deaths, self.is_resident)
                if layer.call.variants
                else checkpoint.allocations(self.trace, layer, self.deaths)
            )
            self._own[index, choice] = _intervals(held_rows), _intervals(made_rows)
        else:
            plan = lifetimes(layer.graph, choice)
            buffers = layer.buffers[plan.held]
            ends = layer.clock[plan.held_until] + plan.held_offsets
            longer = (ends > self.deaths[buffers]) & ~self.is_resident[buffers]
            held = Intervals(buffers[longer], self.deaths[buffers[longer]], ends[longer])
            starts, ends = layer.clock[plan.moments] + plan.offsets
            self._own[index, choice] = held, Intervals(layer.buffers[plan.made], starts, ends)
        return self._own[index, choice]

    def others(self, times: Floats, costs: Costs, limits: MemoryLimits) -> Floats:
        """Bytes beside activations that count against ``limits.total``."""
        level = np.full(len(times), float(limits.gradient_bytes + self.inputs(costs, limits)))
        if limits.fresh_gradients or limits.stale_gradients:
            # Under sharding a gradient arrives whole, and only this rank's share of it stays.
            arriving = min(limits.gradient_bytes, self._arrived[-1])
            cleared = limits.fresh_gradients | (times >= self.trace.backward_start)
            level -= cleared * arriving * (1 - self.arrived(times))
        return np.asarray(level + limits.leftover_bytes * (times < self.trace.backward_start))

    def profile(
        self,
        choices: Sequence[LayerPlan],
        loss_head: LossHead,
        costs: Costs,
        limits: MemoryLimits,
        segment: int = 1,
        offloaded: Sequence[Intervals] = (),
    ) -> Profile:
        parts = [self.own(index, choice) for index, choice in enumerate(choices)]
        # Several layers may keep one buffer, such as a mask; it goes when the last lets go.
        deaths, held = self.deaths.copy(), join([held for held, _ in parts])
        np.maximum.at(deaths, held.buffers, held.ends)
        longer = np.flatnonzero(deaths > self.deaths)
        kept = Intervals(longer, self.deaths[longer], deaths[longer])
        added = join(
            [kept, *offloaded, *(made for _, made in parts), self._within_segments(segment)]
        )

        # The base's times are in order already, which a stable sort makes use of.
        base, times, cells = self.base(loss_head)
        changes = np.bincount(cells, signed(costs.sizes[base.buffers]), len(times))
        times = np.concatenate([times, added.starts, added.ends])
        order = np.argsort(times, kind="stable")
        level = np.cumsum(np.concatenate([changes, signed(costs.sizes[added.buffers])])[order])
        times = times[order]
        is_last = np.append(times[:-1] < times[1:], times[-1] < NEVER)
        times, level = times[is_last], level[is_last]
        padded = level * (1 + limits.margin) + limits.margin_bytes
        peak = math.ceil(padded.max())
        total = math.ceil((padded + self.others(times, costs, limits)).max())
        return Profile(
            times, level, peak, total, max(peak - limits.activations, total - limits.total)
        )

    def _within_segments(self, segment: int) -> Intervals:
        """Under ``sqrt``, the layer inputs that are gone until their segment is rebuilt.

        Start and end are swapped, which takes the buffer away for that time.
        """
        if segment == 1:
            return _NONE
        rows = []
        for index, (before, layer) in enumerate(zip(self.layers, self.layers[1:], strict=False), 1):
            if index % segment == 0:
                continue
            last = self.layers[min(len(self.layers), (index // segment + 1) * segment) - 1]
            back = last.call.first_read()
            for op, record in zip(before.graph.ops, before.call.operations, strict=True):
                for version in record.outputs if op.pin == LAYER_OUTPUT else ():
                    buffer = self.trace.versions[version].buffer
                    gone = self.trace.buffers[buffer].died
                    alone = self.trace.versions[version].readers <= {index - 1, index}
                    if alone and gone < back < NEVER and buffer in layer.buffers:
                        rows.append((buffer, back, gone))
        return _intervals(rows)


def _intervals(rows: Sequence[tuple[int, float, float]]) -> Intervals:
    table = np.array(rows).reshape(-1, 3).T
    return Intervals(table[0].astype(np.intp), table[1], table[2])


_NONE = Intervals(np.zeros(0, np.intp), np.zeros(0), np.zeros(0))


def join(parts: Sequence[Intervals]) -> Intervals:
    return Intervals(*(np.concatenate(column) for column in zip(_NONE, *parts, strict=True)))


def signed(sizes: Floats) -> Floats:
    """The changes of level at the starts of allocations of these sizes, then at their ends."""
    return np.concatenate([sizes, -sizes])
