"""Slower, more careful ways to run a layer, used only where a model has shown a need for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from recomp_plugin.planning.program import Program
from recomp_plugin.tape import composites, foreign
from recomp_plugin.tape.internals import Mode, never_compile, own_modes
from recomp_plugin.tape.operators import is_weight, operator
from recomp_plugin.tape.recorder import Recorder
from recomp_plugin.tape.storage import fingerprint, has_own_dispatch, storage_of
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Anchor, Read, Recipe, Value


def recorder_for(tape: Tape, name: str, program: Program, chained: bool) -> Recorder:
    """The recorder for one layer of a planned step."""
    quirks = tape.quirks
    wary = quirks.hidden_writes or (name in quirks.overwritten and not program.path)
    return (_WaryRecorder if wary else Recorder)(tape, name, program, chained)


class _WaryRecorder(Recorder):
    """Fingerprints values after the learning step too, and copies anchors that are at risk."""

    def _drop(self, recipe: Recipe, index: int, output: Tensor) -> None:
        super()._drop(recipe, index, output)
        storage = storage_of(output) if self.tape.quirks.hidden_writes else None
        value = None if storage is None else self.tape.dropped(storage)
        if storage is not None and value is not None and recipe.operator.defines(index, output):
            value.digest = fingerprint(storage)

    def _dropped_here(self, tensor: Tensor, storage: UntypedStorage) -> Value | None:
        value = self.tape.dropped(storage)
        if value is not None and value.digest is not None and value.digest != fingerprint(storage):
            self.tape.before_write(storage)
        return super()._dropped_here(tensor, storage)

    def _input(self, tensor: Tensor) -> Read | Anchor:
        item = super()._input(tensor)
        if type(item) is Anchor and item.version is not None and not is_weight(tensor):
            # A program with a path says itself which anchors to copy.
            if self.site.name in self.tape.quirks.overwritten and not self.program.path:
                item.snapshot()
            elif self.tape.quirks.hidden_writes:
                item.digest = fingerprint(tensor.untyped_storage())
        return item


class _WriteGuard(Mode):
    """Records nothing, and copies the anchors of open tapes before they are overwritten."""

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented
        op, kwargs = operator(func), kwargs or {}
        for tensor in op.written(args, kwargs) if op.writes and not op.is_view else ():
            storage = storage_of(tensor)
            if storage is not None:
                for tape in tuple(foreign.guarded):
                    tape.protect_anchors(storage)
        return op.call(*args, **kwargs)


def run_without_gradients(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Such a forward, a teacher's for instance, may update buffers that an earlier one read."""
    if not foreign.guarded or own_modes():
        return forward(*args, **kwargs)
    guard = _WriteGuard()
    composites.SHIELD.hold(guard)
    guard.start()
    try:
        return forward(*args, **kwargs)
    finally:
        guard.stop()
        composites.SHIELD.release(guard)
