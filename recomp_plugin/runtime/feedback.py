"""Set what a step was measured to do beside what was predicted, and act on the difference."""

from __future__ import annotations

from collections import deque

from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.runtime.budget import Budget
from recomp_plugin.runtime.context import StepContext
from recomp_plugin.runtime.notices import Notices
from recomp_plugin.runtime.statics import Statics
from recomp_plugin.sizes import MIB, format_bytes

# The C heap also holds the math libraries' buffers, and for each operator its node and its recipe.
_HEAP_NOISE, _HEAP_PER_OPERATOR = MIB, 1024
_RECENT_STEPS = 8
_DRIFT = 2.0


def metrics(
    result: StepResult, afterwards: float, ran: Prediction | None, budget: Budget, statics: Statics
) -> dict[str, float]:
    """``ran`` is the course that the step took, which for a learning step is not the plan.

    ``afterwards`` is the seconds that were spent on it once its backward had ended.
    """
    rest = result.seconds - result.overhead_seconds
    nan = float("nan")
    values = {
        "peak_mib": result.peak_bytes / MIB,
        "predicted_peak_mib": budget.predicted(ran, statics) / MIB if ran else nan,
        "budget_mib": budget.total(statics) / MIB,
        "kept_mib": ran.kept_bytes / MIB if ran else nan,
        "freed_mib": ran.freed_bytes / MIB if ran else nan,
        "overhead_flops_pct": ran.overhead_flops_pct if ran else nan,
        "overhead_time_pct": 0.0
        if rest <= 0
        else 100 * (result.overhead_seconds + afterwards) / rest,
        "step_ms": 1e3 * (result.seconds + afterwards),
    }
    return {f"recompute/{name}": value for name, value in values.items() if value == value}


class Overruns:
    """Tightens the budget by whatever planned steps use beyond their prediction."""

    def __init__(self, budget: Budget, notices: Notices) -> None:
        self._budget = budget
        self._notices = notices
        self._recent = deque([0], maxlen=_RECENT_STEPS)

    def tighten(self, context: StepContext, result: StepResult, statics: Statics) -> bool:
        budget, prediction = self._budget, context.plan.prediction
        if prediction is None or context.is_preparing or not statics.device.counts_allocations:
            return False
        if not prediction.planner.options.rules.recomputes:
            return False
        predicted = budget.predicted(prediction, statics)
        # Sampling can miss the peak, but the level at which backward starts is always read.
        beside = (
            statics.fixed
            - statics.optimizer
            + statics.optimizer_present
            + budget.other_allocated_bytes
        )
        beside += (
            context.gradients_at_backward + context.limits.leftover_bytes + context.signature.size
        )
        excess = max(
            result.peak_bytes - predicted, result.bytes_at_backward - beside - prediction.kept_bytes
        )
        on_host = not statics.device.counts_only_tensors
        excess -= on_host * _HEAP_PER_OPERATOR * len(prediction.costs.flops)
        # A library that grows a buffer does so once, so on CPU an excess must be seen twice.
        # New shapes grow them again and again, so with those it must be twice running.
        before = max(self._recent) if context.plan.is_exact else self._recent[-1]
        self._recent.append(excess)
        excess = min(excess, before) if on_host else excess
        if excess <= budget.unexplained + _HEAP_NOISE * on_host:
            return False
        limit = budget.total(statics)
        over = predicted + excess > limit or prediction.profile.excess + excess > budget.unexplained
        if not over:
            return False
        budget.unexplained = excess
        self._notices.warn(
            "overrun",
            f"A step used {format_bytes(excess)} more than predicted, which takes its peak to "
            f"about {format_bytes(predicted + excess)}, past the budget of {format_bytes(limit)}. "
            "The plan has been tightened by that much.",
        )
        return True

    def explain(self, before: Prediction, planner: Planner) -> None:
        """A new trace may show where the excess came from; it must not then count twice."""
        budget = self._budget
        if budget.unexplained:
            now = planner.plain(planner.costs, before.limits).profile.activation_peak
            growth = max(0, now - before.plain.activation_peak)
            budget.unexplained = max(0, budget.unexplained - growth)


def check_drift(notices: Notices, before: Prediction, after: Prediction) -> None:
    """Warn if the same shape, traced again, has spans that are much dearer than they were."""
    if min(before.freed_bytes, after.freed_bytes, before.replayed_flops) <= 0:
        return
    old, new = (
        prediction.replayed_flops / prediction.freed_bytes for prediction in (before, after)
    )
    if new > _DRIFT * old and after.overhead_flops_pct > before.overhead_flops_pct + 1:
        known = {layer.graph for layer in before.planner.layers}
        changed = [layer.call.key[0] for layer in after.planner.layers if layer.graph not in known]
        if changed:
            notices.warn(
                "drift",
                f"Anchor drift in '{changed[0]}': its operators have changed, and the dropped "
                f"spans now cost {new:.1f} FLOPs per byte, against {old:.1f} when first planned. "
                "They have been planned again; print the plan to see which.",
            )


def warn_of_device(
    notices: Notices, budget: Budget, prediction: Prediction, statics: Statics
) -> None:
    predicted = budget.predicted(prediction, statics)
    if predicted > budget.device_limit:
        notices.warn(
            "device",
            f"policy='{prediction.planner.options.policy}' needs {format_bytes(predicted)} at the "
            f"least, but the device has {format_bytes(budget.device_limit)} after its margin, so "
            "this run may exhaust its memory. Use a smaller batch with gradient accumulation.",
        )
