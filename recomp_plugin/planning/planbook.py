"""Everything learnt so far, and the plan that it gives for a new step. Its size is bounded."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from recomp_plugin.config import Options
from recomp_plugin.planning.planner import Decision, Planner
from recomp_plugin.planning.shapes import Dims, Estimate, Family
from recomp_plugin.planning.timeline import Room
from recomp_plugin.planning.trace import Trace

_FORMS, _FAMILIES, _DECISIONS = 16, 4, 32
# Traces spent on tightening bounds for one form, before bounds are simply accepted.
_PATIENCE = 12
_LONGEST_WAIT = 256
# Growth that a confirmed fit covers without a fresh trace.
_SMALL_GROWTH = 1.25
# How much larger than any so far a step of several forwards may be, once it has begun.
_SUDDEN_GROWTH = 8


@dataclass(frozen=True)
class Advice:
    """How to run a step: by ``decision``, or at the leanest without one; and whether to trace."""

    decision: Decision | None = None
    trace: bool = True
    is_exact: bool = False


@dataclass
class _Chapter:
    """What is known of one form of step: one entry point, set of dtypes and modes."""

    families: OrderedDict[Hashable, Family] = field(default_factory=OrderedDict)
    planners: dict[Family, Planner] = field(default_factory=dict)
    traces: int = 0
    steps: int = 0
    # A layer that departs at every step, as experts do, is traced again ever more rarely.
    doubted: bool = False
    outgrown: bool = False
    # Whether its steps have ever differed in size.
    varies: bool = False
    wait: int = 1
    next_trace: int = 0


class Planbook:
    def __init__(self, options: Options, segment: int) -> None:
        self._options = options
        self._segment = segment
        self._chapters: OrderedDict[Hashable, _Chapter] = OrderedDict()
        self._advice: OrderedDict[Hashable, Advice] = OrderedDict()

    def advise(self, form: Hashable, dims: Dims, room: Room) -> Advice:
        chapter = self._chapters.get(form)
        if chapter is None:
            return Advice()
        self._chapters.move_to_end(form)
        chapter.steps += 1
        advice = self.lookup(form, dims, room)
        if chapter.doubted and chapter.steps >= chapter.next_trace:
            return Advice() if chapter.outgrown else replace(advice, trace=True)
        return advice

    def lookup(self, form: Hashable, dims: Dims, room: Room) -> Advice:
        key = form, dims, room
        if key not in self._advice:
            self._advice[key] = self._work_out(self._chapters[form], dims, room)
        return _touch(self._advice, key, _DECISIONS)  # type: ignore[no-any-return]

    def _work_out(self, chapter: _Chapter, dims: Dims, room: Room) -> Advice:
        found = [(f, e) for f in chapter.families.values() if (e := f.estimate(dims)) is not None]
        if not found:
            return Advice()

        def trust(item: tuple[Family, Estimate]) -> tuple[Any, ...]:
            family, estimate = item
            calls = family.trace.calls
            complete = not any(call.is_unread for call in calls)
            return complete, len(calls), dims in family.samples, estimate.is_tight

        # Among equals the latest trace wins, with room for the largest of the others.
        family, estimate = max(reversed(found), key=trust)
        planner = self._planner(chapter, family)
        rivals = [item for item in found if trust(item) == trust((family, estimate))]
        margin = room.margin + estimate.margin
        if len(rivals) > 1:
            peaks = [self._planner(chapter, f).plain(e.costs, room).profile for f, e in rivals]
            own = planner.plain(estimate.costs, room).profile
            margin += max(peak.activation_peak for peak in peaks) / own.activation_peak - 1
        decision = planner.decide(estimate.costs, replace(room, margin=margin))
        if not decision.fits and dims in family.samples and len(rivals) > 1:
            decision = planner.decide(estimate.costs, room)
        if self._options.policy == "selective" and self._options.has_budget:
            decision = _hedge(decision, chapter.varies or dims != family.dims)
        if dims in family.samples:
            return Advice(decision, trace=False, is_exact=True)
        if not decision.fits:
            return Advice()
        grown = bool(estimate.costs.sizes.sum() > _SMALL_GROWTH * planner.costs.sizes.sum())
        return Advice(decision, grown or (not estimate.is_tight and chapter.traces < _PATIENCE))

    def _planner(self, chapter: _Chapter, family: Family) -> Planner:
        planner = chapter.planners.get(family)
        if planner is None or planner.trace is not family.trace:
            planner = chapter.planners[family] = Planner(family.trace, self._options, self._segment)
        return planner

    def learn(self, form: Hashable, dims: Dims, trace: Trace) -> Planner:
        """Take in a trace; return the planner for its structure."""
        self._chapters.setdefault(form, _Chapter())
        chapter: _Chapter = _touch(self._chapters, form, _FORMS)
        structure = trace.structure()
        if structure in chapter.families:
            chapter.families[structure].add(dims, trace)
        else:
            chapter.families[structure] = Family(dims, trace)
        if len(chapter.families) > _FAMILIES:
            # The largest stays, as the bound for every smaller shape.
            old = list(chapter.families.items())[:-1]
            smallest = min(old, key=lambda item: item[1].samples[item[1].dims].sizes.sum())
            chapter.planners.pop(chapter.families.pop(smallest[0]), None)
        chapter.families.move_to_end(structure)
        chapter.varies |= len(chapter.families[structure].samples) > 1
        chapter.traces += 1
        if chapter.doubted:
            chapter.next_trace = chapter.steps + chapter.wait
            chapter.wait = min(2 * chapter.wait, _LONGEST_WAIT)
        chapter.doubted = chapter.outgrown = False
        self._advice.clear()
        return self._planner(chapter, chapter.families[structure])

    def note_variation(self, form: Hashable) -> None:
        """Steps that begin alike have been seen to differ in size."""
        chapter = self._chapters.get(form)
        if chapter is not None and not chapter.varies:
            chapter.varies = True
            self._advice.clear()

    def doubt(self, form: Hashable, outgrown: bool) -> None:
        """Ask for a fresh trace; at the leanest setting if the step outgrew its plan."""
        chapter = self._chapters.get(form)
        if chapter is not None:
            chapter.doubted = True
            chapter.outgrown |= outgrown
        if outgrown:
            self.note_variation(form)


def _hedge(decision: Decision, varies: bool) -> Decision:
    """Leave room for what a trace cannot show.

    That is a loss head that picks more rows, a backward that it did not see, and later forwards
    of unknown size.
    """
    planner, costs, room = decision.planner, decision.costs, decision.room
    calls = planner.trace.calls
    if planner.trace.selections:
        roomy = planner.same_choices(
            planner.decide(planner.trace.at_most(costs), room), costs, room
        )
        decision = roomy if roomy.fits else decision
    lean = {index for index, call in enumerate(calls) if call.is_unread and any(decision.choices)}
    last = [call for call in calls if call.forward == calls[-1].forward]
    # A loop that calls the layers itself makes each a forward, but their sizes hang together.
    if varies and len(last) < len(calls) and (len(last) > 1 or last[0].key[1]):
        largest = planner.plain(planner.costs, room).profile
        if largest.excess + (_SUDDEN_GROWTH - 1) * largest.activation_peak > 0:
            lean.update(range(len(calls) - len(last)))
    hedged = planner.leaner(decision, lean) if lean else decision
    return hedged if hedged.fits else decision


def _touch(table: OrderedDict[Hashable, Any], key: Hashable, limit: int) -> Any:
    table.move_to_end(key)
    while len(table) > limit:
        table.popitem(last=False)
    return table[key]
