"""Keep the last step's plan and metrics for the user, and pass them on."""

from __future__ import annotations

from collections.abc import Callable

from recomp_plugin.budget.guard import Guard
from recomp_plugin.parallel.notices import announce
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.report.comparison import Surroundings
from recomp_plugin.report.plan import EngineUse, Plan
from recomp_plugin.report.text import paragraph
from recomp_plugin.sizes import MIB

PEAK = "recompute/peak_mib"


class Reporter:
    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.metrics: dict[str, float] = {}
        self.on_step: Callable[[dict[str, float]], None] | None = None

    def show(self, prediction: Prediction, engines: EngineUse, guard: Guard) -> None:
        last = self.plan
        if last is None or last.prediction is not prediction or last.engines != engines:
            plan = self.plan = Plan(prediction, engines)
            if last is None:
                announce(lambda: _first_report(plan, guard))

    def note_change_of_engine(self) -> None:
        if self.plan is not None:
            announce(lambda: "The native engine has been built, and takes over from this step.")

    def note_peak(self, size: int) -> None:
        """The iteration has gone on after its backward. Hosts that log later see this too."""
        if self.metrics:
            self.metrics[PEAK] = max(self.metrics[PEAK], size / MIB)

    def log(self, metrics: dict[str, float]) -> None:
        self.metrics = metrics
        if self.on_step is not None:
            self.on_step(metrics)


def _first_report(plan: Plan, guard: Guard) -> str:
    statics, budget = guard.statics, guard.budget
    fixed = statics.fixed + budget.other_allocated_bytes
    knows = bool(statics.optimizer or guard.updates.optimizers())
    around = Surroundings(fixed, statics.optimizer_step, budget.device_limit, knows)
    return f"{plan.first_report(around)}\n{paragraph(guard.counting.shortfall)}".rstrip()


class PerUpdate:
    """Of the steps that lead to one update, logs the one that needs most memory."""

    def __init__(
        self, log: Callable[..., None], count: Callable[[], int], is_last: Callable[[], bool] | None
    ) -> None:
        self._log, self._count, self._is_last = log, count, is_last
        self._highest: dict[str, float] = {}

    def note(self, metrics: dict[str, float]) -> None:
        if metrics[PEAK] >= self._highest.get(PEAK, 0):
            self._highest = dict(metrics)
        if self._is_last is None or self._is_last():
            highest, self._highest = self._highest, {}
            self._log(highest, step=self._count())
