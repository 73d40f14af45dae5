"""Everything learnt so far, and the plan that it gives for a new step. Its size is bounded."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from recomp_plugin.config import Options
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.shapes import CostEstimate, Dims, TraceFamily
from recomp_plugin.planning.step_plan import StepPlan, learning_plan, step_plan
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.planning.trace import Costs, Trace
from recomp_plugin.planning.unexplained import unexplained_bytes

T = TypeVar("T")

_FORMS, _FAMILIES, _PLANS = 16, 4, 32
# Traces spent on tightening bounds for one form, before bounds are simply accepted.
_PATIENCE = 12
_LONGEST_WAIT = 256
# Growth that a confirmed fit covers without a fresh trace.
_SMALL_GROWTH = 1.25
# How much larger than any so far a step of several forwards may be, once it has begun.
_SUDDEN_GROWTH = 8
_RIVAL_ROUNDS = 3


@dataclass
class _FormEntry:
    """What is known of one form of step: one entry point, set of dtypes and modes."""

    families: OrderedDict[Hashable, TraceFamily] = field(default_factory=OrderedDict)
    planners: dict[TraceFamily, Planner] = field(default_factory=dict)
    traces: int = 0
    steps: int = 0
    # A layer that departs at every step, as experts do, is traced again ever more rarely.
    wants_trace: bool = False
    outgrown: bool = False
    # Whether its steps have ever differed in size.
    varies: bool = False
    wait: int = 1
    next_trace: int = 0


class PlanCache:
    def __init__(self, options: Options, segment: int) -> None:
        self._options = options
        self._segment = segment
        self._host_seconds = 0.0
        self._learning = learning_plan(options)
        self._forms: OrderedDict[Hashable, _FormEntry] = OrderedDict()
        self._plans: OrderedDict[Hashable, StepPlan] = OrderedDict()
        self.is_empty = True
        self._latest: tuple[Hashable, Dims, Trace] | None = None

    def reprice(self, host_seconds: float) -> None:
        """From now on, replaying an operator takes the host this long."""
        self._host_seconds = host_seconds
        self._plans.clear()

    def forget(self, but_latest: bool = False) -> None:
        latest = self._latest if but_latest else None
        self._forms.clear()
        self._plans.clear()
        self.is_empty = latest is None
        if latest is not None:
            form, dims, trace = latest
            families = OrderedDict({trace.structure(): TraceFamily(dims, trace)})
            self._forms[form] = _FormEntry(families, traces=1, varies=True)

    def plan(self, form: Hashable, dims: Dims, limits: MemoryLimits) -> StepPlan:
        entry = self._forms.get(form)
        if entry is None:
            return self._learning
        self._forms.move_to_end(form)
        entry.steps += 1
        plan = self.lookup(form, dims, limits)
        if entry.wants_trace and entry.steps >= entry.next_trace:
            return self._learning if entry.outgrown else replace(plan, traces=True)
        return plan

    def lookup(self, form: Hashable, dims: Dims, limits: MemoryLimits) -> StepPlan:
        key = form, dims, limits
        if form not in self._forms:
            return self._learning
        if key not in self._plans:
            self._plans[key] = self._work_out(self._forms[form], dims, limits)
        return touch(self._plans, key, _PLANS)

    def _work_out(self, entry: _FormEntry, dims: Dims, limits: MemoryLimits) -> StepPlan:
        found = [(f, e) for f in entry.families.values() if (e := f.estimate(dims)) is not None]
        if not found:
            return self._learning

        latest = next(reversed(entry.families.values()))

        def trust(item: tuple[TraceFamily, CostEstimate]) -> tuple[int, ...]:
            family, estimate = item
            # Forwards that backward never came for were a one-off, unless the last trace had them.
            is_usual = family is latest or not family.trace.unread_calls
            return is_usual, len(family.trace.calls), dims in family.samples, estimate.is_tight

        # Among equals the latest trace wins, with room for the largest of the others.
        family, estimate = max(reversed(found), key=trust)
        planner = self._planner(entry, family)
        rivals = [item for item in found if trust(item) == trust((family, estimate))]
        margin = limits.margin + estimate.margin
        if len(rivals) > 1:
            peaks = [self._planner(entry, f).plain(e.costs, limits).profile for f, e in rivals]
            own = planner.plain(estimate.costs, limits).profile
            margin += max(peak.activation_peak for peak in peaks) / own.activation_peak - 1
        is_new = dims not in family.samples
        prediction = planner.decide(estimate.costs, replace(limits, margin=margin), is_new)
        if not prediction.fits and not is_new and len(rivals) > 1:
            prediction = planner.decide(estimate.costs, replace(limits, aim_activations=0))
        varies = entry.varies or dims != family.dims
        spares = self._options.rules.searches and (self._options.has_budget or limits.rest_bytes)
        finish = partial(_with_spare_room, varies=varies) if spares else lambda plan: plan
        others = [(self._planner(entry, f), e.costs) for f, e in rivals if f is not family]
        prediction = finish(prediction)
        if others and prediction.fits:
            prediction = _fitting_all(prediction, others, limits, finish)
        if not is_new:
            return step_plan(prediction, traces=not prediction.is_measured)
        if not prediction.fits:
            return self._learning
        grown = bool(estimate.costs.sizes.sum() > _SMALL_GROWTH * planner.costs.sizes.sum())
        # A trace from a step that had no need to defer its logits lacks those ways.
        ways = [each.trace.loss_heads for each in entry.families.values()]
        lacks_ways = not prediction.is_preferred and any(w > family.trace.loss_heads for w in ways)
        is_loose = (lacks_ways or not estimate.is_tight) and entry.traces < _PATIENCE
        return step_plan(
            prediction, traces=grown or is_loose or not prediction.is_measured, is_exact=False
        )

    def _planner(self, entry: _FormEntry, family: TraceFamily) -> Planner:
        planner = entry.planners.get(family)
        seconds = self._host_seconds
        if planner is None or planner.trace is not family.trace or planner.host_seconds != seconds:
            planner = Planner(family.trace, self._options, self._segment, seconds)
            entry.planners[family] = planner
        return planner

    def learn(
        self,
        form: Hashable,
        dims: Dims,
        trace: Trace,
        limits: MemoryLimits,
        untraced: int = 0,
        recurs: bool = False,
    ) -> Prediction:
        """Take in a trace, and return the course that its step took.

        The last two are those of ``unexplained_bytes``.
        """
        self._forms.setdefault(form, _FormEntry())
        entry = touch(self._forms, form, _FORMS)
        planner = Planner(trace, self._options, self._segment, self._host_seconds)
        ran = planner.as_traced(limits)
        if any(sizes := unexplained_bytes(trace, ran.profile, untraced, recurs)):
            for index, size in zip(trace.unexplained, sizes, strict=True):
                trace.buffers[index].size = size
            planner.costs = trace.costs()
            ran = planner.same_choices(ran, planner.costs, limits)
        self.is_empty = False
        structure, self._latest = trace.structure(), (form, dims, trace)
        if structure in entry.families:
            entry.families[structure].add(dims, trace)
        else:
            entry.families[structure] = TraceFamily(dims, trace)
        if len(entry.families) > _FAMILIES:
            # The largest stays, as the bound for every smaller shape.
            old = list(entry.families.items())[:-1]
            smallest = min(old, key=lambda item: item[1].samples[item[1].dims].sizes.sum())
            entry.planners.pop(entry.families.pop(smallest[0]), None)
        entry.families.move_to_end(structure)
        entry.varies |= any(old != dims for f in entry.families.values() for old in f.samples)
        entry.traces += 1
        if entry.wants_trace:
            entry.next_trace = entry.steps + entry.wait
            entry.wait = min(2 * entry.wait, _LONGEST_WAIT)
        entry.wants_trace = entry.outgrown = False
        if entry.families[structure].trace is trace:
            entry.planners[entry.families[structure]] = planner
        self._plans.clear()
        return ran

    def awaits_trace(self, form: Hashable) -> bool:
        return form not in self._forms or self._forms[form].wants_trace

    def note_variation(self, form: Hashable) -> None:
        """Steps that begin alike have been seen to differ in size."""
        entry = self._forms.get(form)
        if entry is not None and not entry.varies:
            entry.varies = True
            self._plans.clear()

    def request_retrace(self, form: Hashable, outgrown: bool, at_once: bool = False) -> None:
        """Ask for a fresh trace; at the leanest setting if the step outgrew its plan."""
        entry = self._forms.get(form)
        if entry is not None:
            entry.wants_trace = True
            entry.next_trace *= not at_once
            entry.outgrown |= outgrown
        if outgrown:
            self.note_variation(form)


def _fitting_all(
    prediction: Prediction,
    others: Sequence[tuple[Planner, Costs]],
    limits: MemoryLimits,
    finish: Callable[[Prediction], Prediction],
) -> Prediction:
    """Tighten a plan until it also fits the other courses that such a step has taken."""
    for attempt in range(_RIVAL_ROUNDS + 1):
        over = max(p.carry_over(prediction, costs, limits).profile.excess for p, costs in others)
        if over <= 0:
            break
        aim = (prediction.profile.activation_peak - over) * (attempt < _RIVAL_ROUNDS)
        aimed = replace(prediction.limits, aim_activations=aim)
        prediction = finish(prediction.planner.decide(prediction.costs, aimed, quickly=True))
    return prediction


def _with_spare_room(prediction: Prediction, varies: bool) -> Prediction:
    """Leave room for what a trace cannot show.

    That is what earlier steps took beyond their traces, a mask that picks more rows, a backward
    that it did not see, and later forwards of unknown size.
    """
    planner, costs, limits = prediction.planner, prediction.costs, prediction.limits
    calls = planner.trace.calls
    if planner.trace.selections or limits.rest_bytes:
        room = math.ceil(planner.trace.routing_room(costs))
        wider = replace(limits, margin_bytes=limits.margin_bytes + room)
        most = planner.trace.with_rest(planner.trace.at_most(costs), limits.rest_bytes)
        spare = planner.same_choices(planner.decide(most, wider, quickly=True), costs, limits)
        prediction = spare if spare.fits else prediction
    lean = set(planner.trace.unread_calls if any(prediction.choices) else ())
    last = [call for call in calls if call.forward == calls[-1].forward]
    # A loop that calls the layers itself makes each a forward, but their sizes hang together.
    if varies and len(last) < len(calls) and (len(last) > 1 or last[0].key[1]):
        largest = planner.plain(planner.costs, limits).profile
        if largest.excess + (_SUDDEN_GROWTH - 1) * largest.activation_peak > 0:
            lean.update(range(len(calls) - len(last)))
    leaner = planner.leaner(prediction, lean) if lean else prediction
    return leaner if leaner.fits else prediction


def touch(table: OrderedDict[Hashable, T], key: Hashable, limit: int) -> T:
    """Return ``table[key]``, and forget all but the ``limit`` entries that were used last."""
    table.move_to_end(key)
    while len(table) > limit:
        table.popitem(last=False)
    return table[key]
