"""One layer call as a graph of operators and values, free of sizes and times.

Identical layers give equal graphs, so each is solved once. A ``Layer`` ties a graph to the
buffers, costs and times of one call in a trace.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recomp_plugin.planning.attention import find_attention
from recomp_plugin.planning.program import NARROW, REPLAY, SNAPSHOT_SHIFT, Program
from recomp_plugin.planning.trace import NEVER, Call, Floats, Kind, Origin, Trace

Ints = NDArray[np.intp]
# The operators that a plan replays in one layer. Their results are dropped; all else is kept.
Choice = frozenset[int]
NOTHING: Choice = frozenset()
LAYER_OUTPUT = "used outside the layer"


class Op(NamedTuple):
    name: str
    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scratch: tuple[int, ...] = ()
    # Why it is never replayed; empty if it can be.
    pin: str = ""
    in_place: bool = False
    reusable: bool = False
    generator_state: int = -1


class Val(NamedTuple):
    buffer: int
    producer: int = -1
    # Keeping an overwritten value means copying it, which only happens if it cannot be rebuilt.
    overwritten: bool = False
    # Among how many layers the cost of keeping it is split; 0 if it is in memory regardless.
    sharers: int = 1
    pin: str = ""
    # Read by more layers than the one that made it and the next, as an attention mask is.
    is_shared: bool = False


class Event(NamedTuple):
    """Backward reads, or lets go of, one saved tensor."""

    save: int
    is_release: bool


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    values: tuple[Val, ...]
    saves: tuple[int, ...]
    events: tuple[Event, ...] = ()
    retained: bool = False
    # The operators of the unfused attention span, and its s² floating-point values.
    attention: Choice = NOTHING
    quadratic: frozenset[int] = frozenset()

    @cached_property
    def _hash(self) -> int:
        return hash((self.ops, self.values, self.saves, self.events))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def replayable(self) -> Choice:
        return frozenset(index for index, op in enumerate(self.ops) if not op.pin)

    @cached_property
    def everything(self) -> Choice:
        """The choice that keeps nothing but the layer's inputs and what is pinned."""
        return self.needed(self.replayable)

    @cached_property
    def fused(self) -> Choice:
        return frozenset(i for i, op in enumerate(self.ops) if op.kind is Kind.FUSED_ATTENTION)

    @cached_property
    def wanted(self) -> frozenset[int]:
        """Saved values that may be dropped. Autograd must see an overwritten one as it now is."""
        return frozenset(v for v in self.saves if not self.values[v].overwritten)

    def needed(self, allowed: Choice) -> Choice:
        """The operators that run if every result of ``allowed`` is dropped."""
        found: set[int] = set()
        stack = list(self.wanted)
        while stack:
            producer = self.values[stack.pop()].producer
            if producer in allowed and producer not in found:
                found.add(producer)
                stack += self.ops[producer].inputs
        return frozenset(found)

    def kept(self, choice: Choice) -> set[int]:
        """The saved values and anchors that stay in memory under ``choice``."""
        used = self.wanted.union(*(self.ops[index].inputs for index in choice))
        return {value for value in used if self.values[value].producer not in choice}

    def running(self, choice: Choice) -> list[int]:
        """``choice`` less the unpacking of masks that are drawn again instead."""
        return [i for i in choice if not (self.ops[i].kind is Kind.WIDEN and i - 1 in choice)]


@dataclass
class Layer:
    """A graph as it occurred in one call."""

    call: Call
    graph: Graph
    buffers: Ints
    costs: Ints
    # Times of the graph's operators, then of its events, then "never".
    clock: Floats
    _programs: dict[tuple[Choice, int], Program] = field(default_factory=dict)

    def program(self, choice: Choice, default: int) -> Program:
        if (choice, default) not in self._programs:
            actions = [0] * len(self.call.path)
            for index in sorted(choice, reverse=True):
                op = self.graph.ops[index]
                copies = (self.graph.values[value] for value in op.inputs)
                mask = sum(1 << at for at, value in enumerate(copies) if value.overwritten)
                action = NARROW if op.kind is Kind.WIDEN else REPLAY | mask << SNAPSHOT_SHIFT
                actions[self.call.operations[index].position] = action
            hooked = [self.call.has_hooks] * (len(actions) + 1)
            for save, value in zip(self.call.saves, self.graph.saves, strict=True):
                hooked[save.position] |= self.graph.values[value].producer in choice
            program = Program(self.call.path, actions, default, hooked=hooked)
            self._programs[choice, default] = program
        return self._programs[choice, default]


