"""What each layer can offload, and when the link carries it.

A plan names no tensor. It gives a ``Trip`` to each of a layer's storages that nothing else holds,
from the largest down. Copies queue up behind one another, so the link works through all of forward
and a large storage may take several layers to leave.
Invariant: ``offload`` picks by the same rule, so it moves at least the bytes counted here.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np

from recomp_plugin.planning.compiled import variant_of
from recomp_plugin.planning.graph import Checkpoint, Ints, LayerPlan
from recomp_plugin.planning.placement import STAYS, Trip, Trips
from recomp_plugin.planning.timeline import Intervals, Timeline
from recomp_plugin.planning.trace import Costs, Floats, Origin

# A smaller storage is not worth a copy of its own.
LEAST_BYTES = 4096
# Nor, unless all must go, is one of this share of its layer's largest.
_SLIGHT = 0.02
# Of the link's measured speed, plans count on this share.
_RELIED_ON = 0.95
# A layer's backward takes at least this many times as long as its forward, frozen weights or not.
_BACKWARD = 1.2


class Offloads:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._storages: dict[tuple[int, LayerPlan], tuple[Ints, Floats]] = {}
        calls = timeline.trace.calls
        self._ends = np.array([call.end for call in calls])
        self._resumptions = np.array([call.resumed for call in calls])

    def storages(self, index: int, choice: LayerPlan) -> tuple[Ints, Floats]:
        """The buffers that can go, largest first, and when each must be back."""
        if (index, choice) not in self._storages:
            _, buffers, needs = np.array(sorted(self._rows(index, choice))).reshape(-1, 3).T
            self._storages[index, choice] = buffers.astype(np.intp), needs
        return self._storages[index, choice]

    def _rows(self, index: int, choice: LayerPlan) -> list[tuple[int, int, float]]:
        timeline, trace = self._timeline, self._timeline.trace
        layer = timeline.layers[index]
        if (
            index + 1 == len(timeline.layers)
            or isinstance(choice, Checkpoint)
            or layer.call.on_side_stream
        ):
            return []
        following, held = timeline.layers[index + 1].call, timeline.own(index, choice)[0]
        ends = timeline.deaths.copy()
        np.maximum.at(ends, held.buffers, held.ends)
        made: list[int] = []
        if layer.call.variants:
            made = variant_of(layer, choice).made
            ends[made], kept = layer.call.saves[0].released, {*made, *held.buffers.tolist()}
        else:
            assert isinstance(choice, frozenset)
            values = (layer.graph.values[value] for value in layer.graph.kept(choice))
            kept = {int(layer.buffers[v.buffer]) for v in values if not v.overwritten}
        rows = []
        for number in kept:
            buffer = trace.buffers[number]
            need = min(layer.call.first_read(), ends[number], trace.end)
            is_alone = buffer.origin is Origin.STEP and buffer.died < following.start
            is_alone |= number in made
            stays = buffer.on_side_stream or (
                trace.has_side_streams and buffer.born < layer.call.start
            )
            if is_alone and not stays and buffer.size >= LEAST_BYTES and following.end < need:
                rows.append((-buffer.size, number, need))
        return rows

    def away(self, index: int, choice: LayerPlan, trips: Trips) -> Intervals:
        """Start and end are swapped, which takes a buffer away for that time."""
        buffers, needs = self.storages(index, choice)
        buffers, needs = buffers[: len(trips)], needs[: len(trips)]
        delays = np.array(trips[: len(buffers)], np.intp).reshape(-1, 2)
        leaving, returning = np.minimum(index + delays, len(self._ends) - 1).T
        leaves, backs = self._ends[leaving], np.minimum(needs, self._resumptions[returning])
        goes = delays[:, 0] > 0
        return Intervals(buffers[goes], np.maximum(backs, leaves)[goes], leaves[goes])

    def within_limit(
        self, choices: Sequence[LayerPlan], offloads: Sequence[Trips], costs: Costs
    ) -> list[Trips]:
        """``offloads``, cut to what there is, and to what finds space."""
        room, found = self._timeline.trace.link.limit, []
        for index, (choice, trips) in enumerate(zip(choices, offloads, strict=True)):
            sizes = costs.sizes[self.storages(index, choice)[0]].tolist() if trips else []
            own = []
            for size, trip in zip(sizes, trips, strict=False):
                goes = trip != STAYS and LEAST_BYTES <= size <= room
                room -= size * goes
                own.append(trip if goes else STAYS)
            found.append(_trimmed(own))
        return found

    def capacities(self, costs: Costs, is_timed: bool) -> Floats:
        """The bytes that the link carries while each layer runs forward."""
        link = self._timeline.trace.link
        rate, work = link.bytes_per_flop, costs.flops
        if is_timed and link.bytes_per_second:
            rate, work = link.bytes_per_second, costs.seconds
        return (
            _RELIED_ON * rate * np.array([work[each.costs].sum() for each in self._timeline.layers])
        )

    def schedule(
        self, choices: Sequence[LayerPlan], costs: Costs, capacities: Floats
    ) -> list[Trips]:
        """All that a link of these capacities carries unseen, from the first layer on.

        Backward is forward's mirror image: a fetch ends when its own layer's backward begins.
        """
        there, back = np.cumsum(capacities).tolist(), np.cumsum(_BACKWARD * capacities).tolist()
        room, sent, fetched, found = self._timeline.trace.link.limit, 0.0, 0.0, []
        for index, choice in enumerate(choices):
            sent, fetched, trips = max(sent, there[index]), max(fetched, back[index]), []
            sizes = costs.sizes[self.storages(index, choice)[0]].tolist()
            least = max(LEAST_BYTES, _SLIGHT * max(sizes, default=0))
            for size in sizes:
                if not least <= size <= min(room, there[-1] - sent):
                    trips.append(STAYS)
                    continue
                room, sent, fetched = room - size, sent + size, fetched + size
                ends = bisect.bisect_left(there, sent), bisect.bisect_left(back, fetched)
                trips.append(Trip(*(min(end, len(choices) - 1) - index for end in ends)))
            found.append(_trimmed(trips))
        return found

    def stalled_bytes(
        self,
        choices: Sequence[LayerPlan],
        offloads: Sequence[Trips],
        costs: Costs,
        capacities: Floats,
    ) -> float:
        """What the link carries while the device waits for it, in both directions."""
        total = 0.0
        for direction, carried in enumerate((capacities, _BACKWARD * capacities)):
            device = link = 0.0
            due = [0.0] * len(choices)
            for index, (choice, trips) in enumerate(zip(choices, offloads, strict=True)):
                device = max(device + carried[index], due[index])
                sizes = costs.sizes[self.storages(index, choice)[0]].tolist()
                for size, trip in zip(sizes, trips, strict=False):
                    if trip != STAYS:
                        link = max(link, device) + size
                        due[min(index + trip[direction], len(due) - 1)] = link
            total += device - float(carried.sum())
        return total


def first_trips(offloads: Sequence[Trips], count: int) -> list[Trips]:
    """Only the first ``count`` storages go, counted from the first layer."""
    found = []
    for trips in offloads:
        found.append(_trimmed(list(trips[:count])))
        count = max(0, count - len(trips))
    return found


def _trimmed(trips: list[Trip]) -> Trips:
    while trips and trips[-1] == STAYS:
        trips.pop()
    return tuple(trips)
