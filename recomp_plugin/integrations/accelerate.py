"""``attach``: one line for Accelerate, Lightning Fabric and plain loops."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recomp_plugin._torch.modules import FABRIC_CHILD, children_of
from recomp_plugin.budget.updates import weakly
from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.integrations.common import check_accelerator, check_strategy, unwrap_optimizers
from recomp_plugin.model.models import Models
from recomp_plugin.step.handle import Handle


def attach(
    model: nn.Module | Sequence[nn.Module],
    accelerator: Any = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    policy: str = "selective",
    memory_budget: int | float | str | None = None,
    activation_budget: int | float | str | None = None,
    max_rho: float = 50,
    cost: str = "time",
    layers: str | type | Sequence[str | type] | None = None,
    engine: str = "auto",
    exact: bool = True,
    offload: str | Path | None = None,
    offload_limit: int | float | str | None = None,
    replayable: str | type | Sequence[str | type] | None = None,
    **unknown: Any,
) -> Handle:
    """Recompute cheap activations of ``model`` in backward, and return the handle.

    Args:
        model: The model, best as ``accelerator.prepare`` or ``fabric.setup`` returned it. Or a
            list of models, which then share one budget.
        accelerator: An ``Accelerator`` or a ``Fabric``, whose trackers or loggers get the metrics.
        optimizer: Lets optimizer state count before it exists. An ``Accelerator`` knows its own.

    The other keywords are those of ``Options``.
    """
    return attach_with(Options.from_arguments(locals()), model, accelerator, optimizer)


def attach_with(settings: Options, model: Any, accelerator: Any, optimizer: Any) -> Handle:
    named = [] if optimizer is None else unwrap_optimizers(optimizer)
    if isinstance(model, list | tuple):
        model = Models([_inside_fabric(member) for member in model])
    model = _inside_fabric(model)
    if accelerator is None:
        return Handle(model, settings, named)
    if hasattr(accelerator, "trackers"):
        check_accelerator(accelerator)
        log, ranks = accelerator.log, accelerator.num_processes
    elif hasattr(accelerator, "loggers") and hasattr(accelerator, "log_dict"):
        check_strategy(accelerator.strategy)
        log, ranks = accelerator.log_dict, accelerator.world_size
    else:
        raise ConfigError(
            f"attach's second argument must be an Accelerator or a Fabric, not "
            f"{type(accelerator).__name__}. Pass an optimizer as optimizer=..., and give a "
            "Trainer a callback."
        )

    list_named = weakly(named)

    def optimizers() -> list[Optimizer]:
        return list_named() or unwrap_optimizers(getattr(accelerator, "_optimizers", []))

    holds = getattr(accelerator, "gradient_accumulation_steps", 1) > 1
    return Handle(
        model,
        settings,
        optimizers,
        every_rank=ranks > 1,
        holds_gradients=holds,
        log=log,
        is_last=lambda: getattr(accelerator, "sync_gradients", True),
    )


def _inside_fabric(model: Any) -> Any:
    """Fabric's wrapper lists the model under two names, which would look like two layers."""
    is_wrapped = isinstance(model, nn.Module) and FABRIC_CHILD in children_of(model)
    return model.get_submodule(FABRIC_CHILD) if is_wrapped else model
