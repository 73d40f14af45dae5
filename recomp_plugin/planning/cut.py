"""Choose what to replay in one layer, with a minimum cut.

Invariant: for a threshold ρ, ``cut`` minimises ``cost(replayed operators) + ρ · bytes(kept)``
exactly, chains and anchors included. Choices are nested as ρ grows, so ``sweep`` finds every corner
of the frontier by bisection (Eisner and Severance, 1976). Between two corners the best choice is a
knapsack, which is left to mixing corners across layers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import networkx as nx

from recomp_plugin.planning.graph import NOTHING, Choice, Graph

# Corners closer than this share of a layer's bytes are not worth a solve or a place in the search.
RESOLUTION = 0.02
# A weight so high that the cut keeps an s² value only if it cannot be rebuilt at all.
_QUADRATIC_WEIGHT = 10**9


@dataclass(frozen=True)
class Prices:
    """A graph with a cost for each operator and a weight in bytes for each value."""

    graph: Graph
    costs: tuple[int, ...]
    weights: tuple[int, ...]
    # For each value, the cost of keeping it, where kernels are fused; else empty.
    keeping: tuple[int, ...] = ()

    def cost(self, choice: Choice) -> int:
        kept = sum(self.keeping[value] for value in self.graph.kept(choice)) if self.keeping else 0
        return kept + sum(self.costs[index] for index in choice)

    def bytes(self, choice: Choice) -> int:
        return sum(self.weights[value] for value in self.graph.kept(choice))


@lru_cache(maxsize=256)
def cut(prices: Prices, rho: Fraction | None, allowed: Choice, given: Choice = NOTHING) -> Choice:
    """The best choice between ``given`` and ``allowed``; ties keep the tensor.

    With no ``rho``, the fewest bytes are kept, whatever the cost.
    """
    graph = prices.graph
    if rho is None:
        rho = Fraction(sum(prices.costs) + sum(prices.keeping) + 1)
    free = graph.needed(allowed) - given
    if not free:
        return given
    # Edges point against the data's flow, and an edge with no capacity cannot be cut.
    network = nx.DiGraph()
    network.add_nodes_from(("backward", "keep"))
    demanded = graph.kept(given)
    for value in demanded.union(*(graph.ops[index].inputs for index in free)):
        producer = graph.values[value].producer
        if producer in given or (producer not in free and value in demanded):
            continue
        if value in demanded:
            network.add_edge("backward", value)
        capacity = prices.weights[value] * rho.numerator
        capacity += prices.keeping[value] * rho.denominator if prices.keeping else 0
        if not graph.values[value].overwritten or producer not in graph.replayable:
            network.add_edge(value, ~producer if producer in free else "keep", capacity=capacity)
        else:
            network.add_edge(value, ~producer if producer in free else "keep")
    for index in free:
        network.add_edge(~index, "keep", capacity=prices.costs[index] * rho.denominator)
        inputs = (value for value in graph.ops[index].inputs if value in network)
        network.add_edges_from((~index, value) for value in inputs)
    # networkx makes the sink's side as small as it can, so solve the mirror image.
    flow = nx.algorithms.flow.boykov_kolmogorov
    _, (_, replayed) = nx.minimum_cut(
        network.reverse(copy=False), "keep", "backward", flow_func=flow
    )
    return given | {~node for node in replayed if isinstance(node, int) and node < 0}


def attention_span(prices: Prices) -> Choice:
    """The unfused attention span, judged as a whole: no s² float value stays."""
    graph = prices.graph
    if not graph.attention:
        return NOTHING
    pairs = enumerate(prices.weights)
    weights = tuple(w * _QUADRATIC_WEIGHT if v in graph.quadratic else w for v, w in pairs)
    # At ρ = 1 nothing else pays, so the span is dropped as cheaply as it can be.
    return cut(replace(prices, weights=weights), Fraction(1), graph.attention)


def up_to(prices: Prices, rho: float) -> Choice:
    """The attention span and every other span up to ``rho``, fused attention aside."""
    threshold = None if math.isinf(rho) else Fraction(rho).limit_denominator(1000)
    allowed = prices.graph.replayable - prices.graph.fused
    return cut(prices, threshold, allowed, attention_span(prices))


@lru_cache(maxsize=64)
def sweep(
    prices: Prices, given: Choice = NOTHING, resolution: float = RESOLUTION
) -> tuple[Choice, ...]:
    """The frontier's corners, from ``given`` to the fewest bytes, in order of ρ."""
    leanest = cut(prices, None, prices.graph.replayable, given)
    corners, pending = [given], [leanest] if leanest != given else []
    close_enough = resolution * prices.bytes(NOTHING)
    while pending:
        low, high = corners[-1], pending[-1]
        freed = prices.bytes(low) - prices.bytes(high)
        middle = low
        if freed > close_enough:
            middle = cut(prices, Fraction(prices.cost(high) - prices.cost(low), freed), high, low)
        if middle in (low, high):
            corners.append(pending.pop())
        else:
            pending.append(middle)
    return tuple(corners)
