"""Watch optimizer steps: to find optimizers, count updates, and foresee when gradients go."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.zero import engine_of
from recomp_plugin.tape.tape import protect_from_update


def weakly(optimizers: Sequence[Optimizer]) -> Callable[[], list[Optimizer]]:
    """Lists those of ``optimizers`` that the user has not discarded."""
    references = list(map(weakref.ref, optimizers))
    return lambda: list(filter(None, map(weakref.ref.__call__, references)))


class Updates:
    def __init__(
        self,
        model: nn.Module,
        list_named: Callable[[], Sequence[Optimizer]],
        before: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        """``list_named`` gives the optimizers that the user or the host has named. ``before`` and
        ``after`` are methods to call around each update of the model."""
        self._model = model
        self._list_named = list_named
        self._named = weakly(list_named())
        # The optimizers that have been seen to update this model, and the others. None is kept
        # alive: the state of one that the user has discarded must be freed.
        self._seen: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._strangers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updated = False
        self._clears_late: bool | None = None
        # Updates are counted on the first optimizer that trains the model.
        self._counted: Callable[[], Optimizer | None] = lambda: None
        self._counted_state = 0
        self._count = 0
        self._engine: Any = None
        self._before, self._after = weakref.WeakMethod(before), weakref.WeakMethod(after)
        # The hooks are global, so they must not keep a forgotten model alive.
        reference = weakref.ref(self)

        # A compiled optimizer step would otherwise trace into them.
        @never_compile
        def before_step(optimizer: Optimizer, *_: Any) -> None:
            protect_from_update(optimizer.param_groups)
            if (updates := reference()) is not None:
                updates.begin(optimizer)

        @never_compile
        def after_step(optimizer: Optimizer, *_: Any) -> None:
            if (updates := reference()) is not None:
                updates.end(optimizer)

        hooks = ExitStack()
        hooks.enter_context(register_optimizer_step_pre_hook(before_step))
        hooks.enter_context(register_optimizer_step_post_hook(after_step))
        self.remove = weakref.finalize(self, hooks.close)

    def optimizers(self) -> list[Optimizer]:
        named = list(self._list_named() or self._named())
        for seen in list(self._seen) if self._seen else ():
            if seen not in named and all(seen.param_groups is not o.param_groups for o in named):
                named.append(seen)
        return named

    def _trains_model(self, optimizer: Optimizer) -> bool:
        own = set(map(id, self._model.parameters()))
        return any(id(p) in own for group in optimizer.param_groups for p in group["params"])

    def _is_own(self, optimizer: Optimizer) -> bool:
        if optimizer in self._strangers:
            return False
        # A host's wrapper shares its groups with the optimizer inside it.
        if not any(optimizer.param_groups is known.param_groups for known in self._seen):
            if not self._trains_model(optimizer):
                self._strangers.add(optimizer)
                return False
            self._seen[optimizer] = None
        return True

    def begin(self, optimizer: Optimizer) -> None:
        if self._is_own(optimizer) and (call := self._before()) is not None:
            call()

    def end(self, optimizer: Optimizer) -> None:
        if not self._is_own(optimizer):
            return
        if (call := self._after()) is not None:
            call()
        if self._counted() is None:
            self._counted = weakref.ref(optimizer)
        self._count += optimizer is self._counted()
        self._updated = True

    def count(self) -> int:
        """The updates so far, those before a checkpoint included.

        Some trackers drop whatever is logged at an earlier step than the last, so this must never
        run ahead of the user's count, whether of updates or batches, from zero or from one.
        """
        # DeepSpeed steps copies of the weights, and each of their groups in turn.
        self._engine = self._engine or engine_of(self._model)
        if self._engine is not None:
            return int(self._engine.global_steps)
        counted = self._counted() or next(filter(self._trains_model, self.optimizers()), None)
        # Loading a checkpoint replaces the state. Only then is it read, as that can wait.
        if counted is not None and id(counted.state) != self._counted_state:
            self._counted, self._counted_state = weakref.ref(counted), id(counted.state)
            steps = [int(entry["step"]) for entry in counted.state.values() if "step" in entry]
            self._count = max(steps, default=self._count)
        return self._count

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
