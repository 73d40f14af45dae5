"""What the adapters share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from recomp_plugin.errors import ConfigError
from recomp_plugin.runtime.parallel import refuse

_STRATEGIES = {
    "DeepSpeedStrategy": "ddp or ModelParallelStrategy",
    "FSDPStrategy": "ModelParallelStrategy with fully_shard",
    "DataParallelStrategy": "ddp",
    "XLAStrategy": "a CPU or CUDA strategy",
    "XLAFSDPStrategy": "a CPU or CUDA strategy",
    "SingleDeviceXLAStrategy": "a CPU or CUDA strategy",
}
_DISTRIBUTED_TYPES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def check_strategy(strategy: object) -> None:
    """Refuse a Lightning or Fabric strategy by name."""
    for kind in type(strategy).__mro__:
        if kind.__name__ in _STRATEGIES:
            raise refuse(kind.__name__, _STRATEGIES[kind.__name__])


def check_accelerator(accelerator: Any) -> None:
    kind = accelerator.distributed_type.name
    if kind in _DISTRIBUTED_TYPES:
        raise refuse(_DISTRIBUTED_TYPES[kind], "DDP or FSDP2, on CPU or CUDA")


def unwrap_optimizers(given: Any) -> list[Optimizer]:
    """The torch optimizers inside the hosts' wrappers."""
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) else [given]:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise ConfigError(f"optimizer must be a torch optimizer or a list of them, not {kind}.")
        optimizers.append(optimizer)
    return optimizers


class Override:
    """Stands in for one method of one object, where the host has no hooks around that method.

    ``around`` is called with the original method, and then the call's own arguments.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._around: Callable[..., Any] | None = around
        self._original = getattr(owner, name)
        self._was_own = name in vars(owner)
        functools.update_wrapper(self, self._original, updated=())
        vars(owner)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self._original(*args, **kwargs)
        return self._around(self._original, *args, **kwargs)

    def remove(self) -> None:
        """Put the original back. Under a later stand-in, only fall silent until that one goes."""
        self._around = None
        attributes = vars(self._owner)
        while isinstance(top := attributes.get(self._name), Override) and top._around is None:
            del attributes[self._name]
            if top._was_own:
                attributes[self._name] = top._original
