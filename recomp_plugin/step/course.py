"""Choose each layer call's program: the plan's, for as long as the step keeps to that."""

from __future__ import annotations

from recomp_plugin.budget.watch import StepWatch
from recomp_plugin.planning.program import CHECKPOINTED, LayerProgram
from recomp_plugin.planning.step_plan import CallKey, PlannedCall, StepPlan, StepResult
from recomp_plugin.tracing.signature import Signature

_SHRUNK = 0.95


class Course:
    def __init__(self, plan: StepPlan, watch: StepWatch) -> None:
        self.plan, self.result = plan, StepResult()
        # Calls into the model after the first, unless a batch has told the size of them all.
        self.later_forwards = 0
        # How often each layer has been called.
        self.counts: dict[str, int] = {}
        # By class, whether the last traced layer would have held much without its checkpoint.
        self.pins_much: dict[type, bool] = {}
        self._watch = watch

    def program(
        self, key: CallKey, planned: PlannedCall | None, signature: Signature
    ) -> LayerProgram:
        """This sets ``result.outgrown`` if the call is more than the plan allows for."""
        plan, result, watch = self.plan, self.result, self._watch
        if plan.prediction is None:
            return plan.leanest
        if planned is None:
            result.outgrown, planned = True, plan.calls.get((key[0], 0))
            if planned is None:
                return plan.leanest
        if signature.form != planned.form or signature.size > planned.most_input_bytes:
            result.outgrown = True
        elif self.later_forwards and signature.size < _SHRUNK * planned.most_input_bytes:
            result.shrank = True
        if watch.reads_layers and not result.outgrown:
            result.outgrown = watch.will_overrun(planned.level)
        if result.outgrown and plan.is_constrained and planned.program is not plan.leanest:
            if key in plan.calls:
                result.lean_calls.add(planned.number)
            return plan.leanest
        return planned.program

    def share(self, name: str) -> float | None:
        """For the next call of a compiled graph under this name; None if the step has no plan."""
        plan, planned = self.plan, self.plan.calls.get((name, self.counts.get(name, 0)))
        if plan.prediction is None:
            return None
        if planned is None or (self.result.outgrown and plan.is_constrained):
            return 0.0 if plan.is_constrained else None
        return planned.program.share

    def with_checkpoint(
        self, program: LayerProgram, planned: PlannedCall | None, kind: type, is_safe: bool
    ) -> LayerProgram:
        """A layer stays checkpointed until it is known to be as lean without."""
        if not is_safe:
            return self.plan.leanest if program is CHECKPOINTED else program
        if program is not self.plan.leanest:
            return program
        needs = self.pins_much.get(kind, True) if planned is None else planned.needs_checkpoint
        return CHECKPOINTED if needs else program
