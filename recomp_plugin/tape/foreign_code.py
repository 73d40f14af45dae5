"""What a layer does about code that the dispatcher cannot see, under either engine.

Custom autograd functions and raw pointers are how foreign kernels reach a tensor.
Invariant: unless such code is known to be pure, whatever it is given counts as written before it
runs, and is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from recomp_plugin._torch.autograd import (
    next_node_number,
    node_class_of,
    raw_saved_tensors,
    takes_context,
)
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import unrecorded
from recomp_plugin._torch.tensors import has_own_dispatch, is_weight, tensors_in
from recomp_plugin.tape.hooks import Hooks
from recomp_plugin.tape.known_kernels import is_generated, is_own
from recomp_plugin.tape.pure_calls import call_as_operator, suits_one_operator
from recomp_plugin.tape.storage import storage_of, view_storage
from recomp_plugin.tape.tape import Tape


class ForeignCodeGuard:
    """The ``LayerListener`` for one call of one layer."""

    tape: Tape
    hooks: Hooks
    # How many custom functions are running, or having their tensors saved.
    function_depth = 0
    # The last of them to begin.
    function_name = ""
    # The number that saves have if a known function makes them. Its backward may write them.
    writable_node = -1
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

    def unobserved(self, run: Callable[[], Any]) -> None:
        """Run work of this package's own, which touches nothing that the layer has made."""
        with unrecorded():
            run()

    def knows(self, function: Any) -> bool:
        is_known = self.tape.hazards.kernels.has_function(function)
        if is_known:  # Its saves must go through the hooks.
            self.set_function_depth(self.function_depth)
        return is_known and not self.function_depth

    def run_known(self, function: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_generated(function):  # It only calls its operator.
            result = forward(*args, **kwargs)
        elif suits_one_operator(args, kwargs):
            result = call_as_operator(function, forward, args, kwargs)
            if takes_context(function) and args[0].to_save:  # No patch was listening in there.
                args[0].save_for_backward(*args[0].to_save)
        else:
            with self.in_function(function, tensors_in((args, kwargs))):
                result = forward(*args, **kwargs)
        if not is_own(function):
            self.expect_writable_saves()
        return result

    def expect_writable_saves(self) -> None:
        self.writable_node = next_node_number()

    def is_in_known_kernel(self) -> bool:
        """Such a kernel may take addresses, as torch's own in Triton do, and writes only what its
        schema declares."""
        return False

    @contextmanager
    def in_function(self, function: Any, given: list[Tensor]) -> Iterator[None]:
        """A custom function may write all that it is given, and nothing it makes is replayed."""
        self.function_name = f"{function.__module__}.{function.__name__}"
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
        needs_none = function.__module__.startswith("torch.") or is_own(function)
        if needs_none or not (any(map(_has_identity, tensors)) and self.hooks.are_innermost):
            yield []
            return
        self.pause_hooks(True)
        try:
            yield nodes
        finally:
            self.pause_hooks(False)
        self.expect_writable_saves()
        for node in nodes:
            if isinstance(node, node_class_of(function)):
                for saved in raw_saved_tensors(node):
                    if saved.data is not None and not _has_identity(saved.data):
                        saved.register_hooks(self.hooks.pack, self.hooks.unpack)

    @never_compile
    def expose(self, memory: Tensor | UntypedStorage) -> None:
        """The address of ``memory`` is about to leave torch."""
        if self.is_in_known_kernel():
            return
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
