"""Keep composite operators on the path that they take in plain training.

A few of them ask whether any dispatch mode is on, and if so compute another way, with other
rounding. They decompose above the mode, so it cannot step aside for them. Instead each gets a
kernel on a dispatch key that is only on while a mode with ``shields`` runs, and the kernel stops
the mode for the calls that would notice it. Their results are kept.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recomp_plugin.tape.internals import SHIELD, SHIELD_NAME, never_compile, own_modes, unrecorded


def _folds_batch(left: Tensor, right: Tensor) -> bool:
    """Under a mode, a constant batch of one matrix is multiplied by ``mm`` instead of ``bmm``."""
    return (
        left.dim() == right.dim() == 3
        and not (left.is_nested or right.is_nested or right.requires_grad)
        and right.shape[0] == 1 != left.shape[0]
    )


def _computes_vectors(matrix: Tensor, *_: Any, **__: Any) -> bool:
    """Under a mode, a decomposition finds its vectors even if no gradient needs them."""
    return not (matrix.requires_grad and torch.is_grad_enabled())


def _sums_weights(
    _: Tensor, __: Tensor, weight: Tensor | None = None, *rest: Any, **___: Any
) -> bool:
    """Under a mode, label smoothing sums the class weights in another order."""
    return weight is not None and len(rest) > 2 and rest[2] > 0


_NOTICE_A_MODE: dict[str, Callable[..., bool]] = {
    "matmul": _folds_batch,
    "linalg_svdvals": _computes_vectors,
    "linalg_eigvalsh": _computes_vectors,
    "linalg_eigvals": _computes_vectors,
    "cross_entropy_loss": _sums_weights,
}


def _kernel(name: str, notices: Callable[..., bool]) -> Callable[..., Any]:
    func = getattr(torch.ops.aten, name).default

    @never_compile
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            modes = own_modes() if notices(*args, **kwargs) else []
            if not modes:
                return func.redispatch(keys.remove(SHIELD), *args, **kwargs)
            with unrecorded():
                result = func(*args, **kwargs)
            for mode in modes:
                mode.note_shielded(result)
            return result

    return kernel


@cache
def install() -> list[torch.library.Library]:
    """Register the kernels, for good: they do nothing on a thread whose key is off."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, SHIELD_NAME)
    for name, notices in _NOTICE_A_MODE.items():
        aten.impl(name, _kernel(name, notices), SHIELD_NAME, with_keyset=True)
    return [others, aten]
