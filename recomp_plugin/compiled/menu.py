"""The few choices that a compiled layer is offered, from the compiler's own to the leanest.

They are corners of the minimum cut, with costs as fused kernels have them: work within a kernel is
free, and a tensor costs its way to memory and back. Prices are fixed numbers and no timings, so a
second run makes the same graphs, and finds them in Inductor's cache.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from recomp_plugin.compiled.dataflow import OUTSIDE, Dataflow, Phase, Sizes
from recomp_plugin.config import Options
from recomp_plugin.planning.attention import find_attention
from recomp_plugin.planning.cut import RESOLUTION, Prices, cut, sweep, up_to
from recomp_plugin.planning.graph import Choice, Graph, Op, Val
from recomp_plugin.planning.trace import Kind
from recomp_plugin.policies import Drops

# Each entry that a plan uses is one more graph to compile.
_MOST_ENTRIES = 5
# Fused attention reaches about half of a matmul's speed.
_ATTENTION_SLOWNESS = 2


class Entry(NamedTuple):
    choice: Choice
    # What it keeps beyond the leanest.
    bytes: int
    # In the FLOPs of a matmul that takes as long.
    cost: int


class Menu(NamedTuple):
    entries: Sequence[Entry]
    # The entry that the policy asks for before any limit does.
    preferred: int


def menus(
    flow: Dataflow,
    sizes: Sizes,
    own: Choice,
    checkpointed: Container[int],
    options: Options,
    flops_per_byte: int,
) -> list[Menu]:
    """One for each layer. ``own`` is the compiler's choice, which in the ``checkpointed`` layers is
    the model's, and no entry."""
    members = defaultdict(list)
    for index, node in enumerate(flow.nodes):
        if node.layer != OUTSIDE and node.phase is not Phase.BACKWARD:
            members[node.layer].append(index)
    return [
        _Layer(flow, sizes, nodes, flops_per_byte).menu(
            None if layer in checkpointed else own, options
        )
        for layer, nodes in members.items()
    ]


class _Layer:
    """Nodes and values are numbered within it, so that identical layers are solved once."""

    def __init__(self, flow: Dataflow, sizes: Sizes, nodes: list[int], flops_per_byte: int) -> None:
        self._flow, self._sizes, self._nodes, self._rate = flow, sizes, nodes, flops_per_byte
        self._inside = set(nodes)
        calls = [flow.nodes[index] for index in nodes]
        values = list(dict.fromkeys(v for call in calls for v in (*call.reads, *call.makes)))
        self._graph = self._build(values)
        made = [flow.producers[value] in self._inside for value in values]
        weights = tuple(sizes.bytes[v] * own for v, own in zip(values, made, strict=True))
        # A kept value is read in backward, and may have to be written for that alone.
        passes = (2 - flow.is_written(value, [Phase.FORWARD]) for value in values)
        keeping = tuple(flops_per_byte * n * w for n, w in zip(passes, weights, strict=True))
        self._prices = Prices(self._graph, tuple(map(self._cost, nodes)), weights, keeping)
        flops = tuple(max(1, round(sizes.flops[index])) for index in nodes)
        self._by_flops = Prices(self._graph, flops, weights)

    def _build(self, values: list[int]) -> Graph:
        flow = self._flow
        number = {value: at for at, value in enumerate(values)}
        place = {index: at for at, index in enumerate(self._nodes)}

        def read_outside(value: int) -> set[Phase]:
            return {flow.nodes[i].phase for i in flow.readers[value] if i not in self._inside}

        ops = []
        for node in map(flow.nodes.__getitem__, self._nodes):
            leaves = any(v in flow.outputs or Phase.FORWARD in read_outside(v) for v in node.makes)
            reads, makes = (tuple(number[v] for v in each) for each in (node.reads, node.makes))
            pin = "" if node.can_replay and not leaves else "kept"
            ops.append(Op(node.operator, node.kind, reads, makes, pin=pin))
        saves = (v for v in values if v in flow.gradients or read_outside(v) - {Phase.FORWARD})
        # Weights look like other inputs here, but only a batched product can be attention's.
        factors = [op.inputs[: 1 if _is_plain_product(op) else None] for op in ops]
        span, scores = find_attention(
            [(op.kind, op.name, own, op.outputs) for op, own in zip(ops, factors, strict=True)],
            [math.prod(self._sizes.shapes[value]) for value in values],
            [False] * len(values),
        )
        return Graph(
            tuple(ops),
            tuple(Val(at, place.get(flow.producers[v], -1)) for at, v in enumerate(values)),
            tuple(number[value] for value in saves),
            attention=frozenset(index for index in span if not ops[index].pin),
            quadratic=scores,
        )

    def _cost(self, index: int) -> int:
        flow, node = self._flow, self._flow.nodes[index]
        written = (v for v in node.makes if flow.is_written(v, [Phase.EITHER, Phase.BACKWARD]))
        cost = 2 * self._rate * sum(self._sizes.bytes[value] for value in written)
        if node.phase is Phase.FORWARD:  # Other nodes run once in any case.
            slowness = _ATTENTION_SLOWNESS if node.kind is Kind.FUSED_ATTENTION else 1
            cost += round(slowness * self._sizes.flops[index])
        return max(1, cost)

    def menu(self, own: Choice | None, options: Options) -> Menu:
        graph, prices = self._graph, self._prices
        corners = sweep(prices, cut(prices, Fraction(0), graph.replayable))
        first = corners[0]
        if own is not None:
            first = frozenset(at for at, index in enumerate(self._nodes) if index in own)
        preferred = first if options.drops is Drops.NOTHING else corners[-1]
        if options.drops in (Drops.ATTENTION, Drops.CHEAP_SPANS):
            rho = options.max_rho * (options.drops is Drops.CHEAP_SPANS)
            preferred = graph.needed(up_to(self._by_flops, rho) | first)
        most = (1 - RESOLUTION) * prices.bytes(first)
        # Corners that free next to nothing more would only be more graphs.
        leaner = {prices.bytes(choice): choice for choice in (*corners, preferred)}
        sizes = sorted((size for size in leaner if size < most), reverse=True)
        chosen = [first, *map(leaner.__getitem__, sizes)]
        wanted = preferred if preferred in chosen else first
        chosen = _thinned(chosen, wanted, prices)
        entries = [
            Entry(
                frozenset(self._nodes[at] for at in choice),
                prices.bytes(choice) - prices.bytes(chosen[-1]),
                max(0, prices.cost(choice) - prices.cost(first)),
            )
            for choice in chosen
        ]
        return Menu(entries, chosen.index(wanted))


def _is_plain_product(op: Op) -> bool:
    return op.kind is Kind.MATMUL and not op.name.endswith("bmm")


def _thinned(choices: Iterable[Choice], wanted: Choice, prices: Prices) -> list[Choice]:
    """Leave out those that a mix of their two neighbours comes nearest to."""
    points = [(prices.bytes(choice), prices.cost(choice), choice) for choice in choices]

    def worth(at: int) -> int:
        (x0, y0, _), (x1, y1, _), (x2, y2, _) = points[at - 1 : at + 2]
        return (x0 - x1) * (y2 - y0) - (x0 - x2) * (y1 - y0)

    while inner := [at for at in range(1, len(points) - 1) if points[at][2] != wanted]:
        least = min(inner, key=worth)
        if len(points) <= _MOST_ENTRIES and worth(least) > 0:
            break
        del points[least]
    return [choice for _, _, choice in points]
