"""What one layer hands autograd to save, and what it does when foreign code takes a tensor."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from recomp_plugin.tape import ambient
from recomp_plugin.tape.hooks import UNPACK, Hooks
from recomp_plugin.tape.internals import C, Mode, never_compile, unrecorded
from recomp_plugin.tape.operators import is_weight
from recomp_plugin.tape.rebinding import is_own_output, next_sequence_nr
from recomp_plugin.tape.storage import (
    ORDINARY,
    has_own_dispatch,
    is_plain,
    probe,
    storage_of,
    view_storage,
)
from recomp_plugin.tape.tape import Dropped, Kept, Tape, Wrapped
from recomp_plugin.tape.values import Site, Value


class Packer(Mode):
    """The half of a recorder that answers hooks. The other half answers operators."""

    hooks: Hooks

    def __init__(self, tape: Tape, name: str, chained: bool) -> None:
        """``chained`` lets recipes reach back into the previous layer, for ``sqrt``."""
        self.tape = tape
        self.site = Site(name)
        self.chained = chained
        self.function_depth = 0
        # Whether hooks are on only where the program drops a saved value.
        self._follows_hooks = True
        self._saving: ExitStack | None = None
        self._saves_left = 0
        self._stream = ambient.current_stream() if torch.cuda.is_initialized() else None

    def _on_stream(self) -> bool:
        """Work on a side stream is left alone: a rebuild would not be ordered with it."""
        return self._stream is None or self._stream == ambient.current_stream()

    def _dropped_here(self, tensor: Tensor, storage: UntypedStorage) -> Value | None:
        value = self.tape.values.get(id(storage))
        if value is None or value.original() is not storage:
            return None
        if value.site is self.site:
            return value
        if self.chained and value.seal and value.seal == (tensor._version, probe(tensor, storage)):
            value.boundary = True
            return value
        # This layer keeps it, so the layer that made it has no need to rebuild it.
        value.pinned = storage
        return None

    def note_writes(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None:
                self.tape.before_write(storage)

    @never_compile
    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) not in ORDINARY:
            return self._pack_subclass(tensor)
        try:
            value = self._dropped_here(tensor, tensor.untyped_storage())
        except RuntimeError:  # It has no storage.
            value = None
        if value is not None and not self.function_depth and is_plain(tensor) and self._on_stream():
            with C._DisableTorchDispatch():
                return Dropped(tensor, value, self.tape)
        # Holding an operator's own output would tie a cycle through its node.
        node = tensor.grad_fn
        if node is not None and (self.function_depth or is_own_output(node, next_sequence_nr())):
            with C._DisableTorchDispatch():
                tensor = tensor.detach()
        return self._keep(tensor)

    def _pack_subclass(self, tensor: Tensor) -> Any:
        if type(tensor).__name__ == "DTensor":
            return Wrapped(tensor, self.pack)
        if tensor.grad_fn is not None:
            with unrecorded(), C.DisableTorchFunctionSubclass():
                tensor = tensor.detach()
        return self._keep(tensor)

    def _keep(self, tensor: Tensor) -> Kept:
        kept = Kept(tensor, self.site, self.tape if self.function_depth else None)
        if self._saving is not None:
            self._saves_left -= 1
            if not self._saves_left:
                self.end_saving()
        return kept

    def hold_while_saving(self, stack: ExitStack, count: int) -> None:
        """Close ``stack`` after ``count`` more saves, or else at the next operator."""
        self._saving, self._saves_left = stack, count

    def end_saving(self) -> None:
        if self._saving is not None:
            stack, self._saving = self._saving, None
            stack.close()

    def pause_hooks(self, paused: bool) -> None:
        self.hooks.pause(paused)

    def _hook_everything(self) -> None:
        self._follows_hooks = False
        self.hooks.want(True)

    @contextmanager
    def in_function(self, given: list[Tensor]) -> Iterator[None]:
        """A custom function may write all that it is given, and nothing it makes is replayed."""
        self.note_hidden_writes([tensor for tensor in given if not is_weight(tensor)])
        self._hook_everything()
        self.function_depth += 1
        try:
            yield
        finally:
            self.function_depth -= 1

    @contextmanager
    def keeping_identities(self, function: Any, tensors: list[Tensor]) -> Iterator[list[Any]]:
        """Through any hook, backward would get a parameter without its attributes or ``grad``.

        So hooks are off, and are put on the other saved tensors of the nodes that the block lists.
        """
        nodes: list[Any] = []
        is_own = function.__module__.startswith("torch.")
        if is_own or not (any(map(_has_identity, tensors)) and self.hooks.are_innermost):
            yield []
            return
        self.pause_hooks(True)
        try:
            yield nodes
        finally:
            self.pause_hooks(False)
        for node in nodes:
            if isinstance(node, function._backward_cls):
                for saved in node._raw_saved_tensors:
                    if saved.data is not None and not _has_identity(saved.data):
                        saved.register_hooks(self.pack, UNPACK)

    @never_compile
    def expose(self, memory: Tensor | UntypedStorage) -> None:
        if isinstance(memory, UntypedStorage):
            with unrecorded():
                memory = view_storage(memory, (torch.uint8, (0,), (1,), 0))
        storage = None if is_weight(memory) else storage_of(memory)
        if storage is not None:
            self.note_hidden_writes([memory])
            if not self.function_depth:
                self.tape.exposed[id(storage)] = weakref.ref(storage)

    @never_compile
    def note_hidden_writes(self, tensors: list[Tensor]) -> None:
        with unrecorded(), torch.no_grad():
            self.note_writes(tensors)


def _has_identity(tensor: Tensor) -> bool:
    if has_own_dispatch(type(tensor)):
        return False
    return isinstance(tensor, Parameter) or (type(tensor) is Tensor and bool(vars(tensor)))
