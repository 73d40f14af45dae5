"""Keep composite operators on the path that they take in plain training.

A few of them ask whether any dispatch mode is on, and if so compute another way, with other
rounding. They decompose above the mode, so it cannot step aside for them. Instead each gets a
kernel on the dispatch key that a mode switches on, which stops the mode for the calls that would
notice it. Their results are kept. A Python kernel slows every matmul of a recorded layer, so
planned steps only have it once a traced step has met such a call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import no_function_modes, own_modes, unrecorded

_KEY = "PythonTLSSnapshot"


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


NOTICE_A_MODE: dict[str, Callable[..., bool]] = {
    "matmul": _folds_batch,
    "linalg_svdvals": _computes_vectors,
    "linalg_eigvalsh": _computes_vectors,
    "linalg_eigvals": _computes_vectors,
    "cross_entropy_loss": _sums_weights,
}


class CompositeOverrides:
    """The kernels, as one patch of the table in ``patches``."""

    def __init__(self) -> None:
        self._library: torch.library.Library | None = None

    def install(self) -> None:
        if self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            for name in NOTICE_A_MODE:
                self._library.impl(name, _kernel(name), _KEY, with_keyset=True)

    def uninstall(self) -> None:
        # A finaliser may release from inside a kernel, which must not be destroyed under itself.
        if self._library is not None and not _running:
            library, self._library = self._library, None
            library._destroy()


_running: list[str] = []


@cache
def _kernel(name: str) -> Callable[..., Any]:
    func, notices = getattr(torch.ops.aten, name).default, NOTICE_A_MODE[name]
    original: Any = torch.library.get_kernel(func, _KEY)

    @never_compile
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        _running.append(name)
        try:
            modes = own_modes()
            with no_function_modes():
                if not (modes and notices(*args, **kwargs)):
                    return original.call_boxed(keys, *args, **kwargs)
                with unrecorded():
                    result = func(*args, **kwargs)
                for mode in modes:
                    mode.note_unseen_result(result)
                return result
        finally:
            _running.remove(name)

    return kernel
