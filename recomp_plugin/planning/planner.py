"""Turn a policy and a step's memory limits into a choice for every layer.

Invariant: whatever the search proposes is checked on the exact timeline, so ``Prediction.fits``
never rests on an approximation.
"""

from __future__ import annotations

import bisect
import copy
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from recomp_plugin.config import Options
from recomp_plugin.planning.compiled import has_run, leaner_than
from recomp_plugin.planning.cut import Prices, attention_span, cut, sweep, up_to
from recomp_plugin.planning.graph import (
    LAYER_OUTPUT,
    NOTHING,
    Checkpoint,
    Choice,
    Ints,
    Layer,
    LayerPlan,
)
from recomp_plugin.planning.offload import Offloads, first_trips
from recomp_plugin.planning.placement import ALL, DEFERRED, LossHead, Trips
from recomp_plugin.planning.prices import LAST_RESORT, Pricing
from recomp_plugin.planning.search import Entry, Offers, Search, cheapest, greedy
from recomp_plugin.planning.timeline import MemoryLimits, Profile, Timeline
from recomp_plugin.planning.trace import Costs, Floats, Trace
from recomp_plugin.policies import Drops

_CORRECTIONS = 5
# A search is not corrected if its first answer is this much dearer than a plan in hand.
_HOPELESS = 1.1
# A plan compiles another graph only to save this share of the step.
_WORTH_COMPILING = 0.01
# Where the device must wait for the link, plans are made as if that were so many times faster.
_SPEEDUPS = [*(1.25**power for power in range(1, 21)), 1e9]


def segment_length(layers: int) -> int:
    """Layers per ``sqrt`` segment."""
    return max(1, math.isqrt(layers - 1) + 1) if layers else 1


def _everything(layer: Layer) -> LayerPlan:
    return layer.everything


