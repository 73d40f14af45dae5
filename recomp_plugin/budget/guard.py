"""Hold whole iterations to their limits: measure each, explain what it took, and plan for that.

Invariant: every moment from ``attach`` on falls in one measured stretch: a step, an update, or the
time between those. One that exceeds a budget is warned of or refused.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from recomp_plugin._torch.tensors import Deferred
from recomp_plugin.budget.counting import Counting
from recomp_plugin.budget.headroom import Headroom
from recomp_plugin.budget.limits import ACTIVATION, DEVICE, MEMORY, Budget
from recomp_plugin.budget.statics import Statics
from recomp_plugin.budget.surprises import Surprise, Surprises
from recomp_plugin.budget.updates import Updates
from recomp_plugin.budget.watch import StepWatch, Usage
from recomp_plugin.config import Options
from recomp_plugin.devices.meter import Peak
from recomp_plugin.errors import BudgetError
from recomp_plugin.parallel.notices import Notices
from recomp_plugin.parallel.parallelism import Parallelism
from recomp_plugin.planning.cache import PlanCache
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.shapes import Dims
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.sizes import format_bytes
from recomp_plugin.tape.storage import storage_of

_TIGHTENED = (
    "it held more than the steps that it was planned from. The plan has been tightened, and if "
    "none fits such a step, BudgetError will be raised."
)
_ONLY_FIRST = "it was being traced or compiled, and later steps like it will not be."
_GROWN = (
    "your code holds {} more than at the step before, and no plan makes up for that. If the next "
    "step finds the same, BudgetError will be raised."
)
_NO_PLAN = "no plan changes what runs there. If that happens again, BudgetError will be raised."
_NO_PLAN_AGAIN = "that is the second time, so the budget is refused."


@dataclass
class Finished:
    """A step, as far as its memory goes."""

    form: Hashable
    dims: Dims
    input_bytes: int
    # The course that it was predicted, or traced, to take.
    ran: Prediction
    # What it held for backward by its plan, whatever else it did.
    kept: int
    was_traced: bool
    # Whether it had no plan, and so took the least that it could.
    is_learning: bool
    has_compiled: bool


class Guard:
    def __init__(
        self,
        model: nn.Module,
        options: Options,
        list_optimizers: Callable[[], Sequence[Optimizer]],
        parallel: Parallelism,
        plans: PlanCache,
        notices: Notices,
    ) -> None:
        self._model, self._options, self._parallel = model, options, parallel
        self._notices = notices
        # Whether what a traced step leaves behind is made by every step; and until that is known,
        # the least of other tensors that the next step will find if it is not.
        self.lasting_recurs, self._other_to_come = False, 0
        self.updates = Updates(model, list_optimizers, self._before_update, self._after_update)
        self.statics = Statics(model, self.updates.optimizers(), parallel)
        self.counting = Counting(options, notices)
        self.meter = self.counting.meter_for(self.statics)
        self.headroom = Headroom(notices)
        self.budget = Budget(options, self.statics, self.headroom, self.meter)
        self.surprises = Surprises(plans)
        # The most that was allocated since the last update, or the last step if that came later.
        self.peak = 0
        self.on_update: Callable[[int], None] | None = None
        self.before_update: Callable[[], None] | None = None
        self._between, self.has_stepped = 0, False
        # The outputs of the last step, and of the one that is running.
        self._leftovers: list[weakref.ref[UntypedStorage]] = []
        self._outputs = self._leftovers
        # The level when a ``step()`` block began, and how much of it would pass.
        self._block: tuple[int, int] | None = None
        # Budgets that have been exceeded outside the steps; and one that has been so again.
        self._exceeded_outside: set[str] = set()
        self._refused_outside: str | None = None
        self._overruns, self.was_refused = 0, False
        # Of the last step, until it has been judged.
        self.watch: StepWatch | None = None
        # The last step, from its review until the next begins.
        self.last: Finished | None = None

    @property
    def _is_in_step(self) -> bool:
        return self.watch is not None and self.watch.is_open

    def close(self, last_work: str = "Work after the last step") -> None:
        self.updates.remove()
        if not self.was_refused:
            self._measure_between(last_work)
        self.meter.counter.close()

    def take_census(self) -> None:
        self.statics = Statics(self._model, self.updates.optimizers(), self._parallel)
        if self.statics.device is not self.meter.device or self.counting.has_news:
            self.meter.counter.close()
            self.meter = self.counting.meter_for(self.statics)
            self.budget.measure_device(self.statics, self.meter)
        else:
            known = self.statics.present() + self.statics.gradients_present()
            self.meter.adopt(self.statics.addresses(), known)

    def count_too(self, others: Sequence[nn.Module]) -> None:
        known = self.statics.present() + self.statics.gradients_present()
        self.meter.adopt(self.statics.addresses(others), known)

    def follow_model(self) -> None:
        """It may have moved since it was attached. From the first step on, steps notice that."""
        first = None if self.has_stepped else next(self._model.parameters(), None)
        if first is not None and not first.is_cpu and not self.meter.device.is_asynchronous:
            self.take_census()

    def make_room_for(self, size: int) -> None:
        """Work before the first step may add ``size`` bytes. What that splits up stays so."""
        if self.meter.device.fragments():
            peak, limit = self.meter.peek() + size, self.budget.device_limit
            self.headroom.make_room(self.meter.device, peak, limit, shapes_change=False)

    def ceiling(self, start: int) -> float:
        """The level that work may reach which began at the level ``start``, and has no plan."""
        return min(self.budget.device_limit, self._ceiling_of_budgets(start))

    def _ceiling_of_budgets(self, start: int) -> float:
        sizes, start = self.budget.sizes, self.meter.beside if self._is_in_step else start
        return min(sizes.get(MEMORY, math.inf), start + sizes.get(ACTIVATION, math.inf))

    def room_before_failure(self) -> float:
        """If the running step takes more than this, it is refused or runs out of memory."""
        device, level = self.meter.device, self.meter.peek()
        # Ranks refuse a budget together, when their step has ended. A CPU may swap.
        binds = self._options.rules.recomputes and not self._parallel.agrees
        in_budgets = self._ceiling_of_budgets(level) - level if binds else math.inf
        return min(in_budgets, device.memory().free if device.is_asynchronous else math.inf)

    def note_outputs(self, outputs: list[Tensor]) -> None:
        """The caller may hold these through the next step's forward."""
        self._outputs = [weakref.ref(s) for s in map(_memory_of, outputs) if s is not None]

    def passing_bytes(self) -> tuple[int, int]:
        """The gradients now; and those with what is left of the last step's outputs."""
        gradients = self.statics.gradients_present()
        return gradients, gradients + _bytes_alive(self._leftovers)

    # Measure.

    def begin_block(self) -> None:
        """What a ``step()`` block runs before the model is part of the step."""
        if ACTIVATION in self.budget.sizes:
            self._measure_between("Work between two steps")
            self._leftovers = self._outputs
            self._block = self.meter.level, self.passing_bytes()[1]

    def end_block(self) -> None:
        self._block = None

    def begin_step(self, outstanding: int) -> MemoryLimits:
        """``outstanding`` is the activations that are held for other steps' backward."""
        statics, meter, budget = self.statics, self.meter, self.budget
        top, self.has_stepped = self._measure_between("Work between two steps"), True
        self.peak, self._between, self._leftovers = self._between, 0, self._outputs
        (gradients, passing), held = self.passing_bytes(), 0
        if self._block is not None:
            (level, was_passing), self._block = self._block, None
            held = max(0, meter.level - passing - (level - was_passing))
            self._check_outside(ACTIVATION, top - level, "A step's work before the model")
        known = statics.present()
        meter.allow_for(known + passing)
        meter.start_step(passing)
        self.watch, self.last = StepWatch(meter, statics.communication), None
        budget.begin_step(statics, meter, meter.level - known - passing, held)
        budget.holds_gradients |= gradients > 0
        if budget.other_allocated_bytes < self._other_to_come:  # So it was the caller's.
            self.lasting_recurs = True
            self.surprises.forget_traces()
        self._other_to_come = 0
        # Rounded, so that a retained loss does not make every limit a new one.
        leftovers, stale = (passing - gradients) >> 12 << 12, self.updates.gradients_are_stale
        return budget.limits(statics, not gradients, leftovers, stale, outstanding)

    def end_step(self) -> StepWatch:
        watch, self.watch = self.watch, None
        assert watch is not None
        self.meter.skips_peaks = self.meter.device.marks_trials()
        return watch

    def note_lasting(self, left: int, ran: Prediction) -> int:
        """Of the activations that a traced step has ``left``, those that no operator made, such as
        a library's buffer. They will be among the other tensors of the next step."""
        known = max(ran.profile.at(ran.planner.trace.end), _bytes_alive(self._outputs))
        lasting = max(0, left - known - self.statics.communication_after_backward())
        if self.lasting_recurs:
            return 0
        margin = ran.profile.activation_peak - ran.bare_peak
        if not ran.planner.trace.retains_graph and lasting > margin:
            self._other_to_come = self.budget.other_allocated_bytes + lasting // 2
        self.budget.add_other(lasting, self.statics)
        return lasting

    def _measure_between(self, what: str) -> int:
        before, peaks = self.meter.level, [0, 0]
        self.meter.read(into=peaks)
        top = peaks[0]
        if self.watch is not None:  # No backward has ended that step.
            before, top, self.watch = 0, max(top, self.watch.usage().peak.total), None
        if not self.statics.may_shrink:
            self._between = max(self._between, top)
            # A level that was too high already has been judged with the step that left it.
            if before < top and before <= self.budget.sizes.get(MEMORY, 0):
                self._check_outside(MEMORY, top, what)
        return top

    def _before_update(self) -> None:
        if self.before_update is not None:
            self.before_update()
        if not self._is_in_step:
            self._measure_between("Work after backward")
            # Ranks can only agree on a refusal when their next step ends.
            if self._refused_outside and self.last is not None and not self._parallel.agrees:
                self.was_refused = True
                raise self._refuse_outside(self.last.ran)

    def _after_update(self) -> None:
        if self._is_in_step:  # It counts as the step's own.
            return
        self.meter.read(into=(peaks := [0, 0]))
        top, update, self._between = max(self._between, peaks[0]), peaks[0], 0
        if self.on_update is not None:
            self.on_update(top)
        if update > self.budget.sizes.get(MEMORY, math.inf):
            self.budget.note_update(update - self.meter.level)
            self._check_outside(MEMORY, update, "The optimizer's step")

    # Explain.

    def _check_outside(self, option: str, peak: int, what: str) -> None:
        self.budget.note_floor(option, peak)
        if peak > self.budget.sizes.get(option, math.inf):
            is_again = option in self._exceeded_outside and self._options.rules.recomputes
            self._exceeded_outside.add(option)
            self._refused_outside = option if is_again else self._refused_outside
            self._warn(what, option, peak, _NO_PLAN_AGAIN if is_again else _NO_PLAN)

    def _refuse_outside(self, ran: Prediction) -> BudgetError:
        option, self._refused_outside = self._refused_outside, None
        assert option is not None
        return self.budget.refuse(option, ran, self.statics)

    def review(self, step: Finished, usage: Usage) -> BudgetError | None:
        """Call for a step that has not been refused for its prediction."""
        ran, peak, self.last = step.ran, usage.peak, step
        if self._refused_outside is not None:
            return self._refuse_outside(ran)
        if not self._options.rules.recomputes:
            return None
        if (over := self.budget.overrun(peak)) is None:
            # It had room this time, which a larger step may not.
            is_higher = peak.activations > max(
                ran.profile.activation_peak, usage.in_layers.activations
            )
            if is_higher and not step.was_traced and usage.kept <= ran.kept_bytes:
                fields = step.form, step.dims, step.input_bytes, ran, peak.activations
                self.surprises.add(Surprise(*fields, peak.activations - step.kept, False))
            return None
        option, measured, limit = over
        if step.is_learning or step.has_compiled:
            if option != DEVICE:
                self._warn("A first step", option, measured, _ONLY_FIRST)
            return None
        if self.budget.other_growth and not ran.fits:
            self._warn(
                "A step", option, measured, _GROWN.format(format_bytes(self.budget.other_growth))
            )
            return None
        reached = max(peak.activations, ran.bare_peak + measured - limit)
        room = math.inf if self.budget.overrun(usage.in_layers) else reached - step.kept
        surprise = Surprise(step.form, step.dims, step.input_bytes, ran, reached, room)
        return self._take_in(surprise, step, peak)

    def review_later_backward(self) -> BudgetError | None:
        """A backward has run through the graph that the last step kept."""
        if (step := self.last) is None:
            return None
        self.meter.read(into=(peaks := [0, 0]))
        total, activations = peaks
        peak = Peak(total, activations - self.statics.communication)
        self.peak, room = max(self.peak, total), peak.activations - step.kept
        limits = step.ran.limits
        if limits.fresh_gradients or limits.stale_gradients:  # By then they have all arrived.
            room += limits.gradient_bytes * (self.budget.sizes.keys() != {ACTIVATION})
        fields = step.form, step.dims, step.input_bytes, step.ran, peak.activations
        surprise = Surprise(*fields, room, is_traceable=False)
        if step.is_learning:
            self.budget.note_least(peak)
        if self.budget.overrun(peak) is not None and self._options.rules.recomputes:
            return self._take_in(surprise, step, peak)
        self.surprises.add(surprise)
        return None

    # Plan.

    def _take_in(self, surprise: Surprise, step: Finished, peak: Peak) -> BudgetError | None:
        over = self.budget.overrun(peak)
        assert over is not None
        if (left := step.ran.limits.rest_bytes) and step.ran.fits:  # That was not enough.
            surprise.room = max(surprise.room, left + over[1] - over[2])
        may_refuse = over[0] != DEVICE and (step.is_learning or bool(self.surprises))
        is_refused = may_refuse and (step.is_learning or not self._can_fit(surprise))
        self.surprises.add(surprise, step.was_traced and surprise.is_traceable)
        if is_refused:
            self.budget.note_least(peak)
            return self.budget.refuse(over[0], step.ran, self.statics)
        if over[0] != DEVICE:
            self._warn("A step", over[0], over[1], _TIGHTENED)
        return None

    def _can_fit(self, surprise: Surprise) -> bool:
        """Whether a plan that is not in force already may fit such a step."""
        ran = surprise.ran
        if not ran.limits.aim_activations:
            return False
        if math.isinf(surprise.room):
            return True
        costs = ran.planner.trace.with_rest(ran.costs, math.ceil(surprise.room))
        return ran.planner.decide(costs, ran.limits, quickly=True).fits

    def _warn(self, what: str, option: str, peak: int, outlook: str) -> None:
        self._overruns += 1
        self._notices.warn(
            f"overrun {self._overruns}",
            f"{what} peaked at {format_bytes(peak)}, over the {option} of "
            f"{format_bytes(self.budget.sizes[option])}: {outlook}",
        )


def _memory_of(tensor: Tensor) -> Any:
    return tensor.cell if isinstance(tensor, Deferred) else storage_of(tensor)


def _bytes_alive(storages: Sequence[weakref.ref[UntypedStorage]]) -> int:
    alive = set(map(weakref.ref.__call__, storages)) - {None}
    return sum(map(methodcaller("nbytes"), alive))
