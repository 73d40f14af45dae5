"""``attach``: one line for Accelerate, Lightning Fabric and plain loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.runtime.handle import Handle
from recomp_plugin.runtime.parallel import refuse

_REFUSED = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def attach(
    model: nn.Module,
    accelerator: Any = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    **options: Any,
) -> Handle:
    """Recompute cheap activations of ``model`` in backward, and return the handle.

    Args:
        model: The model as it is trained, after ``accelerator.prepare`` or ``fabric.setup``.
        accelerator: An ``Accelerator`` or a ``Fabric``, whose trackers or loggers get the metrics.
        optimizer: Lets optimizer state count before it exists. An ``Accelerator`` knows its own.
        **options: See ``Options``.
    """
    settings = Options.from_keywords(options)
    optimizers = unwrap_optimizers(
        getattr(accelerator, "_optimizers", ()) if optimizer is None else optimizer
    )
    if accelerator is None:
        return Handle(model, settings, optimizers)
    if hasattr(accelerator, "trackers"):
        kind = accelerator.distributed_type.name
        if kind in _REFUSED:
            raise refuse(f"Accelerate's {kind}", "DDP or FSDP2")
        log, ranks = accelerator.log, accelerator.num_processes
    elif hasattr(accelerator, "loggers") and hasattr(accelerator, "log_dict"):
        log, ranks = accelerator.log_dict, accelerator.world_size
    else:
        raise ConfigError(
            f"attach's second argument must be an Accelerator or a Fabric, not "
            f"{type(accelerator).__name__}. Pass an optimizer as optimizer=..."
        )
    on_step = _Logger(log, optimizers)
    return Handle(model, settings, optimizers, every_rank=ranks > 1, on_step=on_step)


def unwrap_optimizers(given: Any) -> list[Optimizer]:
    """The torch optimizers inside the hosts' wrappers."""
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) else [given]:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(
                f"optimizer must be a torch optimizer or a list of them, not {type(optimizer).__name__}."
            )
        optimizers.append(optimizer)
    return optimizers


class _Logger:
    """Logs at the number of updates so far, which trackers need never to run ahead of the user's."""

    def __init__(self, log: Callable[..., None], optimizers: Sequence[Optimizer]) -> None:
        self._log = log
        self._optimizer = optimizers[0] if optimizers else None
        self._steps = 0

    def __call__(self, metrics: dict[str, float]) -> None:
        step, self._steps = self._steps, self._steps + 1
        if self._optimizer is not None:
            # The optimizer's own count survives resuming; one on a GPU would have to be waited for.
            count = next(iter(self._optimizer.state.values()), {}).get("step")
            if count is not None and getattr(count, "is_cpu", True):
                step = int(count)
            elif not self._optimizer.state and "betas" in self._optimizer.defaults:
                step = 0
        self._log(dict(metrics), step=step)