@dataclass(frozen=True, eq=False)
class Prediction:
    """A choice for every layer at one shape, and the course that the step will then take."""

    planner: Planner
    choices: Sequence[LayerPlan]
    loss_head: LossHead
    costs: Costs
    limits: MemoryLimits
    profile: Profile
    segment: int = 1
    # For each layer, the storages that are offloaded; empty if none are.
    offloads: Sequence[Trips] = ()

    @cached_property
    def fits(self) -> bool:
        return self.profile.excess <= 0

    @property
    def is_preferred(self) -> bool:
        """Whether no limit has shaped it."""
        is_plain = self.loss_head is LossHead.WHOLE and not self.offloads
        return is_plain and self.choices == self.planner.preferred

    @property
    def is_measured(self) -> bool:
        """Whether every variant of a compiled graph that it takes has run in a traced step."""
        return all(map(has_run, self.planner.layers, self.choices))

    @cached_property
    def plain(self) -> Profile:
        if self.loss_head is LossHead.WHOLE and not any(self.choices) and not self.offloads:
            return self.profile
        return self.planner.plain(self.costs, self.limits).profile

    @cached_property
    def kept_bytes(self) -> int:
        """What the step holds when backward starts."""
        return self.profile.at(self.planner.trace.backward_start)

    @cached_property
    def freed_bytes(self) -> int:
        """Zero if it holds more then, as it may of logits, which plain training has let go."""
        return max(0, self.plain.at(self.planner.trace.backward_start) - self.kept_bytes)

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
        flops, tiles = self.costs.flops, self.planner.trace.tile_costs
        replays = flops[np.concatenate([*self.replayed, self.loss_costs])]
        return float(replays.sum() + flops[tiles].sum())

    @cached_property
    def replayed_seconds(self) -> float:
        """On the device."""
        seconds, tiles = self.costs.seconds, self.planner.trace.tile_costs
        replays = sum(seconds[costs].sum() for costs in self.replayed)
        return float(replays + seconds[tiles].sum()) + self.loss_seconds

    @cached_property
    def compiled_share(self) -> float:
        """The time of the replays within compiled graphs, over that of their forwards."""
        seconds, pairs = self.costs.seconds, zip(self.planner.layers, self.replayed, strict=True)
        graphs = [(each.costs, own) for each, own in pairs if each.call.variants]
        forwards = sum(seconds[costs].sum() for costs, _ in graphs)
        return float(forwards and sum(seconds[own].sum() for _, own in graphs) / forwards)

    @cached_property
    def stalled_seconds(self) -> float:
        """For which the device waits for offloading."""
        planner, speed = self.planner, self.planner.trace.link.bytes_per_second
        if not (self.offloads and speed):
            return 0.0
        link, costs = planner.offloads, self.costs
        capacities = link.capacities(costs, is_timed=True)
        return link.stalled_bytes(self.choices, self.offloads, costs, capacities) / speed

    @cached_property
    def price(self) -> float:
        pricing, costs = self.planner.pricing, self.costs
        replays = pricing.operators(costs)[
            np.concatenate([*self.replayed, np.zeros(0, np.intp)])
        ].sum()
        stalls = 1e9 * self.stalled_seconds * pricing.is_timed(costs)
        others = pricing.loss_head(self.loss_head, costs) + pricing.offloads(self.offloads, costs)
        return float(replays) + stalls + others

    @cached_property
    def plain_seconds(self) -> tuple[float, float, float]:
        """The device's time in plain training: up to the last layer, until backward comes back to
        that, and from there on."""
        seconds, trace = np.array(self.costs.seconds), self.planner.trace
        seconds[trace.extra_costs] = 0
        forward, head, backward = (float(p.sum()) for p in np.split(seconds, trace.head_costs))
        return forward, head, backward

    @cached_property
    def loss_costs(self) -> Ints:
        return self.planner.pricing.loss_costs(self.loss_head)

    @cached_property
    def loss_seconds(self) -> float:
        return float(self.costs.seconds[self.loss_costs].sum())

    @cached_property
    def offloaded_bytes(self) -> list[int]:
        """For each layer."""
        away, sizes = self.planner.offloads.away, self.costs.sizes
        return [
            int(sizes[away(index, self.choices[index], trips).buffers].sum()) if trips else 0
            for index, trips in enumerate(self.offloads or [()] * len(self.choices))
        ]

    @cached_property
    def overhead_flops_pct(self) -> float:
        return 100 * self.replayed_flops / self.step_flops if self.step_flops else 0.0

    def peak_with_update(self, update_bytes: int) -> int:
        """The peak with gradients, through an optimizer's step that takes ``update_bytes``."""
        timeline, costs = self.planner.timeline, self.costs
        held = timeline.survivors(costs, self.loss_head) + timeline.inputs(costs, self.limits)
        return max(self.profile.total_peak, self.limits.gradient_bytes + held + update_bytes)

    @cached_property
    def bare_peak(self) -> int:
        """Of activations, with no margin."""
        return int(self.profile.activations.max())

    @cached_property
    def head_peak(self) -> int:
        """Of activations, from the last layer's forward until backward comes back to the layers."""
        trace, times = self.planner.trace, self.profile.times
        back = self.planner.timeline.first_reads.min(initial=trace.end)
        during = self.profile.activations[(times >= trace.last_layer_end) & (times < back)]
        return int(during.max(initial=0))

    @cached_property
    def head_gradients(self) -> float:
        """The share of the gradients that has arrived when backward comes to the last layer."""
        resumed = [call.resumed for call in self.planner.trace.calls[-1:]]
        return float(self.planner.timeline.arrived(np.array(resumed)).max(initial=0))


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
        if options.rules.has_segments and not any(call.variants for call in trace.calls):
            self.segment = segment or segment_length(len(self.layers))
        self.host_seconds = host_seconds
        self.offloads = Offloads(self.timeline)
        self.pricing = Pricing(trace, self.layers, options.cost == "time", host_seconds)
        ways = self.timeline.loss_heads[: None if options.rules.recomputes else 1]
        self._exact_heads = [way for way in ways if way is not LossHead.NEVER_MADE]
        self._loss_heads = self._exact_heads if options.exact else ways
        self.leanest_head = self._loss_heads[-1]
        self._all = [ALL] * len(self.layers) if options.offloads else []
        # The smallest step that has needed a search, and the loss head that the last one chose.
        # A new shape that is no smaller is searched at once, with that loss head.
        self._least_searched, self._searched_way = math.inf, LossHead.WHOLE
        self._replayed: dict[tuple[int, LayerPlan], Ints] = {}

    def decide(self, costs: Costs, limits: MemoryLimits, quickly: bool = False) -> Prediction:
        """The plan that the options ask for. If none fits, the leanest that the policy allows.

        ``quickly`` accepts a plan that is a little dearer than the best.
        """
        best = self._best(costs, limits, quickly)
        if best.is_measured:
            return best
        known = self._without_compiling._best(costs, limits, quickly)  # noqa: SLF001
        worth = _WORTH_COMPILING * self.pricing.step(costs)
        return known if known.fits and known.price <= best.price + worth else best

    @cached_property
    def _without_compiling(self) -> Planner:
        other = copy.copy(self)
        menus = [
            [entry for entry in menu if has_run(layer, entry.choice)] or menu
            for layer, menu in zip(self.layers, self.search.menus, strict=True)
        ]
        other.preferred = [menu[0].choice for menu in menus]
        other.search = Search(self.timeline, menus)
        return other

    def _best(self, costs: Costs, limits: MemoryLimits, quickly: bool) -> Prediction:
        exact = self._decide(self._exact_heads, costs, limits, quickly)
        if exact.fits or self.leanest_head is not LossHead.NEVER_MADE:
            return exact
        inexact = self._decide([LossHead.NEVER_MADE], costs, limits, quickly)
        return min(exact, inexact, key=lambda each: each.profile.excess)

    def _decide(
        self, ways: Sequence[LossHead], costs: Costs, limits: MemoryLimits, quickly: bool
    ) -> Prediction:
        if (aimed := limits.aimed()) is not limits:
            lean = self.same_choices(self._decide(ways, costs, aimed, quickly), costs, limits)
            if lean.fits:
                return lean
        size = float(costs.sizes.sum())
        if quickly and size >= self._least_searched and self._searched_way in ways:
            found = self._search_for([self._searched_way], costs, limits, quickly)
            if found is not None and (found.choices != self.preferred or found.offloads):
                return found
        preferred = self.fit_loss_head(self.preferred, costs, limits, ways)
        searches = bool(self.layers) and (self.options.rules.searches or self.options.offloads)
        # A few cheap spans can take less time than the loss head's way that fits without any.
        compares = self.pricing.is_timed(costs) and preferred.loss_head is not LossHead.WHOLE
        if not searches or (preferred.fits and not compares):
            return preferred
        # By FLOPs the loss head costs next to nothing, so it goes first.
        tried = ways if self.pricing.is_timed(costs) else ways[-1:]
        found = self._search_for(tried, costs, limits, quickly)
        if preferred.fits and (found is None or preferred.price <= found.price):
            return preferred
        if found is not None:
            self._least_searched = min(size, self._least_searched)
            self._searched_way = found.loss_head
            return found
        return self._last_resort(preferred, costs, limits.for_leanest())

    def _last_resort(self, preferred: Prediction, costs: Costs, limits: MemoryLimits) -> Prediction:
        """The cheapest of the leanest plans that fits, or the one that comes nearest."""
        way, menu, found = preferred.loss_head, [self.preferred], []
        if self.options.rules.searches:
            menu = [list(map(choose, self.layers)) for choose in (self.leanest, _everything)]
            # Rebuilding a model's only layer can take more memory than keeping it.
            found = [self.plain(costs, limits), self.same_choices(preferred, costs, limits)]
        found = [self._with_stalls(choices, way, costs, limits) for choices in menu] + found
        fitting = [each for each in found if each.fits]
        if fitting:
            return min(fitting, key=lambda each: each.price)
        return min(found, key=lambda each: each.profile.excess)

    def _with_stalls(
        self, choices: Sequence[LayerPlan], way: LossHead, costs: Costs, limits: MemoryLimits
    ) -> Prediction:
        """``choices`` with as little waiting for the link as fits, or with all that can go."""
        most = self._predict(choices, way, costs, limits, self._all)
        if not (most.fits and most.offloads):
            return most
        capacities = self.offloads.capacities(costs, self.pricing.is_timed(costs)) + 1

        def faster(speedup: float) -> Prediction:
            offloads = self.offloads.schedule(choices, costs, speedup * capacities)
            return self._predict(choices, way, costs, limits, offloads)

        at = bisect.bisect_left(_SPEEDUPS, True, key=lambda speedup: faster(speedup).fits)
        return self._with_fewest_trips(faster(_SPEEDUPS[at]) if at < len(_SPEEDUPS) else most)

    def _with_fewest_trips(self, plan: Prediction) -> Prediction:
        def with_first(count: int) -> Prediction:
            offloads = first_trips(plan.offloads, count)
            return self._predict(plan.choices, plan.loss_head, plan.costs, plan.limits, offloads)

        counts = range(sum(map(len, plan.offloads)))
        least = bisect.bisect_left(counts, True, key=lambda count: with_first(count).fits)
        return with_first(least) if least < len(counts) else plan

    def fit_loss_head(
        self,
        choices: Sequence[LayerPlan],
        costs: Costs,
        limits: MemoryLimits,
        ways: Sequence[LossHead] = (),
    ) -> Prediction:
        """``choices`` with the first way of running the loss head that fits, or with the last."""
        for loss_head in ways or self._exact_heads:
            prediction = self._predict(choices, loss_head, costs, limits)
            if prediction.fits:
                break
        return prediction

    def leaner(self, prediction: Prediction, calls: Container[int]) -> Prediction:
        """``prediction`` with ``calls`` run at the leanest."""
        pairs = enumerate(zip(self.layers, prediction.choices, strict=True))
        choices = [layer.everything if i in calls else own for i, (layer, own) in pairs]
        before = prediction.offloads or [()] * len(self._all)
        offloads = [ALL if index in calls else trips for index, trips in enumerate(before)]
        costs, limits = prediction.costs, prediction.limits
        return self._predict(choices, prediction.loss_head, costs, limits, offloads)

    def same_choices(self, other: Prediction, costs: Costs, limits: MemoryLimits) -> Prediction:
        return self._predict(other.choices, other.loss_head, costs, limits, other.offloads)

    def carry_over(self, other: Prediction, costs: Costs, limits: MemoryLimits) -> Prediction:
        """What this trace's step does under a plan for another: the leanest where they differ."""
        numbers = {
            (each.call.key, *each.call.path): i for i, each in enumerate(other.planner.layers)
        }
        choices, offloads = [], []
        for layer in self.layers:
            graph, number = layer.graph, numbers.get((layer.call.key, *layer.call.path))
            choice = layer.everything if number is None else other.choices[number]
            if isinstance(choice, frozenset):
                choice = graph.needed(choice & graph.replayable)
            choices.append(choice)
            offloads.append(
                ALL if number is None else other.offloads[number] if other.offloads else ()
            )
        way = other.loss_head if other.loss_head in self._loss_heads else self._loss_heads[0]
        return self._predict(choices, way, costs, limits, offloads if self._all else ())

    def as_traced(self, limits: MemoryLimits) -> Prediction:
        """What the traced step itself did."""

        def choose(layer: Layer) -> LayerPlan:
            if layer.call.variants:
                return layer.compiled(layer.call.share)
            if layer.call.was_checkpointed:
                return Checkpoint()
            dropped = frozenset(i for i, op in enumerate(layer.call.operations) if op.was_dropped)
            return layer.graph.needed(dropped & layer.graph.replayable)

        way = self.trace.loss_head
        if way not in self._loss_heads:
            way = [each for each in self._loss_heads if each not in DEFERRED][-1]
        offloads = [call.offloaded for call in self.trace.calls]
        return self.fixed(choose, way, self.costs, limits, offloads)

    def plain(self, costs: Costs, limits: MemoryLimits) -> Prediction:
        return self._predict([NOTHING] * len(self.layers), LossHead.WHOLE, costs, limits)

    def learning(self, costs: Costs, limits: MemoryLimits) -> Prediction:
        """What a learning step does: replay and offload all it can, under the leanest loss head."""
        if not self.options.rules.recomputes:
            return self.plain(costs, limits)
        # It only gives up exactness where that is leaner.
        ways = dict.fromkeys((self._exact_heads[-1], self.leanest_head))
        choices, seen = [], set()
        for layer in self.layers:
            # Nothing is known of the first layer of its kind, so that one stays checkpointed.
            is_first = layer.call.can_checkpoint and layer.call.kind not in seen
            choices.append(Checkpoint() if is_first else layer.everything)
            seen.add(layer.call.kind)
        found = (self._predict(choices, way, costs, limits, self._all) for way in ways)
        return min(found, key=lambda each: each.profile.activation_peak)

    def fixed(
        self,
        choose: Callable[[Layer], LayerPlan],
        loss_head: LossHead,
        costs: Costs,
        limits: MemoryLimits,
        offloads: Sequence[Trips] = (),
    ) -> Prediction:
        choices = [choose(layer) for layer in self.layers]
        return self._predict(choices, loss_head, costs, limits, offloads)

    def _predict(
        self,
        choices: Sequence[LayerPlan],
        loss_head: LossHead,
        costs: Costs,
        limits: MemoryLimits,
        offloads: Sequence[Trips] = (),
    ) -> Prediction:
        segment = self.segment if any(choices) else 1
        sent = self.offloads.within_limit(choices, offloads, costs) if any(offloads) else []
        away = [self.offloads.away(i, choices[i], trips) for i, trips in enumerate(sent) if trips]
        profile = self.timeline.profile(choices, loss_head, costs, limits, segment, away)
        fields = choices, loss_head, costs, limits, profile, segment, sent if away else ()
        return Prediction(self, *fields)

    def replayed(self, index: int, choice: LayerPlan) -> Ints:
        if (index, choice) not in self._replayed:
            self._replayed[index, choice] = self.layers[index].replayed(choice)
        return self._replayed[index, choice]

    @cached_property
    def preferred(self) -> list[LayerPlan]:
        return list(map(self._preferred, self.layers))

    def _preferred(self, layer: Layer) -> LayerPlan:
        drops = self.options.drops
        if drops in (Drops.NOTHING, Drops.EVERYTHING):
            return NOTHING if drops is Drops.NOTHING else layer.everything
        if layer.call.variants:
            return layer.compiled(layer.call.preferred)
        return self.up_to(layer, 0 if drops is Drops.ATTENTION else self.options.max_rho)

    def attention(self, layer: Layer) -> Choice:
        return attention_span(self.prices(layer, self.costs.flops))

    def up_to(self, layer: Layer, rho: float) -> Choice:
        return up_to(self.prices(layer, self.costs.flops), rho)

    def leanest(self, layer: Layer) -> LayerPlan:
        if layer.call.variants:
            return layer.everything
        return cut(self.prices(layer, self.costs.flops), None, layer.graph.replayable)

    def prices(self, layer: Layer, unit_costs: Floats, sizes: Floats | None = None) -> Prices:
        held = (self.costs.sizes if sizes is None else sizes)[layer.buffers].tolist()
        weights = (v.sharers and round(held[v.buffer] / v.sharers) for v in layer.graph.values)
        costs = np.maximum(1, np.rint(unit_costs[layer.costs])).tolist()
        return Prices(layer.graph, tuple(map(int, costs)), tuple(weights))

    def corners(self, layer: Layer) -> tuple[Choice, ...]:
        """The layer's spans in order of ρ, as growing choices, the attention span first."""
        prices = self.prices(layer, self.costs.flops)
        penalty = LAST_RESORT * sum(prices.costs)
        costs = tuple(
            cost + penalty * (i in layer.graph.fused) for i, cost in enumerate(prices.costs)
        )
        return sweep(replace(prices, costs=costs), self.attention(layer))

    @cached_property
    def search(self) -> Search:
        prices = self.pricing.operators(self.costs)
        return Search(self.timeline, [self._menu(i, prices) for i in range(len(self.layers))])

    def _menu(self, index: int, prices: Floats) -> list[Entry]:
        """In order of cost per byte."""
        layer, choices = self.layers[index], [self.preferred[index]]
        if self.options.rules.searches and layer.call.variants:
            choices += leaner_than(layer, choices[0], self.costs.sizes)
        elif self.options.rules.searches:
            choices = [*sweep(self.prices(layer, prices), choices[0]), layer.graph.everything]
            choices += [Checkpoint()] * layer.call.needs_checkpoint
        return [
            Entry(choice, tuple(self.offloads.storages(index, choice)[0]) if self._all else ())
            for choice in dict.fromkeys(choices)
        ]

    def _search_for(
        self, ways: Sequence[LossHead], costs: Costs, limits: MemoryLimits, quickly: bool
    ) -> Prediction | None:
        """The cheapest plan that fits with the device never waiting for the link."""
        pricing, solve = self.pricing, greedy if quickly else cheapest
        prices = pricing.operators(costs)
        links: list[Floats | None] = [None]
        if self._all:
            links.append(self.offloads.capacities(costs, pricing.is_timed(costs)))
        starts = []
        for way in reversed(ways):
            alone = self.search.offers(way, costs, prices, limits)
            for link in links:
                offers = alone if link is None else self.search.with_offload(alone, costs, link)
                # Whether any plan can fit is quickly seen, and slowly searched for.
                picks = solve(offers, 0.0) if offers.may_fit() else None
                price = math.inf if picks is None else offers.total_cost(picks)
                starts.append((price + pricing.loss_head(way, costs), way, link, offers, picks))
        best = None
        for price, way, link, offers, picks in sorted(starts, key=lambda start: start[0]):
            if best is not None and price > _HOPELESS * best.price:
                break

            def predict(picks: list[int], way: LossHead = way, link: Any = link) -> Prediction:
                choices = self.search.choices(picks)
                offloads = () if link is None else self.offloads.schedule(choices, costs, link)
                return self._predict(choices, way, costs, limits, offloads)

            if (found := _corrected(offers, picks, solve, predict)) is not None:
                found = self._with_fewest_trips(found)
                best = found if best is None or found.price < best.price else best
        return best


def _corrected(
    offers: Offers,
    picks: list[int] | None,
    solve: Callable[[Offers, float], list[int] | None],
    predict: Callable[[list[int]], Prediction],
) -> Prediction | None:
    """Check ``picks`` on the exact timeline, and search again with the error taken out."""
    best, least, allowance = None, math.inf, 0.0
    leanest = offers.kept.argmin(axis=1).tolist()
    for _ in range(_CORRECTIONS):
        picks = picks or leanest
        prediction = predict(picks)
        if prediction.fits and offers.total_cost(picks) < least:
            best, least = prediction, offers.total_cost(picks)
        profile = prediction.profile
        error = offers.loads(picks).max() - profile.excess / (1 + prediction.limits.margin)
        settled = error < allowance + 0.002 * profile.activation_peak
        if (prediction.fits and settled) or (picks is leanest and not prediction.fits):
            break
        allowance = error - 1
        picks = solve(offers, allowance)
    return best
