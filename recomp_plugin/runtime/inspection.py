"""Look at a model at setup, and print reports."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.runtime import device as devices
from recomp_plugin.runtime.layers import Named
from recomp_plugin.runtime.parallel import is_rank_zero

if TYPE_CHECKING:
    from recomp_plugin.runtime.engine import Engine

ONE_LAYER = (
    "No repeated layers were found, so the model is treated as one layer. Naming its blocks with "
    "layers=... lets a budget go lower."
)
_NO_OPTIMIZER = "No optimizer was given, so its state counts only from its first step."
_HEAD_SIZE_NAMES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")


def inspect_model(engine: Engine, found: Named) -> ProvisionalPlan:
    layers = found or [(type(engine.model).__name__, engine.model)]
    modules = [module for _, layer in layers for module in layer.modules()]
    weights = [
        (module, weight)
        for module in modules
        for weight in module.parameters(recurse=False)
        if not nn.parameter.is_lazy(weight) and weight.dim() > 1
    ]
    # transformers' Conv1D is a linear layer that stores its weight transposed.
    depths = [
        weight.shape[0] if type(module).__name__ == "Conv1D" else math.prod(weight.shape[1:])
        for module, weight in weights
        if not isinstance(module, nn.Embedding)
    ]
    sizes = (getattr(module, name, None) for module in modules for name in _HEAD_SIZE_NAMES)
    notes = [] if found else [ONE_LAYER]
    if not engine.optimizers and engine.options.memory_budget is not None:
        notes.append(_NO_OPTIMIZER)
    return ProvisionalPlan(
        engine.options,
        [name or type(module).__name__ for name, module in layers],
        list(dict.fromkeys(type(module).__name__ for _, module in layers)),
        engine.statics.breakdown(),
        str(engine.statics.device),
        engine.budget.device_limit,
        devices.margin(engine.statics.device),
        max((w.itemsize for _, w in weights if w.is_floating_point()), default=4),
        depths,
        next((size for size in sizes if isinstance(size, int)), None),
        notes,
    )


def announce(report: str | Callable[[], str]) -> None:
    """Print on rank zero, also to a stream that cannot encode Greek."""
    if is_rank_zero():
        text = report if isinstance(report, str) else report()
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        if not encoding.lower().startswith("utf"):
            text = (
                text.replace("  ρ", "rho")
                .replace("²", "^2")
                .encode(encoding, "replace")
                .decode(encoding)
            )
        print(f"\n{text}\n", flush=True)
