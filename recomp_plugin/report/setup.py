"""What can be said of a model before it has run: its layers, static state and provisional tiers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recomp_plugin.config import Options
from recomp_plugin.planning.tiers import ATTENTION, ELEMENTWISE, MATMUL
from recomp_plugin.report.plan import FORMAT_VERSION, TIER_TITLES, fold_names
from recomp_plugin.report.text import paragraph, table
from recomp_plugin.sizes import format_bytes


@dataclass(frozen=True)
class ProvisionalPlan:
    """Stands in for the ``Plan`` until the first step has been measured."""

    options: Options
    layers: Sequence[str]
    layer_classes: Sequence[str]
    static: Mapping[str, int]
    device: str
    device_limit: int
    margin: float
    element_size: int
    # The reduction depths of the layers' matmuls, and their attention heads' size if one is named.
    depths: Sequence[int]
    head_size: int | None
    notes: Sequence[str] = ()
    activation_peak_bytes: None = None
    engine: None = None

    @property
    def tiers(self) -> dict[str, tuple[float, float] | None]:
        """The range of ρ in each tier. Elementwise operators take 1 to 8 FLOPs per element."""
        size = self.element_size
        # One matmul and a softmax with dropout rebuild three s² tensors.
        span = self.head_size and (2 * self.head_size + 7) / (3 * size)
        depths = [2 * depth / size for depth in self.depths]
        return {
            ELEMENTWISE: (1 / size, 8 / size),
            ATTENTION: (span, span) if span else None,
            MATMUL: (min(depths), max(depths)) if depths else None,
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "provisional": True,
            "policy": self.options.policy,
            "activation_peak_bytes": None,
            "layers": list(self.layers),
            "static_bytes": dict(self.static),
            "device_limit_bytes": self.device_limit,
            "tiers": [{"tier": t, "rho_range": r and list(r)} for t, r in self.tiers.items()],
        }

    def summary(self) -> str:
        """What is printed at set-up."""
        options, count = self.options, len(self.layers)
        state = ", ".join(f"{name} {format_bytes(size)}" for name, size in self.static.items())
        budgets = [
            f"{name}={getattr(options, name)}"
            for name in ("memory_budget", "activation_budget")
            if getattr(options, name) is not None
        ]
        lines = [
            f"Selective recomputation: {', '.join([f'policy={options.policy}', *budgets])}",
            f"Layers: {count} layer{'s' * (count != 1)} of {', '.join(self.layer_classes)} "
            f"({fold_names(self.layers)})",
            f"Static state: {format_bytes(sum(self.static.values()))} ({state})",
            f"Device limit: {format_bytes(self.device_limit)} on {self.device}, with "
            f"{self.margin:.0%} of what is free left for fragmentation",
            *self.notes,
        ]
        return "\n".join(map(paragraph, lines))

    def __str__(self) -> str:
        title = "Provisional tiers, in FLOPs per byte freed; the first step measures them:"
        rows = [
            [TIER_TITLES[tier] + " (unless fused)" * (tier == ATTENTION), _range(rho)]
            for tier, rho in self.tiers.items()
        ]
        return "\n".join([self.summary(), title, table(rows, ["tier", "ρ"], "lr")])


def _range(rho: tuple[float, float] | None) -> str:
    if rho is None:
        return "not known yet"
    return " to ".join(dict.fromkeys(f"{end:.2g}" if end < 10 else f"{end:.0f}" for end in rho))
