"""Cut a plan into spans whose bytes and FLOPs add up to the plan's.

A span's bytes are marginal: what dropping it frees once the spans before it are dropped, net of
any anchors that it needs. Marginal figures telescope, so the sums are exact.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import networkx as nx

from recomp_plugin.planning.graph import LAYER_OUTPUT, NOTHING, Choice, Graph, Layer
from recomp_plugin.planning.planner import Decision
from recomp_plugin.planning.trace import Kind

ELEMENTWISE, ATTENTION, MATMUL, FUSED, PINNED = (
    "elementwise", "attention", "matmul", "fused attention", "pinned",
)  # fmt: skip
DROP, NARROW, KEEP = "drop", "narrow", "keep"


@dataclass(frozen=True)
class Span:
    tier: str
    operators: tuple[str, ...]
    bytes: int
    flops: int
    decision: str
    reason: str

    @property
    def rho(self) -> float | None:
        return self.flops / self.bytes if self.bytes > 0 and self.tier != PINNED else None


def layer_spans(decision: Decision) -> list[tuple[Span, ...]]:
    """The spans of each layer call, dropped ones first."""
    counted: set[int] = set()
    known: dict[object, tuple[list[Span], Choice]] = {}
    result = []
    for layer, choice in zip(decision.planner.layers, decision.choices, strict=True):
        key = layer.graph, choice, decision.costs.sizes[layer.buffers].tobytes()
        if key not in known:
            known[key] = _droppable(decision, layer, choice)
        spans, leanest = known[key]
        result.append((*spans, *_pinned(decision, layer, leanest, counted)))
    return result


def _droppable(decision: Decision, layer: Layer, choice: Choice) -> tuple[list[Span], Choice]:
    graph, planner = layer.graph, decision.planner
    prices = planner.prices(layer, decision.costs.flops, decision.costs.sizes)
    corners = planner.corners(layer)

    def span(before: Choice, after: Choice) -> Span:
        ops = sorted(graph.running(after - before))
        flops = prices.cost(frozenset(graph.running(after))) - prices.cost(
            frozenset(graph.running(before))
        )
        freed = prices.bytes(before) - prices.bytes(after)
        kinds = {graph.ops[index].kind for index in ops}
        tier = ELEMENTWISE
        if Kind.FUSED_ATTENTION in kinds:
            tier = FUSED
        elif any(graph.ops[i].kind is Kind.MATMUL and i not in graph.attention for i in ops):
            tier = MATMUL
        elif graph.attention.intersection(ops):
            tier = ATTENTION
        narrowed = Kind.WIDEN in kinds and all(
            graph.ops[i].name in ("unpack_mask", "div_") for i in ops
        )
        verdict = KEEP if not after <= choice else NARROW if narrowed else DROP
        reason = _reason(decision, tier, verdict, flops / max(freed, 1))
        return Span(tier, tuple(graph.ops[i].name for i in ops), freed, flops, verdict, reason)

    spans: list[Span] = []
    dropped = [graph.needed(choice & corner) for corner in corners] + [choice]
    for start, stages in ((NOTHING, dropped), (choice, [choice | corner for corner in corners])):
        marks = [start]
        for stage in _one_span_at_a_time(graph, start, stages):
            if prices.bytes(stage) < prices.bytes(marks[-1]):
                marks.append(stage)
        if start is NOTHING and choice and marks[-1] != choice:
            marks[max(1, len(marks) - 1) :] = [choice]  # The rest frees nothing by itself.
        spans += map(span, marks, marks[1:])
    return spans, marks[-1]


def _one_span_at_a_time(graph: Graph, start: Choice, stages: Sequence[Choice]) -> Iterator[Choice]:
    """Grow ``start`` through ``stages``, by one connected group of operators at a time."""
    for stage in stages:
        added = stage - start
        links = nx.Graph()
        links.add_nodes_from(added)
        nx.add_path(links, sorted(added & graph.attention))
        for index in added:
            sources = (graph.values[value].producer for value in graph.ops[index].inputs)
            links.add_edges_from((index, source) for source in sources if source in added)
        for group in sorted(nx.connected_components(links), key=min):
            start |= group
            yield start


def _reason(decision: Decision, tier: str, verdict: str, rho: float) -> str:
    options = decision.planner.options
    if verdict == KEEP and tier == FUSED:
        return "fused attention, skipped"
    if options.policy != "selective":
        return f"policy={options.policy}"
    if verdict == NARROW:
        return "mask kept as bits"
    if options.has_budget:
        return "fits as it is" if verdict == KEEP else "needed to fit"
    if verdict == KEEP:
        return "over max_rho"
    if tier == ATTENTION:
        return "the s² span"
    return "within max_rho" if rho <= options.max_rho else "device too small"


def _pinned(decision: Decision, layer: Layer, leanest: Choice, counted: set[int]) -> Iterator[Span]:
    """What stays even at the leanest, grouped by why."""
    graph, timeline = layer.graph, decision.planner.timeline
    sizes: Counter[tuple[str, str]] = Counter()
    for index in sorted(graph.kept(leanest) | (set(graph.saves) - graph.wanted)):
        value = graph.values[index]
        buffer = int(layer.buffers[value.buffer])
        copied = value.overwritten and index not in graph.saves
        if not copied and (timeline.is_resident[buffer] or buffer in counted or value.is_shared):
            continue
        counted.add(buffer)
        op = graph.ops[value.producer] if value.producer >= 0 else None
        why = value.pin or (op.pin if op else "layer input") or "anchor"
        if value.overwritten:
            why = value.pin or "overwritten after it was read"
        elif op and op.kind is Kind.FUSED_ATTENTION and why != LAYER_OUTPUT:
            why = "fused attention, skipped"
        sizes[why, op.name if op and op.pin else ""] += int(decision.costs.sizes[buffer])
    for (why, name), size in sizes.items():
        if size:
            yield Span(PINNED, (name,) if name else (), size, 0, KEEP, why)
