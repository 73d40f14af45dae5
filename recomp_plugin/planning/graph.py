"""One layer call as a graph of operators and values, free of sizes and times.

Invariant: identical layers give equal graphs, so each is solved once. A ``Layer`` ties a graph to
the buffers, costs and times of one call in a trace.

A value that can wait in another form, as a mask can as bits, is two values joined by the step that
restores it. The cut then weighs keeping it, storing it and recomputing it with no special case.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recomp_plugin.planning.attention import find_attention
from recomp_plugin.planning.placement import KEEP, RECOMPUTE, Placement
from recomp_plugin.planning.program import CHECKPOINTED, Action, LayerProgram
from recomp_plugin.planning.trace import NEVER, Floats, Kind, Origin, Trace, TracedCall

Ints = NDArray[np.intp]
# The operators that a plan replays in one layer. Their results are dropped; all else is kept.
Choice = frozenset[int]
NOTHING: Choice = frozenset()


@dataclass(frozen=True)
class Checkpoint:
    """No operator is recorded, and the whole layer runs again under torch's checkpoint."""


@dataclass(frozen=True)
class Compiled:
    """The variant of a compiled graph that keeps this share of what it could drop."""

    share: float


# What a plan does with one layer call. Only ``NOTHING`` is false.
LayerPlan = Choice | Checkpoint | Compiled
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
    placement: Placement = RECOMPUTE
    # Whether it is a cast that repeats the one that made its input; and whether its result is then
    # given that one's memory, and not a copy.
    repeats: bool = False
    shares: bool = False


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


class Use(enum.IntEnum):
    READ = 0
    # Its node has done with it.
    DONE = 1
    RELEASE = 2


class Event(NamedTuple):
    """What backward does with one saved tensor."""

    save: int
    use: Use


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    values: tuple[Val, ...]
    saves: tuple[int, ...]
    # For each save, its autograd node, counted within the layer.
    nodes: tuple[int, ...] = ()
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

    def without_sharing(self, choice: Choice) -> tuple[Graph, Choice]:
        """The same with each value that shares another's memory replaced by that one."""
        sharing = {i for i in choice if self.ops[i].shares}
        first = {self.ops[i].outputs[0]: self.ops[i].inputs[0] for i in sharing}
        if not first:
            return self, choice
        shared, ops = {*first, *first.values()}, []
        for op in self.ops:
            if not shared.isdisjoint(op.inputs):
                op = op._replace(inputs=tuple(first.get(value, value) for value in op.inputs))
                op = op._replace(in_place=False, reusable=False) if op.inputs[0] in shared else op
            ops.append(op)
        saves = tuple(first.get(value, value) for value in self.saves)
        return replace(self, ops=tuple(ops), saves=saves), choice - sharing

    def without_stored_forms(self, choice: Choice) -> tuple[Graph, Choice]:
        """The same with no stored form of what a replay makes whole, as dropout does its mask."""
        idle = {i + 1 for i in choice if i + 1 < len(self.ops)}
        idle = {i for i in idle if self.ops[i].placement is not RECOMPUTE}
        ops, values = list(self.ops), list(self.values)
        for index in idle:
            (stored,), (whole,) = ops[index].inputs, ops[index].outputs
            if index in choice:
                maker = ops[index - 1]
                ops[index - 1] = maker._replace(outputs=(*maker.outputs[:-1], whole))
                values[whole] = values[whole]._replace(producer=index - 1)
                ops[index] = ops[index]._replace(inputs=(), outputs=())
            else:
                values[stored] = values[stored]._replace(buffer=values[whole].buffer)
        graph = replace(self, ops=tuple(ops), values=tuple(values)) if idle else self
        return graph, choice - idle

    def running(self, choice: LayerPlan) -> list[int]:
        """``choice`` less the restoring of values that are recomputed instead of stored."""
        if not isinstance(choice, frozenset):
            return [i for i, op in enumerate(self.ops) if op.placement is RECOMPUTE]
        return [i for i in choice if self.ops[i].placement is RECOMPUTE or i - 1 not in choice]


