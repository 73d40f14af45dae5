"""Turn a policy and the room that a step has into a choice for every layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from recomp_plugin.config import Options
from recomp_plugin.planning.cut import Prices, cut, sweep
from recomp_plugin.planning.graph import LAYER_OUTPUT, NOTHING, Choice, Layer
from recomp_plugin.planning.search import Search, cheapest, overrun
from recomp_plugin.planning.timeline import Profile, Room, Timeline
from recomp_plugin.planning.trace import Costs, Floats, Trace

# Replaying fused attention is priced above all else, so it is the last resort.
_LAST_RESORT = 1000
# A weight so high that the cut keeps an s² value only if it cannot be rebuilt at all.
_QUADRATIC_WEIGHT = 10**9
_CORRECTIONS = 5
# Shortages within this share of the peak of each other may share a plan.
_LIKE = 0.01
# The host's time for a loss's blocks, in nanoseconds.
_BLOCKS = 3e6


def segment_length(layers: int) -> int:
    """Layers per ``sqrt`` segment."""
    return max(1, math.isqrt(layers - 1) + 1) if layers else 1


@dataclass(frozen=True, eq=False)
class Decision:
    """A plan for one shape, with its predicted course."""

    planner: Planner
    choices: Sequence[Choice]
    loss_in_blocks: bool
    costs: Costs
    room: Room
    profile: Profile
    segment: int = 1

    @property
    def fits(self) -> bool:
        return self.profile.excess <= 0

    @cached_property
    def plain(self) -> Profile:
        if not self.loss_in_blocks and not any(self.choices):
            return self.profile
        return self.planner.plain(self.costs, self.room).profile

    @cached_property
    def input_limits(self) -> list[float]:
        """The bytes of each layer's inputs, beyond which a step has outgrown this plan."""
        sizes, scale = self.costs.sizes.tolist(), 1 + self.room.margin
        layers = self.planner.layers
        return [scale * sum(sizes[index] for index in layer.call.inputs) for layer in layers]

    @cached_property
    def kept_bytes(self) -> int:
        """What the step holds when backward starts."""
        return self.profile.at(self.planner.trace.turn)

    @cached_property
    def freed_bytes(self) -> int:
        return self.plain.at(self.planner.trace.turn) - self.kept_bytes

    @cached_property
    def step_flops(self) -> float:
        flops = self.costs.flops
        return float(flops.sum() - flops[self.planner.trace.extra_costs].sum())

    @cached_property
    def replayed_flops(self) -> float:
        layers, total = self.planner.layers, 0.0
        for index, (layer, choice) in enumerate(zip(layers, self.choices, strict=True)):
            flops = self.costs.flops[layer.costs]
            total += flops[layer.graph.running(choice)].sum()
            if (index + 1) % self.segment and index + 1 < len(layers):
                # Within a segment, a layer also runs once to give the next its input.
                pins = (op.pin for op in layer.graph.ops)
                ops = frozenset(i for i, pin in enumerate(pins) if pin in ("", LAYER_OUTPUT))
                total += flops[layer.graph.running(ops)].sum()
        return float(total)

    @property
    def overhead_flops_pct(self) -> float:
        return 100 * self.replayed_flops / self.step_flops if self.step_flops else 0.0


