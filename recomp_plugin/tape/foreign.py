"""Notice code that the dispatcher cannot see, before it can write.

Custom autograd functions and raw pointers are how foreign kernels reach a tensor. Torch has no
hook for either, so while a layer is being recorded they pass through the stand-ins here.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from recomp_plugin.tape.internals import C, Interposer, never_compile

# These only relabel or communicate tensors, through the dispatcher.
_TRUSTED = ("torch.distributed.", "torch.nn.modules._functions")


class Listener(Protocol):
    def run_function(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def expose(self, tensor: Tensor) -> None: ...

    def pause_hooks(self, paused: bool) -> None: ...


class _Current(threading.local):
    listener: Listener | None = None


current = _Current()
_BASE: Any = torch.autograd.function._SingleLevelFunction


def _function_apply(_: Any) -> Any:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original = super(_BASE, cls).apply
        listener = current.listener
        if listener is None or cls.__module__.startswith(_TRUSTED):
            return original(*args, **kwargs)
        return listener.run_function(original, args, kwargs)

    return classmethod(never_compile(apply, callees=False))


def _exposing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and current.listener is not None:
            current.listener.expose(tensor)
        return original(tensor, *args, **kwargs)

    return method


def _toggling_hooks(paused: bool) -> Callable[[Any], Any]:
    """``torch.func.grad`` inside a layer refuses to run under saved-tensor hooks."""

    def build(original: Callable[..., None]) -> Callable[..., None]:
        def toggle(*args: Any, **kwargs: Any) -> None:
            listener = current.listener
            if listener is not None and paused:
                listener.pause_hooks(True)
            original(*args, **kwargs)
            if listener is not None and not paused:
                listener.pause_hooks(False)

        return toggle

    return build


WATCH = Interposer(
    (_BASE, "apply", _function_apply),
    *((Tensor, name, _exposing) for name in ("data_ptr", "numpy", "__dlpack__")),
    (C._autograd, "_saved_tensors_hooks_disable", _toggling_hooks(True)),
    (C._autograd, "_saved_tensors_hooks_enable", _toggling_hooks(False)),
)
