"""A plan made before training, with static state and the largest batch beside it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from recomp_plugin.planning.planner import Prediction
from recomp_plugin.report import frontier, plots
from recomp_plugin.report.plan import Plan
from recomp_plugin.report.text import paragraph, table
from recomp_plugin.sizes import format_bytes


@dataclass(frozen=True)
class Footprint:
    """What a device holds beside a step's activations, and the budgets, all in bytes."""

    static: Mapping[str, int]
    optimizer_step: int
    memory_budget: int | None
    activation_budget: int | None

    @property
    def static_bytes(self) -> int:
        return sum(self.static.values())

    def peak(self, prediction: Prediction) -> int:
        """As ``memory_budget`` counts it, through the optimizer's step."""
        beside = self.static_bytes - self.static["gradients"]
        return beside + prediction.peak_with_update(self.optimizer_step)

    def holds(self, prediction: Prediction) -> bool:
        return prediction.fits and self.peak(prediction) <= (self.memory_budget or math.inf)


class LargestBatch(NamedTuple):
    """The most examples that fit under a policy, and that step's peak and cost if any do."""

    batch: int
    peak_bytes: int | None
    overhead_flops_pct: float | None


class Forecast(Plan):
    """What ``plan_model`` returns. ``largest_batches`` is empty without a budget."""

    def __init__(self, prediction: Prediction, footprint: Footprint) -> None:
        super().__init__(prediction)
        self.footprint = footprint
        self.title = ""
        self.largest_batches: dict[str, LargestBatch] = {}
        self.remarks: list[str] = []

    @property
    def peak_bytes(self) -> int:
        """The predicted peak with static state, as ``memory_budget`` counts it."""
        return self.footprint.peak(self.prediction)

    @property
    def fits(self) -> bool:
        return self.footprint.holds(self.prediction)

    def to_dict(self) -> dict[str, Any]:
        largest = self.largest_batches.items()
        return super().to_dict() | {
            "model": self.title,
            "fits": self.fits,
            "peak_bytes": self.peak_bytes,
            "static_bytes": dict(self.footprint.static),
            "memory_budget_bytes": self.footprint.memory_budget,
            "activation_budget_bytes": self.footprint.activation_budget,
            "largest_batch": {policy: found.batch for policy, found in largest},
        }

    def plot(self, path: str | Path) -> None:
        """Draw the frontier and memory through one step, as .png, .svg or .pdf."""
        footprint = self.footprint
        static = 0 if footprint.memory_budget is None else footprint.static_bytes
        budget = footprint.memory_budget or footprint.activation_budget
        plots.save(
            path,
            frontier.frontier(self.prediction, static, budget),
            frontier.timeline(self.prediction, static, budget),
            self.title,
        )

    def __str__(self) -> str:
        footprint = self.footprint
        state = ", ".join(f"{name} {format_bytes(n)}" for name, n in footprint.static.items())
        lines = [
            self.title,
            f"Static state: {format_bytes(footprint.static_bytes)} ({state})",
            f"Peak with static state: {format_bytes(self.peak_bytes)}. {self._verdict()}",
            *self.remarks,
        ]
        parts = ["\n".join(map(paragraph, lines))]
        if self.largest_batches:
            rows = [
                [
                    policy,
                    str(batch),
                    *(("", "") if peak is None else (format_bytes(peak), f"{pct:.1f}%")),
                ]
                for policy, (batch, peak, pct) in self.largest_batches.items()
            ]
            headers = ["policy", "largest batch", "peak", "extra FLOPs"]
            parts.append(f"The largest batch that fits:\n{table(rows, headers, 'lrrr')}")
        return "\n\n".join([*parts, super().__str__()])

    def _verdict(self) -> str:
        footprint = self.footprint
        budgets = {"memory": footprint.memory_budget, "activation": footprint.activation_budget}
        given = " and ".join(
            f"the {name} budget of {format_bytes(size)}" for name, size in budgets.items() if size
        )
        if not given:
            return "Give a memory budget to see the largest batch that fits under each policy."
        if self.fits:
            return f"It fits {given}."
        if footprint.static_bytes + footprint.optimizer_step > (
            footprint.memory_budget or math.inf
        ):
            return (
                f"It does not fit {given}, which static state and the optimizer's step exceed "
                "alone. Recomputation cannot help with that: shard it (FSDP), train fewer "
                "parameters (LoRA), or use lower precision or an optimizer with less state."
            )
        return f"It does not fit {given}. The plan below is the leanest that the policy allows."
