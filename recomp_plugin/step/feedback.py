"""Tell the user what a step was measured to do, beside what was predicted."""

from __future__ import annotations

from recomp_plugin._torch.modes import ALREADY_CHECKPOINTS
from recomp_plugin.budget.guard import Guard
from recomp_plugin.budget.limits import Budget
from recomp_plugin.budget.statics import Statics
from recomp_plugin.config import Options
from recomp_plugin.model.reach import little_to_save
from recomp_plugin.parallel.notices import Notices
from recomp_plugin.planning.foreign import held_by_kernels
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.report.refusal import name_kernels
from recomp_plugin.sizes import MIB, format_bytes

_DRIFT = 2.0


def metrics(
    result: StepResult, afterwards: float, ran: Prediction | None, guard: Guard, options: Options
) -> dict[str, float]:
    """``ran`` is the course that the step took, which for a learning step is not the plan.

    ``afterwards`` is the seconds that were spent on it once its backward had ended.
    """
    rest = result.seconds - result.overhead_seconds
    nan, budget, statics, peak = float("nan"), guard.budget, guard.statics, guard.peak
    if guard.meter.is_blind and ran is not None:
        peak = budget.predicted(ran, statics) - ran.profile.activation_peak + ran.bare_peak
    values = {
        "peak_mib": peak / MIB,
        "predicted_peak_mib": budget.predicted(ran, statics) / MIB if ran else nan,
        "budget_mib": budget.total(statics) / MIB,
        "kept_mib": ran.kept_bytes / MIB if ran else nan,
        "freed_mib": ran.freed_bytes / MIB if ran else nan,
        "overhead_flops_pct": ran.overhead_flops_pct if ran else nan,
        "overhead_time_pct": 0.0
        if rest <= 0
        else 100 * (result.overhead_seconds + afterwards) / rest,
        "offloaded_mib": nan if options.offload is None else result.offloaded_bytes / MIB,
        "step_ms": 1e3 * (result.seconds + afterwards),
    }
    return {f"recompute/{name}": value for name, value in values.items() if value == value}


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
                f"Layer '{changed[0]}' runs other operators than it did, and recomputing now "
                f"costs {new:.1f} FLOPs per byte freed, against {old:.1f} when first planned. "
                "It has been planned again; print the plan to see how.",
            )


def warn_of_layers(notices: Notices, prediction: Prediction) -> None:
    """Of what in them the plan cannot reach."""
    if not prediction.planner.options.rules.recomputes:
        return
    if kernels := held_by_kernels(prediction):
        notices.warn("kernels", name_kernels(kernels))
    elif message := little_to_save(prediction):
        notices.warn("little to save", message)
    for call in prediction.planner.trace.calls:
        if call.has_checkpoint:
            message = f"Recomputation steps aside within '{call.key[0]}': {ALREADY_CHECKPOINTS}."
            notices.warn(ALREADY_CHECKPOINTS, message)


def warn_of_device(
    notices: Notices, budget: Budget, prediction: Prediction, statics: Statics
) -> None:
    predicted = budget.predicted(prediction, statics)
    if predicted > budget.device_limit:
        remedy = "Use a smaller batch with gradient accumulation."
        if budget.inputs.batch <= 1:
            remedy = "Use shorter or smaller inputs."
        remedy += f" With memory_budget={budget.device_limit}, the refusal lists what would fit."
        notices.warn(
            "device",
            f"policy='{prediction.planner.options.policy}' needs {format_bytes(predicted)} at the "
            f"least, but the device has {format_bytes(budget.device_limit)} after its margin, so "
            f"this run may exhaust its memory. {remedy}",
        )
