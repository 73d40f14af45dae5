"""What a layer does about code that the dispatcher cannot see, under either engine.

Custom autograd functions and raw pointers are how foreign kernels reach a tensor.
Invariant: whatever such code is given counts as written before it runs, and is kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from recomp_plugin._torch.autograd import node_class_of, raw_saved_tensors
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import unrecorded
from recomp_plugin._torch.tensors import has_own_dispatch, is_weight
from recomp_plugin.tape.hooks import Hooks
from recomp_plugin.tape.storage import storage_of, view_storage
from recomp_plugin.tape.tape import Tape


class ForeignCodeGuard:
    """The ``LayerListener`` for one call of one layer."""

    tape: Tape
    hooks: Hooks
    # How many custom functions are running, or having their tensors saved.
    function_depth = 0
    _saving: ExitStack | None = None

    def set_function_depth(self, depth: int) -> None:
        self.function_depth = depth

    def hold_while_saving(self, stack: ExitStack, count: int) -> None:
        """Close ``stack`` after ``count`` more saves, or else at the next operator."""
        self._saving = stack

    def end_saving(self) -> None:
        if self._saving is not None:
            stack, self._saving = self._saving, None
            stack.close()

    def pause_hooks(self, paused: bool) -> None:
        self.hooks.pause(paused)

    @contextmanager
    def in_function(self, given: list[Tensor]) -> Iterator[None]:
        """A custom function may write all that it is given, and nothing it makes is replayed."""
        self.note_hidden_writes([tensor for tensor in given if not is_weight(tensor)])
        self.set_function_depth(self.function_depth + 1)
        try:
            yield
        finally:
            self.set_function_depth(self.function_depth - 1)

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
            if isinstance(node, node_class_of(function)):
                for saved in raw_saved_tensors(node):
                    if saved.data is not None and not _has_identity(saved.data):
                        saved.register_hooks(self.hooks.pack, self.hooks.unpack)

    @never_compile
    def expose(self, memory: Tensor | UntypedStorage) -> None:
        """The address of ``memory`` is about to leave torch."""
        if isinstance(memory, UntypedStorage):
            with unrecorded():
                memory = view_storage(memory, (torch.uint8, (0,), (1,), 0))
        storage = None if is_weight(memory) else storage_of(memory)
        if storage is not None:
            self.note_hidden_writes([memory])
            if not self.function_depth:
                self.tape.note_exposure(storage)

    @never_compile
    def note_hidden_writes(self, tensors: list[Tensor]) -> None:
        with unrecorded(), torch.no_grad():
            self.note_writes(tensors)

    def note_writes(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None:
                self.tape.before_write(storage)


def _has_identity(tensor: Tensor) -> bool:
    if has_own_dispatch(type(tensor)):
        return False
    return isinstance(tensor, Parameter) or (type(tensor) is Tensor and bool(vars(tensor)))
