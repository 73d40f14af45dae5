"""Switch one recorder's saved-tensor hooks on and off, among whatever hooks the user has."""

from __future__ import annotations

from collections.abc import Callable
from operator import methodcaller
from typing import Any

from torch import Tensor

from recomp_plugin.tape.internals import C

UNPACK = methodcaller("unpack")

_innermost = C._autograd._top_saved_tensors_default_hooks
_push = C._autograd._push_saved_tensors_default_hooks
_pop = C._autograd._pop_saved_tensors_default_hooks


class Hooks:
    """A tensor that is saved while they are off is simply kept, and costs no Python."""

    __slots__ = ("_below", "_on", "_pack", "_paused", "_wanted")

    def __init__(self, pack: Callable[[Tensor], Any], wanted: bool) -> None:
        self._pack: Callable[[Tensor], Any] | None = pack
        self._below = _innermost(True)
        self._on = self._paused = False
        self.want(wanted)

    @property
    def are_innermost(self) -> bool:
        innermost = _innermost(True)
        return innermost is not None and innermost[0] is self._pack

    def want(self, wanted: bool) -> None:
        """Hooks are a stack, so under the user's own the change waits for a later call."""
        self._wanted = wanted
        if wanted and not self._paused and self._pack is not None:
            if not self._on and _innermost(True) == self._below:
                _push(self._pack, UNPACK)
                self._on = True
        elif self._on and self.are_innermost:
            _pop()
            self._on = False

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self.want(self._wanted)

    def close(self) -> None:
        if self._on:
            _pop()
        self._on, self._paused, self._pack = False, True, None
