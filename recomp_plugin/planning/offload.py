"""What each layer can offload, and for how long that is then out of the device.

A plan only says how many of a layer's storages go: the largest, of those that nothing else holds.
They leave when the next layer's forward ends, and are back when its backward begins.
Invariant: ``execute/offload`` picks by the same rule, so it moves at least the bytes counted here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recomp_plugin.planning.graph import CHECKPOINT, Choice
from recomp_plugin.planning.timeline import Intervals, Timeline, join
from recomp_plugin.planning.trace import NEVER, Costs, Origin

# A smaller storage is not worth a copy of its own.
LEAST_BYTES = 4096
# As a count: all that can go.
ALL = 1 << 30


class Offloads:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._away: dict[tuple[int, Choice], Intervals] = {}

    def away(self, index: int, choice: Choice, count: int = ALL) -> Intervals:
        """Largest first. Start and end are swapped, which takes a buffer away for that time."""
        if (index, choice) not in self._away:
            self._away[index, choice] = self._work_out(index, choice)
        buffers, backs, leaves = self._away[index, choice]
        return Intervals(buffers[:count], backs[:count], leaves[:count])

    def _work_out(self, index: int, choice: Choice) -> Intervals:
        timeline = self._timeline
        if index + 1 == len(timeline.layers) or choice is CHECKPOINT:
            return join([])
        layer, following = timeline.layers[index], timeline.layers[index + 1].call
        held = timeline.own(index, choice)[0]
        ends = timeline.deaths.copy()
        np.maximum.at(ends, held.buffers, held.ends)
        values = (layer.graph.values[value] for value in layer.graph.kept(choice))
        rows = []
        for number in {int(layer.buffers[v.buffer]) for v in values if not v.overwritten}:
            buffer = timeline.trace.buffers[number]
            back = min(following.resumed, layer.call.first_read(), ends[number])
            is_alone = buffer.origin is Origin.STEP and buffer.died < following.start
            if is_alone and buffer.size >= LEAST_BYTES and following.end < back:
                rows.append((-buffer.size, number, back))
        _, buffers, backs = np.array(sorted(rows)).reshape(-1, 3).T
        backs[backs == NEVER] = timeline.trace.end
        return Intervals(buffers.astype(np.intp), backs, np.full(len(backs), following.end))

    def within_limit(
        self, choices: Sequence[Choice], counts: Sequence[int], costs: Costs
    ) -> list[int]:
        """``counts``, cut to what there is, and to what finds space."""
        room, found = self._timeline.trace.link.limit, []
        for index, (choice, count) in enumerate(zip(choices, counts, strict=True)):
            sizes = costs.sizes[self.away(index, choice, count).buffers] if count else np.zeros(0)
            fitting = sizes[(np.cumsum(sizes) <= room) & (sizes >= LEAST_BYTES)]
            room -= fitting.sum()
            found.append(len(fitting))
        return found

    def intervals(self, choices: Sequence[Choice], counts: Sequence[int]) -> list[Intervals]:
        return [self.away(i, choices[i], count) for i, count in enumerate(counts) if count]

    def unseen(self, index: int, choice: Choice, costs: Costs, is_timed: bool) -> int:
        """How many of them the link carries in the time that a layer computes."""
        link, own = self._timeline.trace.link, self._timeline.layers[index].costs
        capacity = link.bytes_per_flop * costs.flops[own].sum()
        if is_timed and link.bytes_per_second:
            capacity = link.bytes_per_second * costs.seconds[own].sum()
        return int((np.cumsum(costs.sizes[self.away(index, choice).buffers]) <= capacity).sum())