def build_layers(trace: Trace) -> tuple[list[Layer], Floats]:
    """Return the layers, and each buffer's time of death under any plan.

    That is its natural death, or later if a layer saves it and can do nothing else.
    """
    pins = [_pins(trace, index) for index in range(len(trace.calls))]
    deaths = np.array([buffer.died for buffer in trace.buffers])
    for call, reasons in zip(trace.calls, pins, strict=True):
        pairs = zip(call.operations, reasons, strict=True)
        droppable = {version for op, pin in pairs if not pin for version in op.outputs}
        for save in call.saves:
            version = trace.versions[save.version]
            if save.version not in droppable or version.overwritten:
                deaths[version.buffer] = max(deaths[version.buffer], save.released)
    graphs: dict[Graph, Graph] = {}
    layers = [_layer(trace, call, pin, deaths) for call, pin in zip(trace.calls, pins, strict=True)]
    for layer in layers:
        if layer.graph not in graphs:
            graphs[layer.graph] = _with_attention(trace, layer)
        layer.graph = graphs[layer.graph]
    return layers, deaths


def _pins(trace: Trace, index: int) -> list[str]:
    """Why each operator of a call must not be replayed, now that the whole step is known."""
    pins, rebuildable = [], set()
    for op in trace.calls[index].operations:
        pin = op.pin
        for output in op.outputs:
            version = trace.versions[output]
            buffer = trace.buffers[version.buffer]
            if version.readers - {index} or buffer.origin in (Origin.STATIC, Origin.INPUT):
                pin = pin or LAYER_OUTPUT
            elif buffer.died > trace.turn and not version.overwritten:
                pin = pin or "still referenced when backward starts"
        if op.in_place and op.inputs[:1] and op.inputs[0] not in rebuildable:
            pin = pin or "written in place over a kept tensor"
        if not pin:
            rebuildable.update(op.outputs)
        pins.append(pin)
    return pins


def _layer(trace: Trace, call: Call, pins: list[str], deaths: Floats) -> Layer:
    buffers: dict[int, int] = {}
    versions: dict[int, int] = {}

    def local(table: dict[int, int], items: Iterable[int]) -> tuple[int, ...]:
        return tuple(table.setdefault(item, len(table)) for item in items)

    ops = tuple(
        Op(
            op.name,
            op.kind,
            local(versions, op.inputs),
            local(versions, op.outputs),
            local(buffers, op.scratch),
            pin,
            op.in_place,
            op.reusable,
            local(buffers, [op.generator_state])[0] if op.generator_state >= 0 else -1,
        )
        for op, pin in zip(call.operations, pins, strict=True)
    )
    saves = local(versions, (save.version for save in call.saves))
    events = _events(trace, call)
    last_read = max((time for time, event in events if not event.is_release), default=trace.turn)
    producers = {value: index for index, op in enumerate(ops) for value in op.outputs}

    values = []
    for index, value in versions.items():
        version = trace.versions[index]
        sharers = max(1, len(version.readers - {-1}))
        shared = sharers > 2
        resident = trace.buffers[version.buffer].origin in (Origin.STATIC, Origin.INPUT)
        if version.overwritten:
            sharers = 1
        elif resident or deaths[version.buffer] >= last_read:
            sharers = 0
        (buffer,) = local(buffers, [version.buffer])
        # Beyond a few, the exact count changes no decision and would only make graphs differ.
        sharers = min(sharers, 8)
        values.append(
            Val(buffer, producers.get(value, -1), version.overwritten, sharers, version.pin, shared)
        )

    graph = Graph(ops, tuple(values), saves, tuple(e for _, e in events), trace.retains_graph)
    clock = [*(op.time for op in call.operations), *(time for time, _ in events), NEVER]
    costs = np.array([op.cost for op in call.operations], dtype=np.intp)
    return Layer(call, graph, np.array(list(buffers), dtype=np.intp), costs, np.array(clock))


def _events(trace: Trace, call: Call) -> list[tuple[float, Event]]:
    events = [
        (time, Event(i, False)) for i, save in enumerate(call.saves) for time in save.unpacked
    ]
    releases = [save.released for save in call.saves]
    if trace.retains_graph and events:
        # Nothing is released, but a layer's rebuilds are let go when another layer's begin.
        last = max(events)[0]
        later = (t for other in trace.calls for s in other.saves for t in s.unpacked if t > last)
        releases = [min(later, default=trace.end)] * len(releases)
    events += [(time, Event(i, True)) for i, time in enumerate(releases) if time < NEVER]
    return sorted(events)


def _with_attention(trace: Trace, layer: Layer) -> Graph:
    graph = layer.graph
    buffers = [trace.buffers[layer.buffers[value.buffer]] for value in graph.values]
    span, values = find_attention(
        [(op.kind, op.name, op.inputs, op.outputs) for op in graph.ops],
        [math.prod(buffer.shape) for buffer in buffers],
        [buffer.origin is Origin.STATIC for buffer in buffers],
    )
    packed = {op.inputs[0] for op in graph.ops if op.kind is Kind.WIDEN}
    quadratic = frozenset(v for v in values if buffers[v].is_float and v not in packed)
    return replace(graph, attention=span & graph.replayable, quadratic=quadratic)
