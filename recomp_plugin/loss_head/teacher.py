"""Notice the logits of a model that is not attached, and that runs before the one that is.

Invariant: it only listens from the start of a scope until the attached model is first called.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch import patches
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import current

# Is given a projection's input, and returns what runs a pass without gradients in the step.
Join = Callable[[Tensor], Callable[..., Any] | None]


class TeacherWatch:
    def __init__(self) -> None:
        self._vocabulary = 0
        self._join: Join | None = None

    def start(self, vocabulary: int, join: Join) -> None:
        if vocabulary and current.projection is None:
            self._vocabulary, self._join = vocabulary, join
            patches.PROJECTIONS.hold(self)
            current.projection = self._project

    def stop(self) -> None:
        if self._join is not None:
            self._join = None
            if current.projection == self._project:
                current.projection = None
            patches.PROJECTIONS.release(self)

    @never_compile
    def _project(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.overrides.has_torch_function((*args, *kwargs.values())):
            # A subclass may compare the function that it is given with torch's.
            try:
                patches.PROJECTIONS.release(self)
                return original(*args, **kwargs)
            finally:
                patches.PROJECTIONS.hold(self)
        join = self._join
        if join is None or not self._is_teachers_head(original, args):
            return original(*args, **kwargs)
        self.stop()
        run_pass = join(args[0])
        if run_pass is None:
            return original(*args, **kwargs)
        return run_pass(_as_listened_to, original, args, kwargs)

    def _is_teachers_head(self, original: Any, args: Any) -> bool:
        tensors = [item for item in args if isinstance(item, Tensor)]
        if len(tensors) < 2 or args[1].dim() != 2 or current.layer is not None:
            return False
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return not trains and args[1].shape[original.__name__ != "linear"] == self._vocabulary


def _as_listened_to(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    listener = current.projection
    return original(*args, **kwargs) if listener is None else listener(original, args, kwargs)
