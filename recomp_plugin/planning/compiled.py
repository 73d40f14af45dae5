"""Price a call of a compiled graph, which has a few variants in place of a free choice."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from recomp_plugin.planning.checkpoint import Row
from recomp_plugin.planning.graph import Layer, LayerPlan
from recomp_plugin.planning.trace import NEVER, Floats, TracedVariant


def variant_of(layer: Layer, choice: LayerPlan) -> TracedVariant:
    return layer.call.variants[layer.share(choice)]


def has_run(layer: Layer, choice: LayerPlan) -> bool:
    """False for a variant that no traced step has run."""
    return not layer.call.variants or variant_of(layer, choice).is_measured


def allocations(
    layer: Layer, choice: LayerPlan, deaths: Floats, resident: NDArray[np.bool_]
) -> tuple[list[Row], list[Row]]:
    """Buffers with a start and an end: those that it keeps for longer, and those that it makes."""
    call, variant = layer.call, variant_of(layer, choice)
    returned, back, end = call.operations[0].time, call.first_read(), call.saves[0].released
    held = [(b, deaths[b], end) for b in variant.given if deaths[b] < end and not resident[b]]
    made = [(variant.peaks[0], call.start, returned), *((b, returned, end) for b in variant.made)]
    return held, made + [(variant.peaks[1], back, end)] * (back < NEVER)


def saved_bytes(layer: Layer, choice: LayerPlan, sizes: Floats) -> int:
    """Its arguments aside."""
    return int(sizes[variant_of(layer, choice).made].sum())


def leaner_than(layer: Layer, choice: LayerPlan, sizes: Floats) -> list[LayerPlan]:
    """The variants that save less, from the richest down."""
    saved = {
        plan: saved_bytes(layer, plan, sizes) for plan in map(layer.compiled, layer.call.variants)
    }
    leaner = (plan for plan, size in saved.items() if size < saved[choice])
    return sorted(leaner, key=saved.__getitem__, reverse=True)
