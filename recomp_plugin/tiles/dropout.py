"""Give the tiles of a part the dropout masks that the whole part would have drawn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from recomp_plugin.tiles.path import Departed


class Draw(NamedTuple):
    """One call of ``dropout``. ``shape`` is that of one row."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    p: float
    inplace: bool

    def mask(self, lead: Sequence[int], device: torch.device) -> Tensor:
        """By plain training's own call, so that the generator moves as it does there."""
        ones = torch.ones(*lead, *self.shape, dtype=self.dtype, device=device)
        return functional.dropout(ones, self.p, True, self.inplace).bool()


class Dropouts(TorchFunctionMode):
    """``drop`` takes the place of each ``dropout`` that would draw."""

    def __init__(self, drop: Callable[[Tensor, float, bool], Tensor]) -> None:
        super().__init__()
        self._drop = drop
        # Whether the code has asked to see a gradient.
        self.has_hooks = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.has_hooks |= func is Tensor.register_hook or func is Tensor.retain_grad
        if func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return self._drop(args[0], kwargs["p"], kwargs["inplace"])
        return func(*args, **kwargs)


def with_masks(run: Callable[[], Any], masks: Sequence[Tensor]) -> Any:
    left = list(masks)

    def drop(tensor: Tensor, p: float, inplace: bool) -> Tensor:
        if not left or left[0].shape != tensor.shape:
            raise Departed
        kept = tensor.mul_(left.pop(0)) if inplace else tensor * left.pop(0)
        return kept.mul_(1 / (1 - p))

    with Dropouts(drop) if masks else nullcontext():
        result = run()
    if left:
        raise Departed
    return result
