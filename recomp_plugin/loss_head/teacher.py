"""Notice the logits of a model that is not attached, and that runs before the one that is.

Invariant: it only listens from the start of a scope until the attached model is first called.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.listeners import current
from recomp_plugin.loss_head.watch import LossWatch

# Is given a projection's input, and returns what runs a pass without gradients in the step.
Join = Callable[[Tensor], Callable[..., Any] | None]


class TeacherWatch(LossWatch):
    """It defers nothing itself, but hands the projection to the step's own watch."""

    _join: Join | None = None

    def listen(self, vocabulary: int, join: Join) -> None:
        if vocabulary and current.projection is None:
            self.vocabulary, self._join, self.defers = vocabulary, join, True
            self.leave_layer()

    def stop(self) -> None:
        if self._join is not None:
            self._join = None
            super().stop()

    def _call(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        join = self._join
        if join is None or not self._is_teachers_head(original, args, kwargs):
            return super()._call(original, args, kwargs)
        self.stop()
        run_pass = join(args[0]) or (lambda call, *given: call(*given))
        return run_pass(_as_listened_to, original, args, kwargs)

    def _is_head(self, original: Any, args: Any, kwargs: Any) -> bool:
        return False

    def _is_teachers_head(self, original: Any, args: Any, kwargs: Any) -> bool:
        if torch.overrides.has_torch_function((*args, *kwargs.values())):
            return False
        if not super()._is_head(original, args, kwargs) or self._trains:
            return False
        # With one position in each sequence, it is generating.
        return bool(args[0].shape[-2] > 1)


def _as_listened_to(original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    listener = current.projection
    return original(*args, **kwargs) if listener is None else listener(original, args, kwargs)
