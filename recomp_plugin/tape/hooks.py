"""Switch one recorder's saved-tensor hooks on and off, among whatever hooks the user has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from recomp_plugin._torch.autograd import innermost_hooks, pop_hooks, push_hooks


class Hooks:
    """A tensor that is saved while they are off is simply kept, and costs no Python."""

    __slots__ = ("_below", "_on", "_paused", "_wanted", "pack", "unpack")

    def __init__(
        self,
        pack: Callable[[Tensor], Any],
        unpack: Callable[[Any], Tensor],
        below: Any,
        is_on: bool,
    ) -> None:
        """``below`` is the hooks that were innermost before these."""
        self.pack: Callable[[Tensor], Any] | None = pack
        self.unpack = unpack
        self._below = below
        self._paused = False
        self._on = self._wanted = is_on

    @property
    def are_innermost(self) -> bool:
        innermost = innermost_hooks(True)
        return innermost is not None and innermost[0] is self.pack

    def want(self, wanted: bool) -> None:
        """Hooks are a stack, so under the user's own the change waits for a later call."""
        self._wanted = wanted
        if wanted and not self._paused and self.pack is not None:
            if not self._on and innermost_hooks(True) == self._below:
                push_hooks(self.pack, self.unpack)
                self._on = True
        elif self._on and self.are_innermost:
            pop_hooks()
            self._on = False

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self.want(self._wanted)

    def close(self) -> None:
        # An interrupt can come between a push or a pop and the note of it.
        if self.pack is not None and self.are_innermost:
            pop_hooks()
        self._on, self._paused, self.pack = False, True, None
