"""A plan as users see it: totals, tiers and spans, as text and as plain data."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from recomp_plugin.planning import placement
from recomp_plugin.planning.graph import Checkpoint
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.spans import Span, layer_spans
from recomp_plugin.planning.tiers import ATTENTION, ELEMENTWISE, FUSED, MATMUL, PINNED
from recomp_plugin.report.comparison import Comparison, Surroundings
from recomp_plugin.report.text import paragraph, table
from recomp_plugin.sizes import format_bytes

FORMAT_VERSION = 1
TIER_TITLES = {
    ELEMENTWISE: "elementwise and norms",
    ATTENTION: "attention scores",
    MATMUL: "matmuls and convolutions",
    FUSED: "flash attention",
    PINNED: "always kept",
}
_OUTSIDE = "outside the layers"
_KEEP, _DROP = placement.KEEP.name, placement.RECOMPUTE.name
COMPILER = "compiler"


@dataclass(frozen=True)
class EngineUse:
    """What runs planned steps."""

    name: str
    # The layers that the native engine recorded in the last untraced step; and by layer, why it
    # left one to the Python engine. A layer with nothing to drop or to guard needs neither.
    native_layers: Sequence[str] = ()
    python_layers: Mapping[str, str] = field(default_factory=dict)
    is_building: bool = False

    @property
    def notes(self) -> list[str]:
        if self.is_building:
            return ["Engine: python, while the native one is built in the background."]
        notes = [f"Engine: {self.name}."]
        for reason in dict.fromkeys(self.python_layers.values()):
            names = [name for name, own in self.python_layers.items() if own == reason]
            notes.append(f"The Python engine runs {fold_names(names)}: {reason}.")
        return notes


class Plan:
    """What a step drops and keeps. ``str(plan)`` is the full report."""

    def __init__(self, prediction: Prediction, engines: EngineUse | None = None) -> None:
        self.prediction = prediction
        self.engines = engines

    @property
    def engine(self) -> str | None:
        """``"native"``, ``"python"`` or ``"compiler"``; None for a plan that no step has run."""
        return None if self.engines is None else self.engines.name

    @property
    def activation_peak_bytes(self) -> int:
        """The predicted peak of one forward and backward, as ``activation_budget`` counts it."""
        return self.prediction.profile.activation_peak

    @cached_property
    def groups(self) -> list[tuple[tuple[str, ...], tuple[Span, ...]]]:
        """Layer names with the spans that they have in common; last, what no layer owns."""
        prediction = self.prediction
        folded: dict[tuple[Span, ...], list[str]] = {}
        for layer, spans in zip(prediction.planner.layers, layer_spans(prediction), strict=True):
            name, repeat = layer.call.key
            spans = tuple(replace(span, bytes=max(0, span.bytes)) for span in spans)
            folded.setdefault(spans, []).append(f"{name} (call {repeat + 1})" if repeat else name)
        every = [span for spans, names in folded.items() for span in spans * len(names)]
        freed = prediction.freed_bytes - sum(span.bytes for span in every if span.decision != _KEEP)
        kept = prediction.kept_bytes - sum(span.bytes for span in every if span.decision == _KEEP)
        flops = round(prediction.replayed_flops) - sum(
            s.flops for s in every if s.decision != _KEEP
        )
        groups = [(tuple(names), list(spans)) for spans, names in folded.items()]
        kept, freed = _settle(groups, kept, is_kept=True), _settle(groups, freed, is_kept=False)
        rest = [Span(PINNED, (), kept, 0, _KEEP, "embeddings, loss head")]
        if freed or flops:
            why = "within sqrt segments" if prediction.segment > 1 else "shared inputs, seeds"
            why = f"loss head, {why}" if prediction.loss_head in placement.DEFERRED else why
            rest.append(Span(PINNED, (), freed, flops, _DROP, why))
        return [*((names, tuple(spans)) for names, spans in groups), ((), tuple(rest))]

    @cached_property
    def tiers(self) -> list[dict[str, Any]]:
        rows = []
        for tier in TIER_TITLES:
            spans = [
                span
                for names, group in self.groups
                for span in group * max(1, len(names))
                if span.tier == tier
            ]
            dropped = [span for span in spans if span.decision != _KEEP]
            size, flops = sum(s.bytes for s in spans), sum(s.flops for s in spans)
            if spans:
                rows.append({
                    "tier": tier,
                    "bytes": size,
                    "rho": flops / size if size > 0 and tier != PINNED else None,
                    "freed_bytes": sum(span.bytes for span in dropped),
                    "replayed_flops": sum(span.flops for span in dropped),
                })  # fmt: skip
        return rows

    @property
    def notes(self) -> list[str]:
        prediction, notes = self.prediction, []
        pairs = list(zip(prediction.planner.layers, prediction.choices, strict=True))
        replayed = sum(
            bool(each.graph.fused.intersection(each.graph.running(c))) for each, c in pairs
        )
        skipped = sum(bool(layer.graph.fused) for layer, _ in pairs) - replayed
        if skipped:
            notes.append(
                f"Flash attention is not recomputed in {skipped} of {len(pairs)} layers, since it "
                "already saves little."
            )
        if replayed:
            notes.append(f"Flash attention is recomputed in {replayed} of {len(pairs)} layers.")
        if prediction.loss_head.note:
            notes.append(prediction.loss_head.note)
        if whole := sum(isinstance(choice, Checkpoint) for choice in prediction.choices):
            notes.append(f"{whole} of {len(pairs)} layers stay checkpointed as a whole.")
        if prediction.offloads:
            size, count = sum(prediction.offloaded_bytes), sum(map(bool, prediction.offloads))
            notes.append(f"{format_bytes(size)} is offloaded, from {count} of {len(pairs)} layers.")
        notes += self._tile_notes()
        if not prediction.fits:
            notes.append("This plan is predicted not to fit.")
        return notes

    @cached_property
    def tiles(self) -> dict[str, int]:
        """By module, the rows that it takes at a time."""
        planner = self.prediction.planner
        trace, scale = planner.trace, 1.0
        if trace.tiles and (
            first := trace.calls[0].inputs[:1]
        ):  # The trace may be of another shape.
            scale = float(self.prediction.costs.sizes[first[0]] / planner.costs.sizes[first[0]])
        return {name: placement.tile_rows(round(scale * n)) for name, n in trace.tiles.items()}

    def _tile_notes(self) -> list[str]:
        notes, untiled = [], self.prediction.planner.trace.untiled
        if self.tiles:
            notes.append(
                "These run in tiles of rows, so results equal plain training's only up to rounding "
                f"(exact=False): {_kinds(self.tiles)}."
            )
        for reason in dict.fromkeys(untiled.values()):
            names = [name for name, own in untiled.items() if own == reason]
            notes.append(f"No tiles for {_kinds(names)}: it {reason}.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. A span's ``bytes`` and ``flops`` cover all of its ``layers``."""
        prediction = self.prediction
        spans = [
            asdict(span)
            | {"layers": list(names), "operators": list(span.operators), "rho": span.rho}
            | {"modules": list(span.modules)}
            | {"bytes": span.bytes * max(1, len(names)), "flops": span.flops * max(1, len(names))}
            for names, group in self.groups
            for span in group
        ]
        return {
            "format_version": FORMAT_VERSION,
            "policy": prediction.planner.options.policy,
            "fits": prediction.fits,
            "activation_peak_bytes": self.activation_peak_bytes,
            "plain_activation_peak_bytes": prediction.plain.activation_peak,
            "checkpointing_activation_peak_bytes": self._comparison.checkpointing.bare_peak,
            "kept_bytes": prediction.kept_bytes,
            "freed_bytes": prediction.freed_bytes,
            "replayed_flops": round(prediction.replayed_flops),
            "overhead_flops_pct": prediction.overhead_flops_pct,
            "loss_in_blocks": prediction.loss_head is not LossHead.WHOLE,
            "loss_head": prediction.loss_head.name.lower(),
            "offloaded_bytes": sum(prediction.offloaded_bytes),
            "tiles": dict(self.tiles),
            "untiled": dict(prediction.planner.trace.untiled),
            "layers": [layer.call.key[0] for layer in prediction.planner.layers],
            "tiers": [dict(tier) for tier in self.tiers],
            "spans": spans,
            "notes": self.notes,
            "engine": self.engine,
            "native_layers": list(self.engines.native_layers) if self.engines else [],
            "python_layers": dict(self.engines.python_layers) if self.engines else {},
        }

    def summary(self) -> str:
        """The peaks and the cost, then the tier table."""
        return "\n".join([*map(paragraph, self._comparison.lines()), self._tier_table()])

    def first_report(self, surroundings: Surroundings) -> str:
        """The same for a log, where each of the answers keeps to one line."""
        comparison = Comparison(self.prediction, surroundings)
        return "\n".join([*comparison.lines(), self._tier_table(), *comparison.advice()])

    @cached_property
    def _comparison(self) -> Comparison:
        return Comparison(self.prediction)

    def _tier_table(self) -> str:
        prediction = self.prediction
        rows = [
            [TIER_TITLES[t["tier"]], format_bytes(t["bytes"]), _rho(t["rho"]),
             format_bytes(t["freed_bytes"]), _flops(max(0, t["replayed_flops"]))]
            for t in self.tiers
        ]  # fmt: skip
        saved = format_bytes(prediction.kept_bytes + prediction.freed_bytes)
        rows.append(
            [
                "total",
                saved,
                "",
                format_bytes(max(0, prediction.freed_bytes)),
                _flops(prediction.replayed_flops),
            ]
        )
        headers = ["what backward needs", "size", "FLOPs/byte", "freed", "FLOPs redone"]
        notes = self.notes + (self.engines.notes if self.engines else [])
        return "\n".join([table(rows, headers, "lrrrr"), *map(paragraph, notes)])

    def __str__(self) -> str:
        return f"{self.summary()}\n\n{self.spans()}"

    def spans(self) -> str:
        """A table of the spans of each kind of layer."""
        parts = []
        for names, spans in self.groups:
            rows = [_cells(span) for span in spans]
            title = f"{fold_names(names)}{', each' * (len(names) > 1)}" if names else _OUTSIDE
            headers = ["modules", "bytes", "FLOPs", "ρ", "plan", "reason"]
            parts.append(f"{paragraph(title + ':')}\n{table(rows, headers, 'lrrrll')}")
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return f"<Plan: activation peak {format_bytes(self.activation_peak_bytes)}>"


