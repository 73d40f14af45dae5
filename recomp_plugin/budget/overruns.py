"""Say when a step has passed a budget, and see to it that the same cause does not do so again.

Nothing is known of the cause at first, so plans go to the leanest. They come back once a trace has
seen it, or a leanest step has measured it. Invariant: a budget that even the leanest step passes is
refused.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from recomp_plugin.budget.limits import ACTIVATION, MEMORY, Budget
from recomp_plugin.budget.statics import Statics
from recomp_plugin.budget.usage import Usage
from recomp_plugin.errors import BudgetError
from recomp_plugin.parallel.notices import Notices
from recomp_plugin.planning.cache import PlanCache
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.shapes import Dims
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.sizes import format_bytes
from recomp_plugin.step.context import StepContext

# A trace has seen the cause if it accounts for this share of what the step used beyond its plan.
_EXPLAINED = 0.8
# Steps that are traced in wait for it. A lazy gradient penalty commonly comes at every 16th.
_MOST_TRACES = 20


class _Overrun(NamedTuple):
    form: Hashable
    dims: Dims
    ran: Prediction
    calls: int
    # What it used beyond the prediction for ``ran``.
    excess: int
    # The budget that it passed, and its peak as that counts it.
    option: str
    peak: int
    # The room above what a plan keeps that is sure to hold it; infinite if that is not known.
    room: float


class Overruns:
    def __init__(self, budget: Budget, notices: Notices, plans: PlanCache) -> None:
        self._budget, self._notices, self._plans = budget, notices, plans
        self._unexplained: _Overrun | None = None
        # One that only passed the budget if what it left behind was tensors, as a trace will show.
        self._suspected: _Overrun | None = None
        # What earlier overruns have left reserved.
        self._reserve = 0
        self._count = self._traces_left = 0

    def review(
        self,
        context: StepContext,
        result: StepResult,
        ran: Prediction,
        usage: Usage,
        statics: Statics,
    ) -> BudgetError | None:
        """Call for a step that has not been refused for its prediction."""
        overrun = self._overrun(context, result, ran, usage)
        if self._unexplained is not None and overrun is not None:
            peaks = {MEMORY: usage.total, ACTIVATION: usage.activations}
            needs = {option: int(peak + usage.doubt) for option, peak in peaks.items()}
            return self._budget.refuse_measured(overrun.option, needs, ran, statics)
        if result.trace is not None:
            self._take_in_trace()
        elif self._unexplained is not None:
            self._measure(ran, usage, statics)
        elif overrun is not None:
            self._unexplained, self._budget.reserve = overrun, math.inf
            self._traces_left = _MOST_TRACES
        elif usage.lasting:
            whole = usage.with_lasting(statics.device, ran.records)
            self._suspected = self._overrun(context, result, ran, whole)
            if self._suspected is not None:
                self._plans.request_retrace(context.form, outgrown=True, at_once=True)
        if self._unexplained is not None and self._traces_left:
            self._traces_left -= 1
            self._plans.request_retrace(self._unexplained.form, outgrown=True, at_once=True)
        elif self._unexplained is not None and math.isfinite(self._unexplained.room):
            self._settle(int(self._unexplained.room))
        if overrun is not None:
            self._warn(overrun)
        return None

    def _overrun(
        self, context: StepContext, result: StepResult, ran: Prediction, usage: Usage
    ) -> _Overrun | None:
        for option, size in self._budget.sizes.items():
            peak = usage.total if option == MEMORY else usage.activations
            if peak - usage.doubt > size:
                excess = max(usage.activations - _bare_peak(ran), peak - size)
                room = math.inf if result.grows_with_plan else _bare_peak(ran) - ran.kept_bytes
                step = context.form, context.dims, ran, result.calls
                return _Overrun(*step, excess, option, peak, room + excess)
        return None

    def _warn(self, overrun: _Overrun) -> None:
        self._count += 1
        budget = format_bytes(self._budget.sizes[overrun.option])
        self._notices.warn(
            f"overrun {self._count}",
            f"A step peaked at {format_bytes(overrun.peak)}, past the {overrun.option} of "
            f"{budget}: it held more than the steps that it was planned from. The plan has been "
            "tightened, and if such a step passes the budget again, BudgetError will be raised.",
        )

    def _take_in_trace(self) -> None:
        suspected, self._suspected = self._suspected, None
        if suspected is not None and self._left_unexplained(suspected) is not None:
            self._warn(suspected)
        if self._unexplained and (rest := self._left_unexplained(self._unexplained)) is not None:
            self._settle(rest)

    def _left_unexplained(self, overrun: _Overrun) -> int | None:
        """The bytes that traces still do not account for; None if they have not seen the cause."""
        known = self._plans.lookup(overrun.form, overrun.dims, overrun.ran.limits).prediction
        if known is None or len(known.choices) < overrun.calls:
            return None
        again = known.planner.carry_over(overrun.ran, known.costs, known.limits)
        growth = _bare_peak(again) - _bare_peak(overrun.ran)
        return overrun.excess - growth if growth >= _EXPLAINED * overrun.excess else None

    def _measure(self, ran: Prediction, usage: Usage, statics: Statics) -> None:
        """If the cause has come again and fitted, leave it room above whatever a plan keeps."""
        overrun, doubt = self._unexplained, usage.doubt + statics.device.tolerance
        assert overrun is not None
        if usage.activations - _bare_peak(ran) > max(doubt, _EXPLAINED * overrun.excess):
            self._settle(usage.activations - ran.kept_bytes)

    def _settle(self, reserve: int) -> None:
        self._reserve = self._budget.reserve = max(self._reserve, reserve)
        self._unexplained = None


def _bare_peak(prediction: Prediction) -> int:
    """With no margin."""
    return max(prediction.course.forward, prediction.course.backward)
