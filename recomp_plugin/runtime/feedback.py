"""Set what a step was measured to do beside what was predicted, and act on the difference."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from recomp_plugin.planning.planner import Decision, Planner
from recomp_plugin.runtime import device as devices
from recomp_plugin.runtime.budget import Budget
from recomp_plugin.sizes import MIB, format_bytes

if TYPE_CHECKING:
    from recomp_plugin.runtime.engine import Engine
    from recomp_plugin.runtime.step import Step

SAMPLED = "recompute/peak_mib is sampled from the allocator at layer and rebuild boundaries."
# The C heap also holds autograd's nodes and the math libraries' buffers.
_HEAP_NOISE = MIB
_RECENT_STEPS = 8
_DRIFT = 2.0


def metrics(engine: Engine, ran: Decision | None) -> dict[str, float]:
    """``ran`` is the course that the step took, which for a learning step is not the plan."""
    meter, budget, statics = engine.meter, engine.budget, engine.statics
    rest = meter.step_seconds - meter.rebuild_seconds
    nan = float("nan")
    values = {
        "peak_mib": meter.peak / MIB,
        "predicted_peak_mib": budget.predicted(ran, statics) / MIB if ran else nan,
        "budget_mib": budget.total(statics) / MIB,
        "kept_mib": ran.kept_bytes / MIB if ran else nan,
        "freed_mib": ran.freed_bytes / MIB if ran else nan,
        "overhead_flops_pct": ran.overhead_flops_pct if ran else nan,
        "overhead_time_pct": 0.0 if rest <= 0 else 100 * meter.rebuild_seconds / rest,
        "step_ms": 1e3 * meter.step_seconds,
    }
    return {f"recompute/{name}": value for name, value in values.items() if value == value}


class Overruns:
    """Tightens the budget by whatever planned steps use beyond their prediction."""

    def __init__(self) -> None:
        self._recent = deque([0], maxlen=_RECENT_STEPS)

    def tighten(self, engine: Engine, step: Step, decision: Decision) -> bool:
        budget, statics, meter = engine.budget, engine.statics, engine.meter
        if not devices.counts_allocations(statics.device) or engine.options.policy == "none":
            return False
        if step.is_preparing:
            return False
        predicted, limit = budget.predicted(decision, statics), budget.total(statics)
        # Sampling can miss the peak, but the level at which backward starts is always read.
        beside = statics.fixed - statics.optimizer + statics.optimizer_present + budget.bystanders
        beside += step.gradients_at_turn + step.room.leftover_bytes + step.entry[1].size
        excess = max(meter.peak - predicted, step.level_at_turn - beside - decision.kept_bytes)
        on_host = statics.device.type != "cuda"
        # A library that grows a buffer does so once, so on CPU an excess must be seen twice.
        # New shapes grow them again and again, so with those it must be twice running.
        is_known = step.advice is not None and step.advice.is_exact
        before = max(self._recent) if is_known else self._recent[-1]
        self._recent.append(excess)
        excess = min(excess, before) if on_host else excess
        over = predicted + excess > limit or decision.profile.excess + excess > budget.unexplained
        if not over or excess <= budget.unexplained + _HEAP_NOISE * on_host:
            return False
        budget.unexplained = excess
        engine.warn(
            "overrun",
            f"A step used {format_bytes(excess)} more than predicted, which takes its peak to "
            f"about {format_bytes(predicted + excess)}, past the budget of {format_bytes(limit)}. "
            "The plan has been tightened by that much.",
        )
        return True

    def explain(self, budget: Budget, before: Decision, planner: Planner) -> None:
        """A new trace may show where the excess came from; it must not then count twice."""
        if budget.unexplained:
            now = planner.plain(planner.costs, before.room).profile.activation_peak
            growth = max(0, now - before.plain.activation_peak)
            budget.unexplained = max(0, budget.unexplained - growth)


def check_drift(engine: Engine, before: Decision, after: Decision) -> None:
    """Warn if the same shape, traced again, has spans that are much dearer than they were."""
    if min(before.freed_bytes, after.freed_bytes, before.replayed_flops) <= 0:
        return
    old, new = (decision.replayed_flops / decision.freed_bytes for decision in (before, after))
    if new > _DRIFT * old and after.overhead_flops_pct > before.overhead_flops_pct + 1:
        known = {layer.graph for layer in before.planner.layers}
        changed = [layer.call.key[0] for layer in after.planner.layers if layer.graph not in known]
        if changed:
            engine.warn(
                "drift",
                f"Anchor drift in '{changed[0]}': its operators have changed, and the dropped "
                f"spans now cost {new:.1f} FLOPs per byte, against {old:.1f} when first planned. "
                "They have been planned again; print the plan to see which.",
            )


def warn_of_device(engine: Engine, decision: Decision) -> None:
    budget = engine.budget
    predicted = budget.predicted(decision, engine.statics)
    if predicted > budget.device_limit:
        engine.warn(
            "device",
            f"policy='{engine.options.policy}' needs {format_bytes(predicted)} at the least, but "
            f"the device has {format_bytes(budget.device_limit)} after its margin, so this run may "
            "exhaust its memory. Use a smaller batch with gradient accumulation.",
        )
