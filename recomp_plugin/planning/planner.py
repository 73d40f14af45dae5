"""Turn a policy and a step's memory limits into a choice for every layer.

Invariant: whatever the search proposes is checked on the exact timeline, so ``Prediction.fits``
never rests on an approximation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recomp_plugin.config import Options
from recomp_plugin.planning.cut import Prices, cut, sweep
from recomp_plugin.planning.graph import LAYER_OUTPUT, NOTHING, Choice, Ints, Layer
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.search import Search, cheapest, greedy
from recomp_plugin.planning.timeline import MemoryLimits, Profile, Timeline
from recomp_plugin.planning.trace import Costs, Floats, Trace
from recomp_plugin.policies import Drops

# Replaying fused attention is priced above all else, so it is the last resort.
_LAST_RESORT = 1000
# A weight so high that the cut keeps an s² value only if it cannot be rebuilt at all.
_QUADRATIC_WEIGHT = 10**9
_CORRECTIONS = 5
# The host's time for each way of running the loss head, in nanoseconds.
_LOSS_HEAD_COSTS = {LossHead.WHOLE: 0.0, LossHead.BLOCKS: 3e6}


def segment_length(layers: int) -> int:
    """Layers per ``sqrt`` segment."""
    return max(1, math.isqrt(layers - 1) + 1) if layers else 1


class Course(NamedTuple):
    """A step's activations, with no margin."""

    # The peaks before backward and in it, and what is left at the end.
    forward: int
    backward: int
    left: int
    # Through backward: the levels, and the share of the gradients that has arrived at each.
    levels: Floats
    arrived: Floats


@dataclass(frozen=True, eq=False)
class Prediction:
    """A choice for every layer at one shape, and the course that the step will then take."""

    planner: Planner
    choices: Sequence[Choice]
    loss_head: LossHead
    costs: Costs
    limits: MemoryLimits
    profile: Profile
    segment: int = 1

    @property
    def fits(self) -> bool:
        return self.profile.excess <= 0

    @cached_property
    def plain(self) -> Profile:
        if self.loss_head is LossHead.WHOLE and not any(self.choices):
            return self.profile
        return self.planner.plain(self.costs, self.limits).profile

    @cached_property
    def kept_bytes(self) -> int:
        """What the step holds when backward starts."""
        return self.profile.at(self.planner.trace.backward_start)

    @cached_property
    def freed_bytes(self) -> int:
        return self.plain.at(self.planner.trace.backward_start) - self.kept_bytes

    @cached_property
    def step_flops(self) -> float:
        flops = self.costs.flops
        return float(flops.sum() - flops[self.planner.trace.extra_costs].sum())

    @cached_property
    def replayed(self) -> list[Ints]:
        """For each layer, the entries of ``costs`` that backward pays for again."""
        planner, found = self.planner, []
        for index, choice in enumerate(self.choices):
            found.append(planner.replayed(index, choice))
            if (index + 1) % self.segment and index + 1 < len(self.choices):
                # Within a segment, a layer also runs once to give the next its input.
                pins = (op.pin for op in planner.layers[index].graph.ops)
                ops = frozenset(i for i, pin in enumerate(pins) if pin in ("", LAYER_OUTPUT))
                found[-1] = np.concatenate([found[-1], planner.replayed(index, ops)])
        return found

    @cached_property
    def replayed_flops(self) -> float:
        return float(self.costs.flops[np.concatenate(self.replayed)].sum()) if self.choices else 0.0

    @cached_property
    def replayed_seconds(self) -> float:
        """On the device."""
        return float(sum(self.costs.seconds[costs].sum() for costs in self.replayed))

    @cached_property
    def overhead_flops_pct(self) -> float:
        return 100 * self.replayed_flops / self.step_flops if self.step_flops else 0.0

    def peak_with_update(self, update_bytes: int) -> int:
        """The peak with gradients, through an optimizer's step that takes ``update_bytes``."""
        timeline, costs = self.planner.timeline, self.costs
        held = timeline.survivors(costs) + timeline.inputs(costs, self.limits)
        return max(self.profile.total_peak, self.limits.gradient_bytes + held + update_bytes)

    def forward_temporaries(self, input_bytes: int) -> int:
        """By how much a layer that is given so many bytes peaks above where its forward ends."""
        planner = self.planner
        profile, end = (
            planner.learning(self.costs, self.limits).profile,
            planner.trace.last_layer_end,
        )
        most = profile.activations[profile.times < end].max(initial=0) - profile.at(end)
        traced = planner.timeline.call_inputs(self.costs).max(initial=1)
        return int(max(0, most) * min(1, input_bytes / traced))

    @cached_property
    def course(self) -> Course:
        profile, trace = self.profile, self.planner.trace
        start, levels = int(profile.cells(trace.backward_start)), profile.activations
        return Course(
            int(levels[:start].max(initial=0)),
            int(levels[start:].max()),
            profile.at(trace.end),
            levels[start:],
            self.planner.timeline.arrived(profile.times[start:]),
        )