def _settle(groups: list[tuple[tuple[str, ...], list[Span]]], rest: int, is_kept: bool) -> int:
    """Take a remainder that is below zero off the largest spans, and return what is left.

    It is what dropping costs, such as seeds and anchors that several layers share.
    """
    places = [(spans, at, len(names)) for names, spans in groups for at in range(len(spans))]
    for spans, at, count in sorted(places, key=lambda place: -place[0][place[1]].bytes):
        span = spans[at]
        if rest < 0 and span.decision == (_KEEP if is_kept else _DROP):
            taken = min(span.bytes, -(rest // count))
            spans[at], rest = replace(span, bytes=span.bytes - taken), rest + taken * count
    return max(0, rest)


def fold_names(names: Sequence[str]) -> str:
    """Write ``h.0, h.1, h.2`` as ``h.0-2``."""

    def run_key(item: tuple[int, str]) -> tuple[str, int]:
        stem, _, last = item[1].rpartition(".")
        return (stem, int(last) - item[0]) if last.isdigit() else (item[1], item[0])

    runs = [[name for _, name in run] for _, run in itertools.groupby(enumerate(names), run_key)]
    return ", ".join(r[0] + (f"-{r[-1].rpartition('.')[2]}" if len(r) > 1 else "") for r in runs)


def _kinds(names: Iterable[str]) -> str:
    """Write ``h.0.mlp, h.1.mlp`` as ``h.*.mlp``."""
    return ", ".join(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", n, count=1) for n in names))


def _cells(span: Span) -> list[str]:
    return [
        textwrap.fill(_label(span), 26),
        format_bytes(span.bytes),
        _flops(span.flops) if span.flops else "",
        _rho(span.rho),
        span.decision,
        textwrap.fill(span.reason, 16),
    ]


def _label(span: Span) -> str:
    """Its first and last module. The layer's own code has none, and goes by its operators."""
    modules = [name for name in span.modules if name]
    return " → ".join(dict.fromkeys(modules[:1] + modules[-1:])) or _operators(span)


def _operators(span: Span) -> str:
    names = dict.fromkeys(name.strip("_").removeprefix("native_") for name in span.operators)
    return " ".join(name.replace("scaled_dot_product_", "") for name in names) or "-"


def _rho(rho: float | None) -> str:
    return (
        "" if rho is None else f"{rho:.1f}" if rho < 100 else f"{rho:.0f}" if rho < 1e5 else "high"
    )


def _flops(count: float) -> str:
    for power, unit in ((15, "P"), (12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if abs(count) >= 10**power:
            return f"{count / 10**power:.1f}{unit}"
    return f"{count:.0f}"
