"""Answer a user's first questions: what it takes now, what it would otherwise, and at what cost.

Invariant: all figures come from one trace and are on one scale, with no margin for safety.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from recomp_plugin.planning.graph import Checkpoint
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.sizes import MIB, format_bytes

# A peak that is this many times checkpointing's is worth a word to someone who had that on.
_NOTICEABLY_HIGHER = 1.1
# A device has ample room if plain training takes no more than this share of its limit.
_AMPLE = 0.75


@dataclass(frozen=True)
class Surroundings:
    """What a running step's device holds beside it and can give, in bytes."""

    # Weights, optimizer state and the user's other tensors; and what the optimizer's step adds.
    fixed: int
    update: int
    device_limit: int
    knows_optimizer: bool


class Comparison:
    def __init__(self, prediction: Prediction, surroundings: Surroundings | None = None) -> None:
        planner, costs = prediction.planner, prediction.costs
        limits = replace(prediction.limits, margin=0.0, margin_bytes=0, spare_margin=0.0)
        self._planner, self._surroundings = planner, surroundings
        self._now = planner.same_choices(prediction, costs, limits)
        self._plain = planner.plain(costs, limits)

    @cached_property
    def checkpointing(self) -> Prediction:
        """With ``torch.utils.checkpoint`` around every layer."""
        plain, choices = self._plain, [Checkpoint()] * len(self._planner.layers)
        profile = self._planner.timeline.profile(choices, LossHead.WHOLE, plain.costs, plain.limits)
        return replace(plain, choices=choices, profile=profile)

    def lines(self) -> list[str]:
        trace, around = self._planner.trace, self._surroundings
        now = f"Peak now: {_mib(self._now.bare_peak)} of activations"
        if around is not None:
            now += f", {_mib(self._total(self._now, around))} in all"
            now += " before optimizer state" * (not around.knows_optimizer)
        cost = f"Cost in time: about {_extra_time(self._now):.0%} more"
        basis = "" if self._now.costs.seconds.any() else ", going by FLOPs"
        before = "With tiles alone" if trace.tiles else "Without the plugin"
        if not trace.calls or any(call.has_checkpoint for call in trace.calls):
            way = "under the model's own checkpointing"
            return [f"{now}.", f"{before}: {self._peak(self._plain, way)}.", f"{cost}{basis}."]
        return [
            f"{now}.",
            f"{before}: {self._peak(self._plain, 'in plain training')}, "
            f"{self._peak(self.checkpointing, 'with checkpointing')}.",
            f"{cost} than plain training{basis}. Checkpointing costs "
            f"{_extra_time(self.checkpointing):.0%}.",
        ]

    def advice(self) -> list[str]:
        """For a run whose user has left the choice to the default."""
        options, around = self._planner.options, self._surroundings
        lines: list[str] = []
        if around is None or options.has_budget or not options.rules.searches:
            return lines
        was_on = any(call.can_checkpoint for call in self._planner.trace.calls)
        if was_on and self._now.bare_peak > _NOTICEABLY_HIGHER * self.checkpointing.bare_peak:
            lines.append(
                "The peak has gone up, since the plugin has taken over the model's checkpointing "
                "and recomputes less. A memory_budget brings it down."
            )
        is_ample = self._total(self._plain, around) <= _AMPLE * around.device_limit
        if is_ample and any(self._now.choices):
            lines.append(
                'memory_budget="auto" would recompute nothing and save that '
                f"{_extra_time(self._now):.0%}: plain training fits in the device's "
                f"{format_bytes(around.device_limit)}."
            )
        return lines

    def _peak(self, prediction: Prediction, way: str) -> str:
        text, around = f"{_mib(prediction.bare_peak)} {way}", self._surroundings
        return f"{text} ({_mib(self._total(prediction, around))} in all)" if around else text

    @staticmethod
    def _total(prediction: Prediction, around: Surroundings) -> int:
        """As ``memory_budget`` counts it."""
        return around.fixed + prediction.peak_with_update(around.update)


def _extra_time(prediction: Prediction) -> float:
    """As a share of a plain forward and backward; by FLOPs where nothing has been timed."""
    costs = prediction.costs
    is_timed = costs.seconds > 0
    is_timed[prediction.planner.trace.extra_costs] = False
    if not (timed_flops := costs.flops[is_timed].sum()):
        return prediction.overhead_flops_pct / 100
    # A CPU only times the layers' forward, so the rest is taken to run at the same rate.
    plain = costs.seconds[is_timed].sum() * prediction.step_flops / timed_flops
    return float((prediction.replayed_seconds + prediction.stalled_seconds) / plain)


def _mib(size: int) -> str:
    """One unit for all, so that they compare at a glance."""
    return f"{size / MIB:.{1 if size >= 10 * MIB else 2 if size >= MIB else 3}f} MiB"