class Planner:
    """Plans for one trace, at its own shape or at any other whose costs are given."""

    def __init__(self, trace: Trace, options: Options, segment: int | None = None) -> None:
        self.trace = trace
        self.options = options
        self.timeline = Timeline(trace)
        self.layers = self.timeline.layers
        self.costs = trace.costs()
        self.segment = (
            (segment or segment_length(len(self.layers))) if options.policy == "sqrt" else 1
        )
        self.has_learning_steps = True
        self._choices: dict[tuple[str, int], Choice] = {}
        self._by_pressure: dict[int, tuple[Sequence[Choice], bool]] = {}

    def decide(self, costs: Costs, room: Room) -> Decision:
        """The plan that the options ask for. If none fits, the leanest that the policy allows."""
        preferred = self.fixed(self._preferred, False, costs, room)
        blocks = self.timeline.has_loss_blocks and self.options.policy != "none"
        if blocks and not preferred.fits:
            # Blocks recompute nothing, so alone they are the first thing to try.
            preferred = self.fixed(self._preferred, True, costs, room)
        if preferred.fits or self.options.policy != "selective":
            return preferred
        # With padded text most shapes are new, but a like shortage calls for a like plan.
        pressure = round(preferred.profile.excess / preferred.profile.activation_peak / _LIKE)
        if pressure in self._by_pressure:
            decision = self._decision(*self._by_pressure[pressure], costs, room)
            if -3 * _LIKE * decision.profile.activation_peak <= decision.profile.excess <= 0:
                return decision
        found, cost = self._search_for(blocks, costs, room)
        if found is not None and blocks and self._is_timed(costs):
            # A small loss head frees less than the same time spent on spans would.
            whole, whole_cost = self._search_for(False, costs, room)
            found = whole if whole_cost < cost + _BLOCKS else found
        if found is None:
            last = self.fixed(self.leanest, blocks, costs, room), self.learning(costs, room)
            return min(last, key=lambda decision: decision.profile.excess)
        self._by_pressure[pressure] = found.choices, found.loss_in_blocks
        return found

    def leaner(self, decision: Decision, calls: Container[int]) -> Decision:
        """``decision`` with ``calls`` run at the leanest."""
        choices = [
            _everything(layer) if index in calls else choice
            for index, (layer, choice) in enumerate(zip(self.layers, decision.choices, strict=True))
        ]
        return self._decision(choices, decision.loss_in_blocks, decision.costs, decision.room)

    def same_choices(self, decision: Decision, costs: Costs, room: Room) -> Decision:
        return self._decision(decision.choices, decision.loss_in_blocks, costs, room)

    def plain(self, costs: Costs, room: Room) -> Decision:
        return self.fixed(lambda _: NOTHING, False, costs, room)

    def learning(self, costs: Costs, room: Room) -> Decision:
        """What a learning step does: replay all that can be, and take the loss in blocks."""
        if self.options.policy == "none":
            return self.plain(costs, room)
        return self.fixed(_everything, self.timeline.has_loss_blocks, costs, room)

    def fixed(
        self, choose: Callable[[Layer], Choice], blocks: bool, costs: Costs, room: Room
    ) -> Decision:
        return self._decision([choose(layer) for layer in self.layers], blocks, costs, room)

    def _decision(
        self, choices: Sequence[Choice], blocks: bool, costs: Costs, room: Room
    ) -> Decision:
        segment = self.segment if any(choices) else 1
        profile = self.timeline.profile(choices, blocks, costs, room, segment)
        return Decision(self, choices, blocks, costs, room, profile, segment)

    def _preferred(self, layer: Layer) -> Choice:
        policy = self.options.policy
        if policy in ("full", "sqrt"):
            return _everything(layer)
        if policy == "none" or (policy == "selective" and self.options.has_budget):
            return NOTHING
        key = policy, id(layer)
        if key not in self._choices:
            rho = 0 if policy == "attention" else self.options.max_rho
            self._choices[key] = self.up_to(layer, rho)
        return self._choices[key]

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
        prices = np.array(costs.seconds * 1e9 if self._is_timed(costs) else costs.flops)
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
    def call_indices(self) -> dict[tuple[str, int], int]:
        return {layer.call.key: index for index, layer in enumerate(self.layers)}

    @cached_property
    def _fused(self) -> list[int]:
        return [int(layer.costs[index]) for layer in self.layers for index in layer.graph.fused]

    @cached_property
    def search(self) -> Search:
        prices, menus = self._unit_costs(self.costs), []
        for layer in self.layers:
            corners = sweep(self.prices(layer, prices), self._preferred(layer))
            menus.append(list(dict.fromkeys((*corners, _everything(layer)))))
        return Search(self.timeline, menus)

    def _search_for(self, blocks: bool, costs: Costs, room: Room) -> tuple[Decision | None, float]:
        """Search, check on the exact timeline, and search again with the error taken out."""
        if not self.layers:
            return None, math.inf
        search = self.search
        offers = search.offers(blocks, costs, self._unit_costs(costs), room)
        best, least, allowance = None, math.inf, 0.0
        leanest = [int(offer.kept.argmin()) for offer in offers]
        for _ in range(_CORRECTIONS):
            picks = cheapest(offers, allowance) or leanest
            choices = [menu[pick] for menu, pick in zip(search.menus, picks, strict=True)]
            decision = self._decision(choices, blocks, costs, room)
            cost = sum(offer.cost[pick] for offer, pick in zip(offers, picks, strict=True))
            if decision.fits and cost < least:
                best, least = decision, cost
            error = overrun(offers, picks) - decision.profile.excess / (1 + room.margin)
            settled = error < allowance + 0.002 * decision.profile.activation_peak
            if (decision.fits and settled) or (picks is leanest and not decision.fits):
                break
            allowance = error - 1
        return best, least


def _everything(layer: Layer) -> Choice:
    return layer.graph.everything
