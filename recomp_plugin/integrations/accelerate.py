"""``attach``: one line for Accelerate, Lightning Fabric and plain loops."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.integrations.common import check_accelerator, check_strategy, unwrap_optimizers
from recomp_plugin.runtime.handle import Handle


def attach(
    model: nn.Module,
    accelerator: Any = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    **options: Any,
) -> Handle:
    """Recompute cheap activations of ``model`` in backward, and return the handle.

    Args:
        model: The model, best as ``accelerator.prepare`` or ``fabric.setup`` returned it.
        accelerator: An ``Accelerator`` or a ``Fabric``, whose trackers or loggers get the metrics.
        optimizer: Lets optimizer state count before it exists. An ``Accelerator`` knows its own.
        **options: See ``Options``.
    """
    settings = Options.from_keywords(options)
    named = [] if optimizer is None else unwrap_optimizers(optimizer)
    # Fabric's wrapper lists the model under two names, which would look like two layers.
    model = getattr(model, "__dict__", {}).get("_modules", {}).get("_forward_module", model)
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

    def optimizers() -> list[Optimizer]:
        return named or unwrap_optimizers(getattr(accelerator, "_optimizers", []))

    on_step = _Logger(log, model, optimizers)
    return Handle(model, settings, optimizers, every_rank=ranks > 1, on_step=on_step)


class _Logger:
    """Logs at the number of updates so far.

    Some trackers drop whatever is logged at an earlier step than the last, so this count must
    never run ahead of the user's, whether that counts updates or batches, from zero or from one.
    """

    def __init__(
        self, log: Callable[..., None], model: nn.Module, known: Callable[[], list[Optimizer]]
    ) -> None:
        self._log = log
        self._model = model
        self._known = known
        self._optimizer: Optimizer | None = None
        self._state: object = None
        self._updates = 0
        stepped = weakref.WeakMethod(self._stepped)
        hook = register_optimizer_step_post_hook(lambda o, *_: (call := stepped()) and call(o))
        weakref.finalize(self, hook.remove)

    def _follows(self, optimizer: Optimizer) -> bool:
        """Updates are counted on the first optimizer that trains the model."""
        if self._optimizer is None:
            own = set(map(id, self._model.parameters()))
            if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                self._optimizer = optimizer
        return optimizer is self._optimizer

    def _stepped(self, optimizer: Optimizer) -> None:
        if self._follows(optimizer):
            self._updates += 1

    def __call__(self, metrics: dict[str, float]) -> None:
        if self._optimizer is None:
            any(map(self._follows, self._known()))
        # Loading a checkpoint replaces the state. Only then is its count read, which may wait for
        # a device.
        if self._optimizer is not None and self._optimizer.state is not self._state:
            self._state = state = self._optimizer.state
            counts = [int(entry["step"]) for entry in state.values() if "step" in entry]
            self._updates = max(counts, default=self._updates)
        self._log(dict(metrics), step=self._updates)
