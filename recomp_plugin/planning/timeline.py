"""Memory through one whole step, for any choice in each layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recomp_plugin.planning.graph import LAYER_OUTPUT, Choice, Ints, build_layers
from recomp_plugin.planning.schedule import schedule
from recomp_plugin.planning.trace import NEVER, Costs, Floats, Origin, Trace


class Intervals(NamedTuple):
    """Allocations, each the size of a buffer, alive from a start up to but not at an end."""

    buffers: Ints
    starts: Floats
    ends: Floats


@dataclass(frozen=True)
class Room:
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
    # The last step's gradients are still there, but are cleared before backward.
    stale_gradients: bool = False


@dataclass(frozen=True)
class Profile:
    """Bytes from each time until the next. Margins are included in the two peaks alone."""

    times: Floats
    activations: Floats
    activation_peak: int
    total_peak: int
    # The most by which the step overruns its room; at most zero if it fits.
    excess: float

    def at(self, time: float) -> int:
        return int(self.activations[np.searchsorted(self.times, time, side="right") - 1])


class Timeline:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.layers, self.deaths = build_layers(trace)
        self.births = np.array([buffer.born for buffer in trace.buffers])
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
        self._own: dict[tuple[int, Choice], tuple[Intervals, Intervals]] = {}

    @property
    def has_loss_blocks(self) -> bool:
        return bool(len(self._origins[Origin.LOSS_BLOCK]))

    def survivors(self, costs: Costs) -> int:
        """Bytes that the caller still holds when the step ends."""
        made = self._origins[Origin.STEP]
        natural = np.array([self.trace.buffers[index].died for index in made])
        return int(costs.sizes[made[natural == NEVER]].sum())

    def inputs(self, costs: Costs) -> int:
        return int(costs.sizes[self._origins[Origin.INPUT]].sum())

    def base(self, blocks: bool) -> Intervals:
        """What every plan allocates."""
        loss = self._origins[Origin.LOSS_BLOCK if blocks else Origin.WHOLE_LOSS]
        buffers = np.concatenate([self._origins[Origin.STEP], loss])
        return Intervals(buffers, self.births[buffers], self.deaths[buffers])

    def own(self, index: int, choice: Choice) -> tuple[Intervals, Intervals]:
        """What one layer adds: buffers that it keeps for longer, and ones that it makes."""
        if (index, choice) not in self._own:
            layer = self.layers[index]
            plan = schedule(layer.graph, choice)
            buffers = layer.buffers[plan.held]
            ends = layer.clock[plan.held_until] + plan.held_offsets
            longer = (ends > self.deaths[buffers]) & ~self.is_resident[buffers]
            held = Intervals(buffers[longer], self.deaths[buffers[longer]], ends[longer])
            starts, ends = layer.clock[plan.moments] + plan.offsets
            self._own[index, choice] = held, Intervals(layer.buffers[plan.made], starts, ends)
        return self._own[index, choice]

    def others(self, times: Floats, costs: Costs, room: Room) -> Floats:
        """Bytes beside activations that count against ``room.total``."""
        level = np.full(len(times), float(room.gradient_bytes + self.inputs(costs)))
        if room.fresh_gradients or room.stale_gradients:
            arrived = self._arrived[np.searchsorted(self._arrival_times, times, side="right")]
            # Under sharding a gradient arrives whole, and only this rank's share of it stays.
            share = min(1.0, room.gradient_bytes / max(1.0, self._arrived[-1]))
            cleared = room.fresh_gradients | (times >= self.trace.turn)
            level -= cleared * share * (self._arrived[-1] - arrived)
        return np.asarray(level + room.leftover_bytes * (times < self.trace.turn))

    def profile(
        self, choices: Sequence[Choice], blocks: bool, costs: Costs, room: Room, segment: int = 1
    ) -> Profile:
        parts = [self.own(index, choice) for index, choice in enumerate(choices)]
        # Several layers may keep one buffer, such as a mask; it goes when the last lets go.
        deaths = self.deaths.copy()
        for held, _ in parts:
            np.maximum.at(deaths, held.buffers, held.ends)
        longer = np.flatnonzero(deaths > self.deaths)
        kept = Intervals(longer, self.deaths[longer], deaths[longer])
        absent = self._within_segments(segment)
        alive = join([self.base(blocks), kept, *(made for _, made in parts), absent])
        sizes = costs.sizes[alive.buffers]

        marks = np.concatenate([[0.0, self.trace.turn], self._arrival_times])
        times, cells = np.unique(
            np.concatenate([alive.starts, alive.ends, marks]), return_inverse=True
        )
        changes = np.concatenate([sizes, -sizes, np.zeros(len(marks))])
        level = np.cumsum(np.bincount(cells, changes), dtype=np.float64)[times < NEVER]
        times = times[times < NEVER]
        padded = level * (1 + room.margin) + room.margin_bytes
        peak = math.ceil(padded.max())
        total = math.ceil((padded + self.others(times, costs, room)).max())
        return Profile(times, level, peak, total, max(peak - room.activations, total - room.total))

    def _within_segments(self, segment: int) -> Intervals:
        """Under ``sqrt``, the layer inputs that are gone until their segment is rebuilt.

        Start and end are swapped, which takes the buffer away for that time.
        """
        rows = []
        for index, (before, layer) in enumerate(zip(self.layers, self.layers[1:], strict=False), 1):
            if index % segment == 0:
                continue
            last = self.layers[min(len(self.layers), (index // segment + 1) * segment) - 1]
            back = min((t for save in last.call.saves for t in save.unpacked), default=NEVER)
            for op, record in zip(before.graph.ops, before.call.operations, strict=True):
                for version in record.outputs if op.pin == LAYER_OUTPUT else ():
                    buffer = self.trace.versions[version].buffer
                    gone = self.trace.buffers[buffer].died
                    alone = self.trace.versions[version].readers <= {index - 1, index}
                    if alone and gone < back < NEVER and buffer in layer.buffers:
                        rows.append((buffer, back, gone))
        table = np.array(rows).reshape(-1, 3).T
        return Intervals(table[0].astype(np.intp), table[1], table[2])


def join(parts: Sequence[Intervals]) -> Intervals:
    return Intervals(*(np.concatenate(column) for column in zip(*parts, strict=True)))