@dataclass
class Layer:
    """A graph as it occurred in one call."""

    call: TracedCall
    graph: Graph
    buffers: Ints
    costs: Ints
    # Times of the graph's operators, then of its events, then "never".
    clock: Floats
    # Shared among the calls that run alike.
    programs: dict[tuple[Choice, Action | None], LayerProgram] = field(default_factory=dict)

    @property
    def everything(self) -> LayerPlan:
        """What it does in a step with no plan."""
        if self.call.variants:
            return self.compiled(0.0)
        return Checkpoint() if self.call.needs_checkpoint else self.graph.everything

    def compiled(self, share: float) -> LayerPlan:
        """For a compiled graph: the variant of this share, or else the next leaner."""
        shares = self.call.variants
        if share not in shares:
            share = max((own for own in shares if 0 <= own <= share), default=min(map(abs, shares)))
        return NOTHING if share == 1 else Compiled(share)

    def share(self, choice: LayerPlan) -> float:
        """For a compiled graph, the key of the variant that comes nearest to ``choice``."""
        found = self.compiled(choice.share if isinstance(choice, Compiled) else float(not choice))
        return found.share if isinstance(found, Compiled) else 1.0

    def replayed(self, choice: LayerPlan) -> Ints:
        """The entries of the trace's costs that backward pays for again."""
        if self.call.variants:
            return np.array([self.call.variants[self.share(choice)].cost] * bool(choice), np.intp)
        return self.costs[self.graph.running(choice)]

    def program(self, choice: LayerPlan, default: Action | None) -> LayerProgram:
        if self.call.variants:
            return LayerProgram(default=default, share=self.share(choice))
        if not isinstance(choice, frozenset):
            return CHECKPOINTED
        if (choice, default) not in self.programs:
            graph, call = self.graph, self.call
            actions: list[Action | None] = [None] * len(call.path)
            for index in graph.running(choice):
                op = graph.ops[index]
                copies = sum(
                    1 << at for at, v in enumerate(op.inputs) if graph.values[v].overwritten
                )
                actions[call.operations[index].position] = Action(op.placement, copies)
                if op.repeats and (first := graph.values[op.inputs[0]].producer) not in choice:
                    actions[call.operations[first].position] = Action(KEEP)
            hooked = [call.has_hooks] * (len(actions) + 1)
            for save, value in zip(call.saves, graph.saves, strict=True):
                hooked[save.position] |= graph.values[value].producer in choice
            self.programs[choice, default] = LayerProgram(
                call.path, actions, default, hooked=hooked
            )
        return self.programs[choice, default]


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
    alike: dict[Hashable, Layer] = {}
    layers = [_layer(trace, call, pin, deaths) for call, pin in zip(trace.calls, pins, strict=True)]
    for layer in layers:
        if layer.graph not in graphs:
            graphs[layer.graph] = _with_attention(trace, layer)
        layer.graph, call = graphs[layer.graph], layer.call
        positions = (item.position for items in (call.operations, call.saves) for item in items)
        course = layer.graph, call.has_hooks, *call.path, *positions
        layer.programs = alike.setdefault(course, layer).programs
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
            elif buffer.on_side_stream:
                pin = pin or "used on a side stream"
            elif buffer.died > trace.backward_start and not version.overwritten:
                pin = pin or "still referenced when backward starts"
        if op.in_place and op.inputs[:1] and op.inputs[0] not in rebuildable:
            pin = pin or "written in place over a kept tensor"
        if not pin:
            rebuildable.update(op.outputs)
        pins.append(pin)
    return pins


def _layer(trace: Trace, call: TracedCall, pins: list[str], deaths: Floats) -> Layer:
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
            op.placement,
            op.repeats,
            op.repeats and not call.has_functions,
        )
        for op, pin in zip(call.operations, pins, strict=True)
    )
    saves = local(versions, (save.version for save in call.saves))
    events = _events(trace, call)
    reads = (time for time, event in events if event.use is Use.READ)
    last_read = max(reads, default=trace.backward_start)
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

    nodes = local({}, (save.node for save in call.saves))
    graph = Graph(
        ops, tuple(values), saves, nodes, tuple(e for _, e in events), trace.retains_graph
    )
    clock = [*(op.time for op in call.operations), *(time for time, _ in events), NEVER]
    costs = np.array([op.cost for op in call.operations], dtype=np.intp)
    return Layer(call, graph, np.array(list(buffers), dtype=np.intp), costs, np.array(clock))


def _events(trace: Trace, call: TracedCall) -> list[tuple[float, Event]]:
    events = [
        (time, Event(i, Use.READ)) for i, save in enumerate(call.saves) for time in save.unpacked
    ]
    releases = [save.released for save in call.saves]
    if trace.retains_graph and events:
        # Nothing is released, but a layer's rebuilds are let go when another layer's begin.
        last = max(events)[0]
        later = (t for other in trace.calls for s in other.saves for t in s.unpacked if t > last)
        releases = [min(later, default=trace.end) - 0.5] * len(releases)
    events += [(time, Event(i, Use.RELEASE)) for i, time in enumerate(releases) if time < NEVER]
    events += [
        (s.used, Event(i, Use.DONE)) for i, s in enumerate(call.saves) if s.used < s.released
    ]
    return sorted(events)


def _with_attention(trace: Trace, layer: Layer) -> Graph:
    graph = layer.graph
    buffers = [trace.buffers[layer.buffers[value.buffer]] for value in graph.values]
    span, values = find_attention(
        [(op.kind, op.name, op.inputs, op.outputs) for op in graph.ops],
        [math.prod(buffer.shape) for buffer in buffers],
        [buffer.origin is Origin.STATIC for buffer in buffers],
    )
    stored = {op.inputs[0] for op in graph.ops if op.placement is not RECOMPUTE}
    quadratic = frozenset(v for v in values if buffers[v].is_float and v not in stored)
    return replace(graph, attention=span & graph.replayable, quadratic=quadratic)
