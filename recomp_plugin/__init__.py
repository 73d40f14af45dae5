"""Selective activation recomputation for PyTorch Lightning, Accelerate and plain loops.

Names load on first use: Hydra imports this package in every application, and
``recomp estimate`` must start without torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from recomp_plugin.config import Options
from recomp_plugin.errors import BudgetError, ConfigError, RebuildError, RecomputeWarning

if TYPE_CHECKING:
    from recomp_plugin.integrations.accelerate import attach
    from recomp_plugin.integrations.lightning import SelectiveRecompute
    from recomp_plugin.integrations.transformers import (
        SelectiveRecomputeCallback as SelectiveRecomputeCallback,
    )
    from recomp_plugin.offline.plan_model import plan_model
    from recomp_plugin.report.plan import Plan
    from recomp_plugin.step.handle import Handle

_HOMES = {
    "attach": "integrations.accelerate",
    "SelectiveRecompute": "integrations.lightning",
    "SelectiveRecomputeCallback": "integrations.transformers",
    "plan_model": "offline.plan_model",
    "Plan": "report.plan",
    "Handle": "step.handle",
}

# SelectiveRecomputeCallback is left out, so that ``import *`` works without transformers.
__all__ = [
    "BudgetError",
    "ConfigError",
    "Handle",
    "Options",
    "Plan",
    "RebuildError",
    "RecomputeWarning",
    "SelectiveRecompute",
    "attach",
    "plan_model",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
