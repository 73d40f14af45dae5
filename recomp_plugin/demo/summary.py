"""The closing lines of a run: the loss, the memory saved and the time paid."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import lightning as L
from tabulate import tabulate

from recomp_plugin.sizes import MIB, format_bytes

if TYPE_CHECKING:
    from recomp_plugin import SelectiveRecompute

_WINDOW = 1000  # medians are taken over this many of the latest steps


class Summary(L.Callback):
    """Follows the metrics of ``recompute`` and prints what the run saved and paid.

    It goes after ``recompute`` among the callbacks. With ``None`` it prints the loss alone.
    """

    def __init__(self, recompute: SelectiveRecompute | None, policy: str | None) -> None:
        self.recompute = recompute
        self.policy = policy
        self.first_loss: float | None = None
        self.peaks = {"peak_mib": 0.0, "predicted_peak_mib": 0.0}
        self.engine: str | None = None
        # For the table of a sweep; empty until the run has ended.
        self.row: dict[str, str] = {}
        self.later_steps: deque[dict[str, float]] = deque(maxlen=_WINDOW)

    def on_train_batch_end(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        metrics = {} if self.recompute is None else self.recompute.metrics
        step = {key.removeprefix("recompute/"): value for key, value in metrics.items()}
        if self.first_loss is not None and not self.later_steps:
            # On CPU the first step's sample includes the libraries' start-up and the trace.
            self.peaks["peak_mib"] = 0.0
        self.peaks = {key: max(peak, step.get(key, 0.0)) for key, peak in self.peaks.items()}
        if self.first_loss is None:
            # The first step learns the layers at the leanest setting, so it says nothing about
            # what the plan saves or costs.
            self.first_loss = float(trainer.callback_metrics["train/loss"])
        else:
            self.later_steps.append(step)
        plan = None if self.recompute is None else self.recompute.plan
        if plan is not None and plan.engine != self.engine:
            # The summary is of the engine that the run ends on.
            self.engine = plan.engine
            while len(self.later_steps) > 1:
                self.later_steps.popleft()

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        folder = trainer.log_dir  # A broadcast, so every rank must ask, and as often.
        if not trainer.is_global_zero or self.first_loss is None:
            return
        last_loss = float(trainer.callback_metrics["train/loss"])
        rows = [("Loss", f"{self.first_loss:.4f} -> {last_loss:.4f}")]
        self.row = {"Last loss": f"{last_loss:.4f}"}
        if self.recompute is not None:
            self.row["Peak"] = _size(self.peaks["peak_mib"])
            if self.later_steps:
                saved, paid, took = (
                    median(step[key] for step in self.later_steps)
                    for key in ("freed_mib", "overhead_time_pct", "step_ms")
                )
                self.row |= {
                    "Saved": _size(saved),
                    "Overhead": f"{paid:.1f}%",
                    "Step": f"{took:.0f} ms",
                }
            rows += trade_rows(self.later_steps, **self.peaks)
            if self.engine is not None:
                rows.append(("Engine", self.engine))
        if folder is not None and (Path(folder) / "metrics.csv").is_file():
            rows.append(("Metrics", str(Path(folder) / "metrics.csv")))
        steps = f"{trainer.global_step} step{'s' if trainer.global_step != 1 else ''}"
        policy = "without the plugin" if self.policy is None else f"with policy={self.policy}"
        print(f"\nSummary of {steps} {policy}")
        print(tabulate(rows, tablefmt="plain", disable_numparse=True), flush=True)


def trade_rows(
    steps: Sequence[Mapping[str, float]], peak_mib: float, predicted_peak_mib: float
) -> list[tuple[str, str]]:
    """Return the rows on memory and time: medians over ``steps``, beside the run's own peaks."""
    # Both, because samples can miss the true peak.
    peak = f"{_size(peak_mib)} sampled, {_size(predicted_peak_mib)} predicted, with static state"
    if not steps:
        unknown = "unknown: the first step only learns the layers, so train for two or more"
        return [("Memory saved", unknown), ("Peak memory", peak), ("Time paid", unknown)]

    def typical(key: str) -> float:
        return median(step[key] for step in steps)

    freed, kept = typical("freed_mib"), typical("kept_mib")
    share = freed / (freed + kept) if freed else 0.0
    time, flops = typical("overhead_time_pct"), typical("overhead_flops_pct")
    return [
        ("Memory saved", f"{_size(freed)} of {_size(freed + kept)} of activations ({share:.0%})"),
        ("Peak memory", peak),
        ("Time paid", f"{time:.1f}% more time, {flops:.1f}% more FLOPs"),
        ("Step time", f"{typical('step_ms'):.0f} ms"),
    ]


def _size(mib: float) -> str:
    return format_bytes(mib * MIB)
