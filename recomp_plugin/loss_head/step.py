"""Run one real step's loss head in the way that its plan names, or in the safest."""

from __future__ import annotations

import math
import weakref
from functools import partial
from typing import NamedTuple

from recomp_plugin.devices.meter import Meter
from recomp_plugin.loss_head.cell import make_constants
from recomp_plugin.loss_head.watch import LossWatch
from recomp_plugin.planning.placement import DEFERRED, LossHead
from recomp_plugin.planning.program import KEEP_ALL
from recomp_plugin.planning.step_plan import StepPlan, StepResult
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.tape.tape import Tape

# With no budget, a learning step takes the loss in blocks if the three tensors of the logits' size
# that it would hold need a tenth of the device.
_LARGE_LOGITS = 0.1 / 3
# And of the activations that a budget allows.
_LARGE_IN_A_BUDGET = 0.002


class HeadRules(NamedTuple):
    # The width of the model's logits; 0 if it has none that are wider than its layers.
    vocabulary: int
    # Where the plan does not say, logits of this many bytes have their loss taken in blocks.
    large_logits: float
    # Above these activations, an unplanned step's logits are never made; infinite if it is exact.
    inexact_above: float

    @staticmethod
    def of(
        vocabulary: int, limits: MemoryLimits, device_limit: int | None, exact: bool
    ) -> HeadRules:
        """``device_limit`` is given if there is no budget."""
        room = limits.for_activations()
        large = _LARGE_IN_A_BUDGET * room if device_limit is None else _LARGE_LOGITS * device_limit
        return HeadRules(vocabulary, large, math.inf if exact else room)


class StepHead(LossWatch):
    def __init__(self, rules: HeadRules, tape: Tape, meter: Meter, result: StepResult) -> None:
        super().__init__()
        self.vocabulary, self.tape = rules.vocabulary, tape
        self.on_read = weakref.WeakMethod(self._note_read)
        self._rules, self._meter, self._result = rules, meter, result
        self._plan: StepPlan | None = None
        self._reads = 0

    def follow(self, plan: StepPlan) -> None:
        """Call as a forward begins, and when the step outgrows its plan."""
        self._choose_way(plan)
        if self.head is not None and not self.defers:
            make_constants(self.head)

    def _choose_way(self, plan: StepPlan) -> None:
        self._plan, prediction, outgrown = plan, plan.prediction, self._result.outgrown
        is_planned = plan.loss_head is not LossHead.WHOLE
        is_unsure = outgrown or prediction is None or self.tracer is not None
        if plan.leanest is KEEP_ALL or not (is_planned or is_unsure):
            return
        # A trace of this step must be like the one that it was planned by.
        was_deferred = prediction is not None and prediction.planner.trace.loss_heads & DEFERRED
        self.way = plan.loss_head
        self.least_bytes = 0 if is_planned or was_deferred else self._rules.large_logits
        has_room = prediction is not None and prediction.is_preferred
        if has_room and not outgrown:
            self.way = LossHead.BLOCKS
        elif is_unsure and not (self.way is LossHead.NEVER_MADE and plan.is_exact):
            self.way = LossHead.RESIDENT
            if self._rules.inexact_above < math.inf:
                self.room = partial(_room, self._meter, self._rules.inexact_above)
        self.start()

    def begin_later_forward(self) -> None:
        """An earlier forward's logits make way, and are made again if its backward comes."""
        if self.head is not None:
            self.head.make_room(self._meter.activation_peak)
            for projection in self.head.projections:
                projection.make_way()

    def _note_read(self) -> None:
        """An operator that is not followed has had logits made for it."""
        self._reads += 1
        plan = self._plan
        if self.tracer is not None:
            self.tracer.trace.logit_reads = self._reads
        elif plan and plan.prediction and self._reads > plan.prediction.planner.trace.logit_reads:
            self._result.outgrown = True
            if self.is_on:
                self.follow(plan)


def _room(meter: Meter, limit: float) -> float:
    return limit - meter.read()
