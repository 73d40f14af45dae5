"""The functions that stand in for torch's own while ``patches`` holds them.

Each builder takes the original and returns its stand-in, which tells a listener and then does what
the original does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch import zero
from recomp_plugin._torch.autograd import BackwardPass, current_pass
from recomp_plugin._torch.compiler import is_compiler_working, never_compile
from recomp_plugin._torch.listeners import backward_listeners, current, open_tapes
from recomp_plugin._torch.modes import (
    no_function_modes,
    under_fake_tensors,
    under_functorch,
    unrecorded,
)
from recomp_plugin._torch.tensors import Deferred, has_memory

Function = Callable[..., Any]


def backward_entry(original: Function) -> Function:
    def run(
        roots: Any, grads: Any, keep_graph: bool, create_graph: bool, *args: Any, **kwargs: Any
    ) -> Any:
        def call() -> Any:
            with unrecorded():  # Some gradient formulas round differently under a dispatch mode.
                return original(roots, grads, keep_graph, create_graph, *args, **kwargs)

        outermost: Callable[[], Any] = call
        # The compiler runs a backward on fake tensors, to trace it.
        if current_pass() == -1 and not (under_functorch() or under_fake_tensors()):
            is_last = not create_graph or kwargs.get("accumulate_grad", False)
            backward = BackwardPass(roots, keep_graph, is_last, bool(args and args[0]))
            for reference in backward_listeners[::-1]:
                if (listener := reference()) is not None:
                    outermost = functools.partial(listener.run_backward, backward, outermost)
        return outermost()

    return never_compile(run, callees=False)


def cross_entropy(original: Function) -> Function:
    def cross_entropy_loss(*args: Any, **kwargs: Any) -> Any:
        listener = None if torch.compiler.is_compiling() else current.cross_entropy
        if listener is None or is_compiler_working():
            return original(*args, **kwargs)
        return listener(original, *args, **kwargs)

    return cross_entropy_loss


def projection(original: Function) -> Function:
    @functools.wraps(original)
    def product(*args: Any, **kwargs: Any) -> Any:
        listener = None if torch.compiler.is_compiling() else current.projection
        if listener is None or is_compiler_working():
            return original(*args, **kwargs)
        return listener(original, args, kwargs)

    return product


def autocast_init(original: Function) -> Function:
    def init(block: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and current.is_dry_run and device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        original(block, device_type, dtype, *args, **kwargs)

    return init


def exposing(original: Function) -> Function:
    @functools.wraps(original)
    def method(memory: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and current.layer is not None:
            current.layer.expose(memory)
        return original(memory, *args, **kwargs)

    return method


@never_compile
def _note_escape(tensor: Tensor) -> None:
    with no_function_modes():
        if has_memory(tensor):
            for tape in tuple(open_tapes):
                tape.note_escape(tensor.untyped_storage())


def exporting(original: Function) -> Function:
    @functools.wraps(original)
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            (_note_escape if current.layer is None else current.layer.expose)(tensor)
        return original(tensor, *args, **kwargs)

    return never_compile(method, callees=False)


def data(original: Any) -> property:
    def read(tensor: Tensor) -> Any:
        # Inside a layer, the recorder sees what is written through the alias.
        is_outside = not torch.compiler.is_compiling() and current.layer is None
        if is_outside and not zero.thread.is_gathering:
            _note_escape(tensor)
        return original.__get__(tensor)

    def write(tensor: Tensor, value: Tensor) -> None:
        # ZeRO-3 only swaps a weight for another copy of it, which saves find for themselves.
        is_swap = zero.is_partitioned(tensor)
        if is_swap:
            zero.note_release(tensor)
        original.__set__(tensor, value.ordinary() if isinstance(value, Deferred) else value)
        for tape in () if is_swap else tuple(open_tapes):
            tape.note_rebinding(tensor)

    return property(never_compile(read), never_compile(write))


def toggling_hooks(original: Function, *, paused: bool) -> Function:
    def toggle(*args: Any, **kwargs: Any) -> None:
        listener = current.layer
        if listener is not None and paused:
            listener.pause_hooks(True)
        original(*args, **kwargs)
        if listener is not None and not paused:
            listener.pause_hooks(False)

    return toggle


def untraced(original: Function, after: Callable[[Any], None] | None = None) -> Function:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with unrecorded():
            result = original(self, *args, **kwargs)
            if after is not None:
                after(self)
            return result

    return never_compile(method)
