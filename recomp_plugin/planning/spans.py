"""Cut a plan into spans whose bytes and FLOPs add up to the plan's.

A span's bytes are marginal: what dropping it frees once the spans before it are dropped, net of
any anchors that it needs. Marginal figures telescope, so the sums are exact.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import networkx as nx

from recomp_plugin.planning.compiled import saved_bytes, variant_of
from recomp_plugin.planning.graph import (
    LAYER_OUTPUT,
    NOTHING,
    Checkpoint,
    Choice,
    Graph,
    Layer,
    LayerPlan,
)
from recomp_plugin.planning.placement import KEEP, OFFLOAD, RECOMPUTE, Placement
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.tiers import ATTENTION, FUSED, PINNED, tier_of_span
from recomp_plugin.planning.trace import Kind


@dataclass(frozen=True)
class Span:
    tier: str
    operators: tuple[str, ...]
    bytes: int
    flops: int
    decision: str
    reason: str
    # Within the layer, in the order of forward.
    modules: tuple[str, ...] = ()

    @property
    def rho(self) -> float | None:
        is_priced = self.bytes > 0 and self.tier != PINNED and self.decision != OFFLOAD.name
        return self.flops / self.bytes if is_priced else None


def layer_spans(prediction: Prediction) -> list[tuple[Span, ...]]:
    """The spans of each layer call, dropped ones first."""
    counted: set[int] = set()
    known: dict[object, tuple[list[Span], Choice]] = {}
    result = []
    layers = prediction.planner.layers, prediction.choices, prediction.offloaded_bytes
    for layer, choice, offloaded in zip(*layers, strict=True):
        if layer.call.variants:
            result.append(tuple(_with_offload(_compiled(prediction, layer, choice), offloaded)))
            continue
        if not isinstance(choice, frozenset):
            result.append(_checkpointed(prediction, layer))
            continue
        key = layer.graph, choice, prediction.costs.sizes[layer.buffers].tobytes()
        if key not in known:
            known[key] = _droppable(prediction, layer, choice)
        spans, leanest = known[key]
        spans = [*spans, *_pinned(prediction, layer, leanest, counted)]
        result.append(tuple(_with_offload(spans, offloaded)))
    return result


def _compiled(prediction: Prediction, layer: Layer, choice: LayerPlan) -> list[Span]:
    """What the variant drops, what the leanest would drop beyond that, and the rest."""
    sizes, flops, spans = prediction.costs.sizes, prediction.costs.flops, []
    for before, after, placement in (
        (NOTHING, choice, RECOMPUTE),
        (choice, layer.everything, KEEP),
    ):
        size = saved_bytes(layer, before, sizes) - saved_bytes(layer, after, sizes)
        added = int(flops[layer.replayed(after)].sum() - flops[layer.replayed(before)].sum())
        tier = variant_of(layer, after).tier
        reason = _reason(prediction, tier if placement is RECOMPUTE else "", placement, 0)
        spans += [Span(tier, ("compiled",), size, added, placement.name, reason)] * (
            before != after
        )
    rest = saved_bytes(layer, layer.everything, sizes)
    return spans + [Span(PINNED, (), rest, 0, KEEP.name, "cannot be replayed")] * (rest > 0)


def _checkpointed(prediction: Prediction, layer: Layer) -> tuple[Span, ...]:
    graph, costs = layer.graph, prediction.costs
    made = {graph.values[v].buffer for v in graph.saves if graph.values[v].producer >= 0}
    size = int(costs.sizes[layer.buffers[list(made)]].sum())
    ops = graph.running(Checkpoint())
    flops, why = int(costs.flops[layer.costs[ops]].sum()), "the model's own checkpointing"
    return (Span(tier_of_span(graph, ops), (), size, flops, RECOMPUTE.name, why),)


def _with_offload(spans: list[Span], size: int) -> list[Span]:
    """``size`` bytes of what is kept go away. They are booked to the dearest spans."""
    found = []
    for span in reversed(spans):
        moved = min(size, span.bytes) if span.decision == KEEP.name else 0
        if moved > 0:
            size -= moved
            found.append(replace(span, bytes=moved, flops=0, decision=OFFLOAD.name))
            span = replace(
                span, bytes=span.bytes - moved, flops=span.flops - span.flops * moved // span.bytes
            )
        if span.bytes or moved <= 0:
            found.append(span)
    return found[::-1]


def _droppable(prediction: Prediction, layer: Layer, choice: Choice) -> tuple[list[Span], Choice]:
    graph, planner = layer.graph, prediction.planner
    prices = planner.prices(layer, prediction.costs.flops, prediction.costs.sizes)
    corners = planner.corners(layer)

    def span(before: Choice, after: Choice) -> Span:
        ops = sorted(graph.running(after - before))
        flops = prices.cost(frozenset(graph.running(after))) - prices.cost(
            frozenset(graph.running(before))
        )
        freed = prices.bytes(before) - prices.bytes(after)
        tier = tier_of_span(graph, ops)
        placement = _placement(graph, ops) if after <= choice else KEEP
        reason = placement.reason or _reason(prediction, tier, placement, flops / max(freed, 1))
        names = tuple(graph.ops[i].name for i in ops)
        return Span(tier, names, freed, flops, placement.name, reason, _modules(layer, ops))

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


def _modules(layer: Layer, ops: Sequence[int]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(layer.call.operations[index].module for index in ops))


def _placement(graph: Graph, ops: Sequence[int]) -> Placement:
    """A span is stored if all that it runs, beside restoring, is in place on what was restored."""
    placements = {graph.ops[index].placement for index in ops if not graph.ops[index].in_place}
    return placements.pop() if len(placements) == 1 else RECOMPUTE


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


def _reason(prediction: Prediction, tier: str, placement: Placement, rho: float) -> str:
    options = prediction.planner.options
    if placement is KEEP and tier == FUSED:
        return "flash attention saves little"
    if not options.rules.searches:
        return f"policy={options.policy}"
    if options.has_budget:
        return "fits as it is" if placement is KEEP else "needed to fit"
    if placement is KEEP:
        return "over max_rho"
    if tier == ATTENTION:
        return "attention scores"
    return "within max_rho" if rho <= options.max_rho else "device too small"


def _pinned(
    prediction: Prediction, layer: Layer, leanest: Choice, counted: set[int]
) -> Iterator[Span]:
    """What stays even at the leanest, grouped by why."""
    graph, timeline = layer.graph, prediction.planner.timeline
    sizes: Counter[tuple[str, str]] = Counter()
    makers: dict[tuple[str, str], list[int]] = {}
    for index in sorted(graph.kept(leanest) | (set(graph.saves) - graph.wanted)):
        value = graph.values[index]
        buffer = int(layer.buffers[value.buffer])
        copied = value.overwritten and index not in graph.saves
        if not copied and (timeline.is_resident[buffer] or buffer in counted or value.is_shared):
            continue
        counted.add(buffer)
        op = graph.ops[value.producer] if value.producer >= 0 else None
        why = value.pin or (op.pin if op else "layer input") or "needed to recompute"
        if value.overwritten:
            why = value.pin or "overwritten after it was read"
        elif op and op.kind is Kind.FUSED_ATTENTION and why != LAYER_OUTPUT:
            why = "flash attention saves little"
        key = why, op.name if op and op.pin else ""
        sizes[key] += int(prediction.costs.sizes[buffer])
        makers.setdefault(key, []).extend([value.producer] * (op is not None))
    for (why, name), size in sizes.items():
        if size:
            modules = _modules(layer, makers[why, name])
            yield Span(PINNED, (name,) if name else (), size, 0, KEEP.name, why, modules)
