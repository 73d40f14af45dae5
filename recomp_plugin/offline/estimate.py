"""The closed forms of one model as text, as JSON and as data for the plots.

The text is ASCII and at most 80 columns wide, so that it survives any terminal or log file.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from recomp_plugin.config import Options
from recomp_plugin.offline import closed_forms as forms
from recomp_plugin.offline.closed_forms import FormulaSpan, Outcome, Transformer
from recomp_plugin.report.plots import Curve, Frontier, MemoryCurves, Point
from recomp_plugin.report.text import table
from recomp_plugin.sizes import format_bytes, parse_size

_WIDTH = 80
_STATIC_REMEDIES = (
    "Shard it (FSDP, ZeRO, tensor parallelism), offload or quantise the optimizer state, "
    "or train fewer parameters (LoRA)."
)


@dataclass(frozen=True)
class Estimate:
    """Whether a model will fit and what each policy will cost.

    Attributes:
        memory_bytes: The budget of one device, static state included.
        max_rho: What ``selective`` drops when there is no budget.
        tflops: The device's achieved speed, in 1e12 FLOPs a second.
        bandwidth: Bytes a second between device and host, each way.
    """

    model: Transformer
    memory_bytes: int | None = None
    max_rho: float = Options.max_rho
    tflops: float | None = None
    bandwidth: float | None = None

    @cached_property
    def policies(self) -> dict[str, Outcome]:
        model = self.model
        if self.memory_bytes is None:
            selective = forms.selective(model, self.max_rho)
        else:
            selective = forms.fit(model, self.memory_bytes - self._static_bytes)
        return {
            "none": forms.plain(model),
            "attention": forms.attention(model),
            "selective": selective,
            "full": forms.full(model),
            "sqrt": forms.segmented(model, self._segments),
        }

    @property
    def static_dominates(self) -> bool:
        """Whether static state outweighs all the activations of plain training."""
        return self._static_bytes > self.policies["none"].peak_bytes

    @property
    def minimum_bytes(self) -> int:
        """The least memory in which some policy fits."""
        return min(map(self._total, (forms.fit(self.model, 0), *self.policies.values())))

    @property
    def verdict(self) -> str:
        """The answer in a few sentences."""
        answer = self._without_budget() if self.memory_bytes is None else self._under_budget()
        if self.memory_bytes is not None and self._static_bytes >= self.memory_bytes:
            return answer
        plain = self._total(self.policies["none"])
        if self.static_dominates:
            answer += (
                f" Static state dominates: it is {self._static_bytes / plain:.0%} of the plain "
                "peak and recomputation cannot help with it, so no policy saves more than "
                f"{1 - self.minimum_bytes / plain:.1%}. {_STATIC_REMEDIES}"
            )
        return answer

    def to_dict(self) -> dict[str, Any]:
        """Every figure of the text, in bytes, FLOPs and milliseconds."""
        model, static, span = self.model, self.model.static_state, self.model.attention_span
        return {
            "model": asdict(model),
            "memory_bytes": self.memory_bytes,
            "minimum_bytes": self.minimum_bytes,
            "static": {
                **asdict(static),
                "total_bytes": static.total_bytes,
                "dominates": self.static_dominates,
            },
            "layer": {
                "bytes": model.layer_bytes,
                "linear_bytes": model.layer_bytes - model.quadratic_bytes,
                "quadratic_bytes": model.quadratic_bytes,
                "quadratic_pct": 100 * model.quadratic_bytes / model.layer_bytes,
                "forward_flops": model.layer_flops,
            },
            "loss_head_bytes": model.head_bytes,
            "step_flops": model.step_flops,
            "policies": {
                name: {
                    "kept_bytes": outcome.kept_bytes,
                    "peak_bytes": outcome.peak_bytes,
                    "total_bytes": self._total(outcome),
                    "extra_flops": outcome.extra_flops,
                    "overhead_flops_pct": self._overhead(outcome),
                    "fits": self._fits(outcome),
                }
                for name, outcome in self.policies.items()
            },
            "tensors": [
                {**asdict(value), "rho": value.rho}
                for value in (*(v for s in model.spans for v in s.values), model.layer_input)
            ],
            "spans": [self._span_dict(span) for span in model.spans],
            "attention_span": None if span is None else self._span_dict(span),
            "sqrt": {
                "segments": self._segments,
                "longest_segment": -(-model.layers // self._segments),
                "whole_segment_peak_bytes": forms.whole_segment_peak(model, self._segments),
            },
            "offload": self._offload(),
            "verdict": self.verdict,
        }

    def __str__(self) -> str:
        sections = [
            _paragraph(self.title),
            self._static_text(),
            self._policy_text(),
            self._span_text(),
            self._sqrt_text(),
            self._offload_text(),
            _paragraph(self.verdict),
        ]
        return "\n\n".join(sections)

    @property
    def title(self) -> str:
        model = self.model
        parts = [
            _count(model.layers, "layer"),
            f"width {model.hidden}",
            _count(model.heads, "head"),
            f"batch {model.batch} x {model.seq} tokens",
            model.dtype,
            "fused attention" if model.flash else "unfused attention",
        ]
        if model.vocab is not None:
            parts.append(f"vocabulary {model.vocab}")
        if model.tensor_parallel > 1:
            kind = "tensor and sequence" if model.sequence_parallel else "tensor"
            parts.append(f"one of {model.tensor_parallel} devices ({kind} parallel)")
        return ", ".join(parts)

    def frontier(self) -> Frontier:
        def point(outcome: Outcome, label: str) -> Point:
            return Point(self._total(outcome), self._overhead(outcome), label)

        marks = {name: point(outcome, name) for name, outcome in self.policies.items()}
        chosen = marks.pop("selective")
        swept = [point(outcome, span.tier) for span, outcome in forms.sweep(self.model)]
        return Frontier(
            points=[marks["none"], *swept],
            policies=list(marks.values()),
            chosen=chosen,
            budget_bytes=self.memory_bytes,
            memory_label="Peak memory with static state",
        )

    def timeline(self) -> MemoryCurves:
        static, step = self._static_bytes, self.model.step_flops

        def curve(policy: str) -> Curve:
            points = forms.timeline(self.model, self.policies[policy].dropped)
            return Curve(policy, [(100 * flops / step, static + size) for flops, size in points])

        label = "FLOPs done (% of a plain step)"
        return MemoryCurves(curve("none"), curve("selective"), self.memory_bytes, static, label)

    @property
    def _static_bytes(self) -> int:
        return self.model.static_state.total_bytes

    @property
    def _segments(self) -> int:
        return forms.best_segments(self.model.layers)

    def _total(self, outcome: Outcome) -> int:
        return self._static_bytes + outcome.peak_bytes

    def _overhead(self, outcome: Outcome) -> float:
        return 100 * outcome.extra_flops / self.model.step_flops

    def _fits(self, outcome: Outcome) -> bool | None:
        return None if self.memory_bytes is None else self._total(outcome) <= self.memory_bytes

    def _span_dict(self, span: FormulaSpan) -> dict[str, Any]:
        return {
            "name": span.name,
            "tier": span.tier,
            "bytes": span.bytes,
            "flops": span.flops,
            "rho": span.rho,
            "dropped_layers": self.policies["selective"].dropped.get(span.name, 0),
        }

    def _times(self, flops: int, size: int) -> dict[str, float | None]:
        tflops, bandwidth = self.tflops, self.bandwidth
        return {
            "recompute_ms": 1e3 * forms.recompute_seconds(flops, tflops) if tflops else None,
            "offload_ms": 1e3 * forms.offload_seconds(size, bandwidth) if bandwidth else None,
        }

    def _offload(self) -> dict[str, Any] | None:
        tflops, bandwidth, span = self.tflops, self.bandwidth, self.model.attention_span
        if not tflops and not bandwidth:
            return None
        return {
            "tflops": tflops,
            "bandwidth_bytes_per_s": bandwidth,
            "layer": self._times(self.model.layer_flops, self.model.layer_bytes),
            "attention_span": None if span is None else self._times(span.flops, span.bytes),
            "break_even_rho": 2e12 * tflops / bandwidth if tflops and bandwidth else None,
        }

    def _cost(self, policy: str) -> str:
        outcome = self.policies[policy]
        return (
            f"{policy} peaks at {format_bytes(self._total(outcome))} "
            f"for {_percent(self._overhead(outcome))} extra FLOPs"
        )

    def _without_budget(self) -> str:
        plain = format_bytes(self._total(self.policies["none"]))
        return f"Plain training peaks at {plain}; {self._cost('selective')}."

    def _under_budget(self) -> str:
        assert self.memory_bytes is not None
        budget, least = format_bytes(self.memory_bytes), _at_least(self.minimum_bytes)
        if self._static_bytes >= self.memory_bytes:
            return (
                f"It does not fit in {budget}, and recomputation cannot help: static state "
                f"dominates, and alone takes {format_bytes(self._static_bytes)}. {_STATIC_REMEDIES}"
            )
        fitting = [name for name, outcome in self.policies.items() if self._fits(outcome)]
        if "none" in fitting:
            return f"It fits in {budget} with no recomputation."
        if fitting:
            cheapest = min(fitting, key=lambda name: self.policies[name].extra_flops)
            return f"It fits in {budget} with recomputation: {self._cost(cheapest)}."
        model = self.model
        remedy = "Use a smaller batch or a shorter sequence"
        if model.head_bytes > model.layer_bytes:
            remedy += f"; the loss head takes {format_bytes(model.head_bytes)}"
        elif 2 * model.quadratic_bytes > model.layer_bytes:
            remedy += ", or fused attention (--flash)"
        return f"It does not fit in {budget}: the lowest-memory policy needs {least}. {remedy}."

    def _static_text(self) -> str:
        static, model = self.model.static_state, self.model
        width = static.total_bytes * model.tensor_parallel / static.parameters
        shared = f" / {model.tensor_parallel}" if model.tensor_parallel > 1 else ""
        text = (
            f"Static state: {format_bytes(static.total_bytes)} "
            f"({static.parameters:,} parameters at {width:.0f} bytes{shared})\n"
            f"  weights {format_bytes(static.weights_bytes)}, "
            f"gradients {format_bytes(static.gradients_bytes)}, "
            f"Adam {format_bytes(static.optimizer_bytes)}\n"
        )
        own = model.element_bytes
        state = "8 Adam state, 4 master copy" if own == 2 else f"{2 * own} Adam state"
        assumed = (
            f"Assumed: {width:.0f} bytes per parameter: {own} weight, {own} gradient, {state}. "
            "Nothing is left for a context or fragmentation."
        )
        text += f"{_paragraph(assumed)}\n"
        if model.vocab is None:
            return text + "Loss head and embedding: left out; add them with --vocab"
        return text + f"Loss head: {format_bytes(model.head_bytes)} at its peak"

    def _policy_text(self) -> str:
        headers = ["policy", "kept", "peak", "with static", "extra FLOPs"]
        rows = []
        for name, outcome in self.policies.items():
            sizes = (outcome.kept_bytes, outcome.peak_bytes, self._total(outcome))
            rows.append([name, *map(_size_cell, sizes), _percent(self._overhead(outcome))])
            if self.memory_bytes is not None:
                rows[-1].append("yes" if self._fits(outcome) else "no")
        if self.memory_bytes is not None:
            headers.append("fits")
        return f"Activations, as kept when forward ends and at their peak\n{_table(rows, headers)}"

    def _span_text(self) -> str:
        model, dropped = self.model, self.policies["selective"].dropped
        rows = []
        for span in model.spans:
            count = dropped.get(span.name, 0)
            choice = {0: "none", model.layers: "all"}.get(count, f"{count}/{model.layers}")
            rows.append([span.name, span.tier, format_bytes(span.bytes), _short(span.rho), choice])
            if len(span.values) > 1:
                for value in span.values:
                    size = format_bytes(value.bytes) if value.saved else "not saved"
                    rows.append([f"- {value.name}", "", size, _short(value.rho), ""])
        anchor = model.layer_input
        rows.append([anchor.name, "anchor", format_bytes(anchor.bytes), _short(anchor.rho), "none"])
        rows.append(["total", "", format_bytes(model.layer_bytes), "", ""])
        table = _table(rows, ["tensor", "tier", "size", "rho", "dropped in"], left=2)
        if model.flash:
            note = "Attention is fused: it saves no s^2 tensor, so there is no attention tier."
        else:
            share = model.quadratic_bytes / model.layer_bytes
            note = f"The s^2 tensors of the attention span are {share:.0%} of the layer."
        heading = "One layer by rho (FLOPs to rebuild per byte), and where selective drops it"
        return f"{heading}\n{table}\n{note}"

    def _sqrt_text(self) -> str:
        model, segments = self.model, self._segments
        if segments == model.layers:
            return "Best sqrt(L) segmentation: one layer a segment, which is full."
        length, longer = divmod(model.layers, segments)
        lengths = f"{length} or {length + 1} layers" if longer else _count(length, "layer")
        return _paragraph(
            f"Best sqrt(L) segmentation: {_count(segments, 'segment')} of {lengths}, each replayed "
            "for its layers' inputs and then layer by layer. Rebuilding a whole segment at once "
            f"would peak at {format_bytes(forms.whole_segment_peak(model, segments))}."
        )

    def _offload_text(self) -> str:
        offload = self._offload()
        if offload is None:
            return "Recompute against offload: give --tflops and --bandwidth to compare them."
        headers = [
            "",
            f"recompute at {self.tflops:g} TFLOPS" if self.tflops else "recompute",
            f"offload at {self.bandwidth / 1e9:g} GB/s" if self.bandwidth else "offload",
        ]
        rows = [
            [name]
            + [
                f"needs {flag}" if times[key] is None else f"{_short(times[key])} ms"
                for key, flag in (("recompute_ms", "--tflops"), ("offload_ms", "--bandwidth"))
            ]
            for name, times in (
                ("one layer", offload["layer"]),
                ("attention span", offload["attention_span"]),
            )
            if times is not None
        ]
        text = "Recompute against offload (to the host and back, with no overlap)\n"
        text += _table(rows, headers)
        if (even := offload["break_even_rho"]) is not None:
            layer = offload["layer"]
            ratio = layer["offload_ms"] / layer["recompute_ms"]
            winner = "Recomputing" if ratio >= 1 else "Offloading"
            text += "\n" + _paragraph(
                f"{winner} a layer is {max(ratio, 1 / ratio):.1f} times as fast. "
                f"Offloading wins above rho = {_short(even)}."
            )
        return text


def _paragraph(text: str) -> str:
    # A NUL holds a number and its unit together on one line.
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        text = text.replace(f" {unit}", f"\0{unit}")
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False).replace("\0", " ")


def _table(rows: Sequence[Sequence[str]], headers: Sequence[str], left: int = 1) -> str:
    return textwrap.indent(table(rows, headers, "l" * left), "  ")


def _size_cell(size: int) -> str:
    """Unfused attention on a million tokens reaches sizes too wide for a column."""
    return format_bytes(size) if size < 1e4 * 2**40 else f"{size / 2**40:.3g} TiB"


def _at_least(size: int) -> str:
    """Round up, so that the size as printed is enough when it is typed back in."""
    shown = size
    while parse_size(format_bytes(shown), "size").amount < size:
        shown += max(1, size // 100_000)
    return format_bytes(shown)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _short(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def _percent(value: float) -> str:
    return "<0.1%" if 0 < value < 0.05 else f"{value:.1f}%"
