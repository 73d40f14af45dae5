"""A compiled graph's forward and backward as plain data, and the memory that a choice takes.

A value is a storage, whatever views there are of it. A choice is the set of forward nodes that
backward runs again.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recomp_plugin.planning.trace import Kind

OUTSIDE = -1


class Phase(enum.Enum):
    FORWARD = enum.auto()
    # Only backward reads its results, but it needs no gradient, so forward could run it.
    EITHER = enum.auto()
    BACKWARD = enum.auto()


class Node(NamedTuple):
    operator: str
    kind: Kind
    phase: Phase
    # The number of its layer within the graph, or ``OUTSIDE``.
    layer: int
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    # Whether the backend joins it with its neighbours into one kernel.
    fuses: bool
    can_replay: bool
    # Whether a replay needs the generator's state.
    draws: bool


class Sizes(NamedTuple):
    """At one shape: by value, and by node."""

    shapes: Sequence[tuple[int, ...]]
    bytes: Sequence[int]
    flops: Sequence[float]


class Course(NamedTuple):
    """What a choice comes to."""

    kept: set[int]
    replayed: set[int]
    # The most by which the level rises above where it was when each pass began.
    forward_peak: int
    backward_peak: int


@dataclass
class Dataflow:
    nodes: list[Node]
    # By value; -1 for an input of the graph.
    producers: list[int]
    outputs: set[int]
    gradients: set[int]
    # The inputs that only backward has.
    tangents: set[int]

    @cached_property
    def readers(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.producers]
        for index, node in enumerate(self.nodes):
            for value in node.reads:
                found[value].append(index)
        return found

    @cached_property
    def _backward(self) -> list[int]:
        return [i for i, node in enumerate(self.nodes) if node.phase is Phase.BACKWARD]

    def is_written(self, value: int, phases: Container[Phase]) -> bool:
        """Whether a pass made of these phases has to put ``value`` in memory."""
        producer = self.producers[value]
        readers = (self.nodes[index] for index in self.readers[value])
        if producer < 0 or not self.nodes[producer].fuses:
            return True
        return any(not node.fuses and node.phase in phases for node in readers)

    def course(self, choice: Container[int], sizes: Sizes) -> Course:
        backward = {*self._backward}
        wanted = [value for index in self._backward for value in self.nodes[index].makes]
        order, read = self._needed(
            [*wanted, *self.gradients], lambda i: i in backward or i in choice
        )
        kept = read - self.tangents
        made = {value for value in kept if self.producers[value] >= 0}
        forward, _ = self._needed([*self.outputs, *made], lambda _: True)
        return Course(
            kept,
            set(order) - backward,
            self._peak(sorted(forward), (), self.outputs | made, sizes.bytes),
            self._peak(order, made - self.outputs, self.gradients, sizes.bytes),
        )

    def _needed(
        self, values: Iterable[int], runs: Callable[[int], bool]
    ) -> tuple[list[int], set[int]]:
        """The nodes that give ``values``, each as late as it can run; and what else they read."""
        order: list[int] = []
        seen: set[int] = set()
        read: set[int] = set()
        for wanted in values:
            found, stack = [], [wanted]
            while stack:
                producer = self.producers[value := stack.pop()]
                if producer < 0 or not runs(producer):
                    read.add(value)
                elif producer not in seen:
                    seen.add(producer)
                    found.append(producer)
                    stack += self.nodes[producer].reads
            order += sorted(found)
        return order, read

    def _peak(
        self, order: Sequence[int], given: Collection[int], results: set[int], sizes: Sequence[int]
    ) -> int:
        """``given`` values are there at the start, and go when they have been read."""
        nodes = [self.nodes[index] for index in order]
        written = results.union(*(node.reads for node in nodes if not node.fuses))
        # A value that stays within a kernel stands for those that it is worked out from.
        sources: dict[int, set[int]] = {}
        born, last = dict.fromkeys(given, -1), {}
        for time, node in enumerate(nodes):
            reads = set().union(*(sources.get(value, (value,)) for value in node.reads))
            largest = max((sizes[value] for value in node.reads), default=0)
            reduces = all(4 * sizes[value] < largest for value in node.makes)
            if node.fuses and not reduces and written.isdisjoint(node.makes):
                sources.update(dict.fromkeys(node.makes, reads))
            else:
                born.update(dict.fromkeys(node.makes, time))
                last.update(dict.fromkeys((*reads, *node.makes), time))
        changes = np.zeros(len(nodes) + 1)
        for value, time in born.items():
            changes[max(0, time)] += sizes[value] * (time >= 0)
            changes[last.get(value, -1) + 1] -= sizes[value] * (value not in results)
        return int(max(0, changes.cumsum().max()))
