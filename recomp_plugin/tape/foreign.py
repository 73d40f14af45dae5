"""Notice code that the dispatcher cannot see, before it can write.

Custom autograd functions and raw pointers are how foreign kernels reach a tensor. Torch has no
hook for either, so while a layer is being recorded they pass through the stand-ins here.
``.data``, NumPy and DLPack give aliases whose writes no version counts; those are watched for as
long as a tape has recipes to guard.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
import torch.utils.dlpack
from torch import Tensor, UntypedStorage, nn

from recomp_plugin.tape.functions import SITES, current
from recomp_plugin.tape.internals import C, Interposer, never_compile
from recomp_plugin.tape.rebinding import rebind
from recomp_plugin.tape.storage import storage_of


class Guarded(Protocol):
    def note_escape(self, storage: UntypedStorage) -> None: ...

    def protect_anchors(self, storage: UntypedStorage) -> None: ...


guarded: list[Guarded] = []


def _exposing(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(memory: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and current.listener is not None:
            current.listener.expose(memory)
        return original(memory, *args, **kwargs)

    return method


@never_compile
def _note_escape(tensor: Tensor) -> None:
    with C.DisableTorchFunction():
        storage = storage_of(tensor)
        if storage is not None:
            for tape in tuple(guarded):
                tape.note_escape(storage)


def _exporting(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            (_note_escape if current.listener is None else current.listener.expose)(tensor)
        return original(tensor, *args, **kwargs)

    return never_compile(method, callees=False)


def _data(original: Any) -> property:
    def read(tensor: Tensor) -> Any:
        # Inside a layer, the recorder sees what is written through the alias.
        if not torch.compiler.is_compiling() and current.listener is None:
            _note_escape(tensor)
        return original.__get__(tensor)

    return property(never_compile(read), never_compile(rebind))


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


def _linear(original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's own linear layer writes nothing, so the recorder may look away while it runs."""

    @functools.wraps(original)
    def forward(self: nn.Linear, input: Tensor) -> Any:
        listener = None if torch.compiler.is_compiling() else current.listener
        if listener is None or type(self) is not nn.Linear or F.linear is not C._nn.linear:
            return original(self, input)
        return listener.run_linear(input, self.weight, self.bias)

    is_torchs_own = getattr(original, "__globals__", None) is vars(nn.modules.linear)
    return forward if is_torchs_own else original


WATCH = Interposer(
    (nn.Linear, "forward", _linear),
    *SITES,
    (Tensor, "data_ptr", _exposing),
    (UntypedStorage, "data_ptr", _exposing),
    (Tensor, "apply_", _exposing),
    (Tensor, "map_", _exposing),
    (torch, "to_dlpack", _exposing),
    (torch.utils.dlpack, "to_dlpack", _exposing),
    (C._autograd, "_saved_tensors_hooks_disable", _toggling_hooks(True)),
    (C._autograd, "_saved_tensors_hooks_enable", _toggling_hooks(False)),
)
_ESCAPES = Interposer(
    (Tensor, "data", _data), (Tensor, "numpy", _exporting), (Tensor, "__dlpack__", _exporting)
)


def guard(tape: Guarded) -> None:
    if tape not in guarded:
        guarded.append(tape)
        _ESCAPES.acquire()


def unguard(tape: Guarded) -> None:
    if tape in guarded:
        guarded.remove(tape)
        _ESCAPES.release()