class Planner:
    """Plans for one trace, at its own shape or at any other whose costs are given."""

    def __init__(
        self, trace: Trace, options: Options, segment: int | None = None, host_seconds: float = 0.0
    ) -> None:
        """``host_seconds`` is what the engine in use adds to each operator that it replays."""
        self.trace = trace
        self.options = options
        self.timeline = Timeline(trace)
        self.layers = self.timeline.layers
        self.costs = trace.costs()
        self.segment = 1
        if options.rules.has_segments:
            self.segment = segment or segment_length(len(self.layers))
        self.host_seconds = host_seconds
        self.has_learning_steps = True
        self._loss_heads = self.timeline.loss_heads[: None if options.rules.recomputes else 1]
        # The smallest step that has needed a search, and the loss head that the last one chose.
        # A new shape that is no smaller is searched at once, with that loss head.
        self._least_searched, self._searched_way = math.inf, LossHead.WHOLE
        self._replayed: dict[tuple[int, Choice], Ints] = {}

    def decide(self, costs: Costs, limits: MemoryLimits, quickly: bool = False) -> Prediction:
        """The plan that the options ask for. If none fits, the leanest that the policy allows.

        ``quickly`` accepts a plan that is a little dearer than the best.
        """
        if (aimed := limits.aimed()) is not limits:
            lean = self.same_choices(self.decide(costs, aimed, quickly), costs, limits)
            if lean.fits:
                return lean
        size = float(costs.sizes.sum())
        if quickly and size >= self._least_searched:
            found = self._search_for([self._searched_way], costs, limits, quickly)
            if found is not None and found.choices != self._preferred:
                return found
        preferred = self.fit_loss_head(self._preferred, costs, limits)
        if preferred.fits or not self.options.rules.searches:
            return preferred
        # A small loss head frees less than the same time spent on spans would.
        ways = self._loss_heads[0 if self._is_timed(costs) else -1 :] if self.layers else []
        found = self._search_for(ways, costs, limits, quickly)
        if found is not None:
            self._least_searched = min(size, self._least_searched)
            self._searched_way = found.loss_head
            return found
        leanest = self.fixed(self.leanest, self._loss_heads[-1], costs, limits)
        # Rebuilding a model's only layer can take more memory than keeping it.
        last_resorts = leanest, self.learning(costs, limits), self.plain(costs, limits)
        return min(last_resorts, key=lambda each: each.profile.excess)

    def fit_loss_head(
        self, choices: Sequence[Choice], costs: Costs, limits: MemoryLimits
    ) -> Prediction:
        """``choices`` with the first way of running the loss head that fits, or with the last."""
        for loss_head in self._loss_heads:
            prediction = self._predict(choices, loss_head, costs, limits)
            if prediction.fits:
                break
        return prediction

    def leaner(self, prediction: Prediction, calls: Container[int]) -> Prediction:
        """``prediction`` with ``calls`` run at the leanest."""
        pairs = enumerate(zip(self.layers, prediction.choices, strict=True))
        choices = [layer.graph.everything if i in calls else own for i, (layer, own) in pairs]
        return self._predict(choices, prediction.loss_head, prediction.costs, prediction.limits)

    def same_choices(self, other: Prediction, costs: Costs, limits: MemoryLimits) -> Prediction:
        return self._predict(other.choices, other.loss_head, costs, limits)

    def carry_over(self, other: Prediction, costs: Costs, limits: MemoryLimits) -> Prediction:
        """What this trace's step does under a plan for another: the leanest where they differ."""
        pairs = zip(other.planner.layers, other.choices, strict=True)
        known = {(layer.call.key, *layer.call.path): choice for layer, choice in pairs}

        def choose(layer: Layer) -> Choice:
            graph = layer.graph
            choice = known.get((layer.call.key, *layer.call.path), graph.everything)
            return graph.needed(choice & graph.replayable)

        way = other.loss_head if other.loss_head in self._loss_heads else self._loss_heads[0]
        return self.fixed(choose, way, costs, limits)

    def as_traced(self, limits: MemoryLimits) -> Prediction:
        """What the traced step itself did."""

        def choose(layer: Layer) -> Choice:
            dropped = frozenset(i for i, op in enumerate(layer.call.operations) if op.was_dropped)
            return layer.graph.needed(dropped & layer.graph.replayable)

        return self.fixed(choose, self._loss_heads[-1], self.costs, limits)

    def plain(self, costs: Costs, limits: MemoryLimits) -> Prediction:
        return self._predict([NOTHING] * len(self.layers), LossHead.WHOLE, costs, limits)

    def learning(self, costs: Costs, limits: MemoryLimits) -> Prediction:
        """What a learning step does: replay all that can be, under the leanest loss head."""
        if not self.options.rules.recomputes:
            return self.plain(costs, limits)
        return self.fixed(lambda layer: layer.graph.everything, self._loss_heads[-1], costs, limits)

    def fixed(
        self,
        choose: Callable[[Layer], Choice],
        loss_head: LossHead,
        costs: Costs,
        limits: MemoryLimits,
    ) -> Prediction:
        return self._predict([choose(layer) for layer in self.layers], loss_head, costs, limits)

    def _predict(
        self, choices: Sequence[Choice], loss_head: LossHead, costs: Costs, limits: MemoryLimits
    ) -> Prediction:
        segment = self.segment if any(choices) else 1
        profile = self.timeline.profile(choices, loss_head, costs, limits, segment)
        return Prediction(self, choices, loss_head, costs, limits, profile, segment)

    def replayed(self, index: int, choice: Choice) -> Ints:
        if (index, choice) not in self._replayed:
            layer = self.layers[index]
            self._replayed[index, choice] = layer.costs[layer.graph.running(choice)]
        return self._replayed[index, choice]

    @cached_property
    def _preferred(self) -> list[Choice]:
        drops = self.options.drops
        if drops is Drops.NOTHING:
            return [NOTHING] * len(self.layers)
        if drops is Drops.EVERYTHING:
            return [layer.graph.everything for layer in self.layers]
        rho = 0 if drops is Drops.ATTENTION else self.options.max_rho
        return [self.up_to(layer, rho) for layer in self.layers]

    def attention(self, layer: Layer) -> Choice:
        """The unfused attention span, judged as a whole: no s² float value stays."""
        graph = layer.graph
        if not graph.attention:
            return NOTHING
        prices = self.prices(layer, self.costs.flops)
        weights = [
            w * _QUADRATIC_WEIGHT if v in graph.quadratic else w
            for v, w in enumerate(prices.weights)
        ]
        # At ρ = 1 nothing else pays, so the span is dropped as cheaply as it can be.
        return cut(Prices(graph, prices.costs, tuple(weights)), Fraction(1), graph.attention)

    def up_to(self, layer: Layer, rho: float) -> Choice:
        """The attention span and every other span up to ``rho``, fused attention aside."""
        graph, prices = layer.graph, self.prices(layer, self.costs.flops)
        threshold = None if math.isinf(rho) else Fraction(rho).limit_denominator(1000)
        return cut(prices, threshold, graph.replayable - graph.fused, self.attention(layer))

    def leanest(self, layer: Layer) -> Choice:
        return cut(self.prices(layer, self.costs.flops), None, layer.graph.replayable)

    def prices(self, layer: Layer, unit_costs: Floats, sizes: Floats | None = None) -> Prices:
        held = (self.costs.sizes if sizes is None else sizes)[layer.buffers].tolist()
        weights = (v.sharers and round(held[v.buffer] / v.sharers) for v in layer.graph.values)
        costs = np.maximum(1, np.rint(unit_costs[layer.costs])).tolist()
        return Prices(layer.graph, tuple(map(int, costs)), tuple(weights))

    def _is_timed(self, costs: Costs) -> bool:
        return self.options.cost == "time" and bool(costs.seconds.any())

    def _unit_costs(self, costs: Costs) -> Floats:
        """Each operator's cost in the search, in FLOPs or nanoseconds."""
        timed = self._is_timed(costs)
        prices = np.array((costs.seconds + self.host_seconds) * 1e9 if timed else costs.flops)
        prices[self._fused] += _LAST_RESORT * prices.sum()
        return prices

    def corners(self, layer: Layer) -> tuple[Choice, ...]:
        """The layer's spans in order of ρ, as growing choices, the attention span first."""
        prices = self.prices(layer, self.costs.flops)
        penalty = _LAST_RESORT * sum(prices.costs)
        costs = tuple(
            cost + penalty * (i in layer.graph.fused) for i, cost in enumerate(prices.costs)
        )
        return sweep(replace(prices, costs=costs), self.attention(layer))

    @cached_property
    def _fused(self) -> list[int]:
        return [int(layer.costs[index]) for layer in self.layers for index in layer.graph.fused]

    @cached_property
    def search(self) -> Search:
        prices, menus = self._unit_costs(self.costs), []
        for layer, preferred in zip(self.layers, self._preferred, strict=True):
            corners = sweep(self.prices(layer, prices), preferred)
            menus.append(list(dict.fromkeys((*corners, layer.graph.everything))))
        return Search(self.timeline, menus)

    def _search_for(
        self, ways: Sequence[LossHead], costs: Costs, limits: MemoryLimits, quickly: bool
    ) -> Prediction | None:
        """Search, check on the exact timeline, and search again with the error taken out."""
        prices, solve = self._unit_costs(costs), greedy if quickly else cheapest
        starts = []
        for way in reversed(ways):
            offers = self.search.offers(way, costs, prices, limits)
            # Whether any plan can fit is quickly seen, and slowly searched for.
            picks = solve(offers, 0.0) if offers.overrun.min(axis=1).max() <= 0 else None
            cost = math.inf if picks is None else offers.total_cost(picks) + _LOSS_HEAD_COSTS[way]
            starts.append((cost, way, offers, picks))
        for _, way, offers, picks in sorted(starts, key=lambda start: start[0]):
            best, least, allowance = None, math.inf, 0.0
            leanest = offers.kept.argmin(axis=1).tolist()
            for _ in range(_CORRECTIONS):
                picks = picks or leanest
                prediction = self._predict(self.search.choices(picks), way, costs, limits)
                if prediction.fits and offers.total_cost(picks) < least:
                    best, least = prediction, offers.total_cost(picks)
                profile = prediction.profile
                error = offers.loads(picks).max() - profile.excess / (1 + limits.margin)
                settled = error < allowance + 0.002 * profile.activation_peak
                if (prediction.fits and settled) or (picks is leanest and not prediction.fits):
                    break
                allowance = error - 1
                picks = solve(offers, allowance)
            if best is not None:
                return best
        return None
