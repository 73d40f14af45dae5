"""When a layer's anchors are let go and its rebuilt values come and go, under one choice.

This mirrors the reference counting of ``tape.values`` and must change with it. The result names
buffers and moments rather than bytes and times, so it serves every identical layer at every shape.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from recomp_plugin.planning.graph import Choice, Graph, Ints
from recomp_plugin.planning.trace import Floats

# A moment on a layer's clock, and an offset that orders the replays within it.
Instant = tuple[int, float]


@dataclass(frozen=True)
class Schedule:
    # Kept buffers live on from their natural death until a moment.
    held: Ints
    held_until: Ints
    held_offsets: Floats
    # Further allocations, each the size of a buffer. Rows of the other two are starts and ends.
    made: Ints
    moments: Ints
    offsets: Floats


@lru_cache(maxsize=1024)
def schedule(graph: Graph, choice: Choice) -> Schedule:
    return _Simulation(graph, choice).run()


class _Simulation:
    def __init__(self, graph: Graph, choice: Choice) -> None:
        self.graph = graph
        self.choice = choice
        self.pending = set(choice)
        self.saved = graph.wanted
        self.holders = Counter(value for value in graph.saves if value in self.saved)
        self.holders.update(value for index in choice for value in graph.ops[index].inputs)
        self.alive: dict[int, Instant] = {}
        self.held: list[tuple[int, Instant]] = []
        self.made: list[tuple[int, Instant, Instant]] = []
        self.never: Instant = (len(graph.ops) + len(graph.events), 0.0)
        self.now: Instant = (0, 0.0)

    def run(self) -> Schedule:
        graph = self.graph
        for moment, event in enumerate(graph.events, len(graph.ops)):
            self.now, value = (moment, 0.0), graph.saves[event.save]
            if value not in self.saved:
                continue
            if event.is_release:
                self._release(value)
            else:
                for index in self._missing(value):
                    self._replay(index, moment)
        self.now = self.never
        for value in sorted(self.holders):
            while self.holders[value]:
                self._release(value)
        held = np.array([(b, *end) for b, end in self.held]).reshape(-1, 3).T
        made = np.array([(b, *start, *end) for b, start, end in self.made]).reshape(-1, 5).T
        return Schedule(
            held[0].astype(np.intp),
            held[1].astype(np.intp),
            held[2],
            made[0].astype(np.intp),
            made[[1, 3]].astype(np.intp),
            made[[2, 4]],
        )

    def _missing(self, target: int) -> list[int]:
        found, stack = set(), [target]
        while stack:
            producer = self.graph.values[stack.pop()].producer
            if producer in self.pending and producer not in found:
                found.add(producer)
                stack += self.graph.ops[producer].inputs
        return sorted(found)

    def _replay(self, index: int, moment: int) -> None:
        graph, op = self.graph, self.graph.ops[index]
        width = 0.4 / len(graph.ops)
        start, self.now = (moment, index * width), (moment, (index + 0.5) * width)
        first = op.inputs[0] if op.inputs else -1
        spare = first in self.alive and self.holders[first] == 1 and first not in self.saved
        if spare and (op.in_place or op.reusable) and not graph.retained:
            self.made.append((graph.values[first].buffer, self.alive.pop(first), start))
        swapped_state = (op.generator_state,) if op.generator_state >= 0 else ()
        self.made += [(buffer, start, self.now) for buffer in op.scratch + swapped_state]
        for value in op.outputs:
            if self.holders[value]:
                self.alive[value] = start
            else:
                self.made.append((graph.values[value].buffer, start, self.now))
        self._retire(index)

    def _retire(self, index: int) -> None:
        """A recipe has run, or will never be asked to."""
        self.pending.remove(index)
        op, end = self.graph.ops[index], self.never if self.graph.retained else self.now
        if op.generator_state >= 0:
            self.held.append((op.generator_state, end))
        for value in op.inputs:
            source = self.graph.values[value]
            if source.overwritten and source.producer not in self.choice:
                self.made.append((source.buffer, (index, 0.0), end))  # The recipe's own copy.
        for value in op.inputs:
            self._release(value)

    def _release(self, first: int) -> None:
        self.holders[first] -= 1
        value = self.graph.values[first]
        if self.holders[first]:
            return
        if first in self.alive:
            self.made.append((value.buffer, self.alive.pop(first), self.now))
        elif value.producer in self.pending:
            if not any(self.holders[v] for v in self.graph.ops[value.producer].outputs):
                self._retire(value.producer)
        elif value.producer not in self.choice and not value.overwritten:
            self.held.append((value.buffer, self.never if self.graph.retained else self.now))
