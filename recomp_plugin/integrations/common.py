"""What the adapters share."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from recomp_plugin.errors import ConfigError
from recomp_plugin.parallel import refusals


def check_strategy(strategy: object) -> None:
    """Of Lightning or Fabric."""
    refusals.check_classes([strategy])


def check_accelerator(accelerator: Any) -> None:
    refusals.check_name(accelerator.distributed_type.name)


def unwrap_optimizers(given: Any) -> list[Optimizer]:
    """The torch optimizers inside the hosts' wrappers."""
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) else [given]:
        # Accelerate's wrapper may hold DeepSpeed's, which is no torch optimizer itself.
        while hasattr(getattr(optimizer, "optimizer", None), "param_groups"):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise ConfigError(f"optimizer must be a torch optimizer or a list of them, not {kind}.")
        optimizers.append(optimizer)
    return optimizers
