"""Watch optimizer steps, to find unnamed optimizers and to foresee when gradients are cleared."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from recomp_plugin.tape.internals import never_compile


class Updates:
    def __init__(self, model: nn.Module) -> None:
        # The optimizers that have been seen to update this model.
        self.optimizers: list[Optimizer] = []
        self._model = model
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updated = False
        self._clears_late: bool | None = None
        _watching.add(self)
        _install()

    def remove(self) -> None:
        _watching.discard(self)
        while _hooks and not _watching:
            _hooks.pop().remove()

    def note_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._strangers:
            return
        # A host's wrapper shares its groups with the optimizer inside it.
        if not any(optimizer.param_groups is known.param_groups for known in self.optimizers):
            own = {id(parameter) for parameter in self._model.parameters()}
            if not any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                self._strangers.add(optimizer)
                return
            self.optimizers.append(optimizer)
        self._updated = True

    @property
    def gradients_are_stale(self) -> bool:
        """Whether gradients that are present now will be gone when backward starts.

        Lightning and many loops clear them between forward and backward. That is relied on only
        straight after an update, and only if it has happened every time so far.
        """
        return self._updated and bool(self._clears_late)

    def note_backward(self, had_gradients: bool, has_gradients: bool) -> None:
        if self._updated and had_gradients:
            self._clears_late = not has_gradients and self._clears_late is not False
        self._updated = False


# The hook is global, so it must not keep a forgotten model alive.
_watching: weakref.WeakSet[Updates] = weakref.WeakSet()
_hooks: list[Any] = []


def _install() -> None:
    def after_step(optimizer: Optimizer, *_: Any) -> None:
        for updates in list(_watching):
            updates.note_update(optimizer)

    if not _hooks:
        # A compiled optimizer step would otherwise trace into the hook.
        _hooks.append(register_optimizer_step_post_hook(never_compile(after_step)))
