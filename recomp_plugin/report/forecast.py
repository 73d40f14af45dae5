"""A plan made before training, with static state and the largest batch beside it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.timeline import MemoryLimits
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
    # Of ``memory_budget``, what is left free; and the share by which a prediction is raised.
    reserve: int = 0
    margin: float = MemoryLimits.margin
    assumptions: Sequence[str] = ()

    @property
    def static_bytes(self) -> int:
        return sum(self.static.values())

    @property
    def usable(self) -> float:
        return (self.memory_budget or math.inf) - self.reserve

    @property
    def is_full(self) -> bool:
        """Whether no step at all can fit."""
        return self.static_bytes + self.optimizer_step >= self.usable

    def limits(self) -> MemoryLimits:
        gradients = self.static["gradients"]
        total = self.usable - self.static_bytes + gradients
        return MemoryLimits(
            self.activation_budget or math.inf, total, gradients, margin=self.margin
        )

    def peak(self, prediction: Prediction) -> int:
        """As ``memory_budget`` counts it, through the optimizer's step."""
        beside = self.static_bytes - self.static["gradients"]
        return beside + prediction.peak_with_update(self.optimizer_step)

    def holds(self, prediction: Prediction) -> bool:
        return prediction.fits and self.peak(prediction) <= self.usable


class LargestBatch(NamedTuple):
    """The most examples or tokens that fit a policy, and that step's peak and cost if any do."""

    batch: int
    peak_bytes: int | None
    overhead_flops_pct: float | None


class Forecast(Plan):
    """What ``plan_model`` returns. The largest sizes need a budget."""

    def __init__(self, prediction: Prediction, footprint: Footprint) -> None:
        super().__init__(prediction)
        self.footprint = footprint
        self.title = ""
        self.largest_batches: dict[str, LargestBatch] = {}
        self.largest_sequences: dict[str, LargestBatch] = {}
        self.remarks: list[str] = []
        # If it does not fit, changes that would each make it.
        self.remedies: list[str] = []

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
            "largest_sequence": {p: found.batch for p, found in self.largest_sequences.items()},
            "reserved_bytes": self.footprint.reserve,
            "assumptions": list(self.footprint.assumptions),
            "remedies": list(self.remedies),
        }

    def plot(self, path: str | Path) -> None:
        """Draw the frontier and memory through one step, as .png, .svg or .pdf."""
        footprint = self.footprint
        static = 0 if footprint.memory_budget is None else footprint.static_bytes
        budget = int(footprint.usable) if footprint.memory_budget else footprint.activation_budget
        plots.save(
            path,
            frontier.frontier(self.prediction, static, budget),
            frontier.timeline(self.prediction, static, budget),
            self.title,
        )

    def __str__(self) -> str:
        """One screen, the verdict first. ``spans`` gives the rest."""
        footprint = self.footprint
        state = ", ".join(f"{name} {format_bytes(n)}" for name, n in footprint.static.items())
        lines = [
            self._verdict(),
            self.title,
            f"Static state: {format_bytes(footprint.static_bytes)} ({state})",
            f"Assumed: {' '.join(footprint.assumptions)}",
            *self.remarks,
        ]
        parts = ["\n".join(map(paragraph, lines))]
        if self.largest_batches and not footprint.is_full:
            parts.append(self._largest())
        return "\n\n".join([*parts, self.summary()])

    def _largest(self) -> str:
        title, headers = "The largest batch that fits", ["policy", "batch", "peak", "extra FLOPs"]
        columns = [self.largest_batches]
        if self.largest_sequences:
            title += " at this length, and the longest at this batch"
            headers += ["tokens", *headers[2:]]
            columns.append(self.largest_sequences)
        rows = [[policy] for policy in self.largest_batches]
        for row in rows:
            for size, peak, pct in (column[row[0]] for column in columns):
                row += [
                    str(size),
                    *(("", "") if peak is None else (format_bytes(peak), f"{pct:.1f}%")),
                ]
        return f"{title}:\n{table(rows, headers, 'l')}"

    def _verdict(self) -> str:
        footprint, peak = self.footprint, format_bytes(self.peak_bytes)
        budgets = {"memory": footprint.memory_budget, "activation": footprint.activation_budget}
        given = " and ".join(
            f"the {name} budget of {format_bytes(size)}" for name, size in budgets.items() if size
        )
        if not given:
            return f"It peaks at {peak} with static state. Give a memory budget to see what fits."
        if footprint.reserve:
            given += f", of which {format_bytes(max(0, footprint.usable))} is usable"
        if self.fits:
            return f"It fits {given}. It peaks at {peak} with static state."
        text = f"It does not fit {given}: the lowest-memory plan peaks at {peak}."
        if footprint.is_full:
            text += " Recomputation cannot help, since static state leaves no room."
        if self.remedies:
            return f"{text} It would with any of: {'; '.join(self.remedies)}."
        return f"{text} No one change is enough: try --lora, --quantize and --shards together."
