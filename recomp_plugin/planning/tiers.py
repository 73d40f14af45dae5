"""The tiers: classes of spans whose ρ lie within a small factor of one another."""

from __future__ import annotations

from collections.abc import Iterable

from recomp_plugin.planning.graph import Graph
from recomp_plugin.planning.trace import Kind

# From the cheapest to the dearest.
TIERS = ELEMENTWISE, ATTENTION, MATMUL, FUSED, PINNED = (
    "elementwise", "attention", "matmul", "fused attention", "pinned",
)  # fmt: skip


def tier_of(kind: Kind, in_attention: bool) -> str:
    """The tier of one operator; ``in_attention`` if it is part of the unfused attention span."""
    if kind is Kind.FUSED_ATTENTION:
        return FUSED
    return ATTENTION if in_attention else MATMUL if kind is Kind.MATMUL else ELEMENTWISE


def dearest(tiers: Iterable[str]) -> str:
    return max(tiers, key=TIERS.index, default=ELEMENTWISE)


def tier_of_span(graph: Graph, ops: Iterable[int]) -> str:
    return dearest(tier_of(graph.ops[index].kind, index in graph.attention) for index in ops)
