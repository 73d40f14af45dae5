"""Turn a traced plan into the numbers that ``plots`` draws."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from recomp_plugin.planning.graph import NOTHING, Layer, LayerPlan
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.tiers import dearest, tier_of_span
from recomp_plugin.planning.timeline import MemoryLimits, Profile
from recomp_plugin.policies import POLICIES
from recomp_plugin.report.plots import Curve, Frontier, MemoryCurves, Point

# Rising thresholds of ρ. A tier's spans lie within a factor of a few of one another.
_THRESHOLDS = (0, *(2.0**power for power in range(-1, 18)), float("inf"))
_CURVE_POINTS = 1500


def frontier(prediction: Prediction, static: int = 0, budget: int | None = None) -> Frontier:
    """Peaks include ``static`` bytes, as ``budget`` does."""

    def point(plan: Prediction, label: str) -> Point:
        return Point(static + plan.profile.activation_peak, plan.overhead_flops_pct, label)

    points: list[Point] = []
    for plan, tier in _descent(prediction):
        if not points or point(plan, tier).peak_bytes < 0.999 * points[-1].peak_bytes:
            points.append(point(plan, tier))
    options, others = prediction.planner.options, []
    for policy in POLICIES:
        if policy != options.policy:
            planner = Planner(prediction.planner.trace, options.under(policy))
            plan = planner.decide(prediction.costs, prediction.limits)
            others.append(point(plan, f"policy={policy}"))
    label = "Peak memory" if static else "Activation peak"
    chosen = point(prediction, f"this plan ({options.policy})")
    return Frontier(points, others, chosen, budget, memory_label=label)


def _descent(prediction: Prediction) -> Iterator[tuple[Prediction, str]]:
    """Ever leaner plans from plain training on, each with the tier that it adds."""
    planner, costs, limits = prediction.planner, prediction.costs, MemoryLimits()
    blocks = planner.leanest_head
    yield planner.plain(costs, limits), ""
    plan = planner.fixed(lambda _: NOTHING, blocks, costs, limits)
    yield plan, "loss head"
    stages = [lambda layer, rho=rho: planner.up_to(layer, rho) for rho in _THRESHOLDS]
    for choose in (*stages, planner.leanest):
        before, plan = plan.choices, planner.fixed(choose, blocks, costs, limits)
        yield plan, _tier(planner.layers, before, plan.choices)


def _tier(layers: Sequence[Layer], before: Sequence[LayerPlan], after: Sequence[LayerPlan]) -> str:
    """The dearest tier among the operators that ``after`` adds."""
    triples = zip(layers, before, after, strict=True)
    return dearest(
        tier_of_span(layer.graph, {*layer.graph.running(new)} - {*layer.graph.running(old)})
        for layer, old, new in triples
    )


def timeline(prediction: Prediction, static: int = 0, budget: int | None = None) -> MemoryCurves:
    def curve(label: str, profile: Profile) -> Curve:
        # Each point is the most in its stretch of the step, so that thinning keeps the peak.
        starts = np.arange(0, len(profile.times), max(1, len(profile.times) // _CURVE_POINTS))
        levels = np.maximum.reduceat(profile.activations, starts)
        levels *= profile.activation_peak / max(1.0, levels.max())  # With the plan's margin.
        shares = 100 * profile.times[starts] / prediction.planner.trace.end
        return Curve(label, list(zip(shares.tolist(), (static + levels).tolist(), strict=True)))

    return MemoryCurves(
        curve("plain", prediction.plain),
        curve("planned", prediction.profile),
        budget,
        static,
        "Operators run, forward then backward (%)",
    )
