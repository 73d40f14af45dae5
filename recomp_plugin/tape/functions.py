"""Notice when a custom ``autograd.Function`` runs, and when its tensors are saved.

Up to torch 2.13 every call passes through a Python ``apply``. From 2.14 that is C++, and libraries
bind it when they are imported, so a call is known by the context object that it makes.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin.tape.internals import never_compile
from recomp_plugin.tape.operators import tensors_in

# These only relabel or communicate tensors, through the dispatcher.
_TRUSTED = ("torch.distributed.", "torch.nn.modules._functions")
_module: Any = torch.autograd.function


class Listener(Protocol):
    def in_function(self, given: list[Tensor]) -> AbstractContextManager[None]: ...

    def keeping_identities(
        self, function: Any, tensors: list[Tensor]
    ) -> AbstractContextManager[list[Any]]: ...

    def hold_while_saving(self, stack: ExitStack, count: int) -> None: ...

    def end_saving(self) -> None: ...

    def expose(self, memory: Tensor | UntypedStorage) -> None: ...

    def pause_hooks(self, paused: bool) -> None: ...

    def run_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...


class _Current(threading.local):
    listener: Listener | None = None


current = _Current()


def _listener_for(function: Any) -> Listener | None:
    return None if function.__module__.startswith(_TRUSTED) else current.listener


def _apply(_: Any) -> Any:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original, listener = super(_module._SingleLevelFunction, cls).apply, _listener_for(cls)
        if listener is None:
            return original(*args, **kwargs)
        tensors = list(tensors_in((args, kwargs)))
        with listener.in_function(tensors), listener.keeping_identities(cls, tensors) as nodes:
            result = original(*args, **kwargs)
            nodes += {tensor.grad_fn for tensor in tensors_in(result)}
        return result

    return classmethod(never_compile(apply, callees=False))


def _context_init(_: Any) -> Any:
    def init(context: Any) -> None:
        function = getattr(context, "_forward_cls", None)
        if function is not None and _listener_for(function) is not None:
            _enclose_next_forward(function)

    return never_compile(init)


def _enclose_next_forward(function: Any) -> None:
    own, original = vars(function).get("forward"), function.forward

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if own is not None:
            function.forward = own
        elif "forward" in vars(function):
            del function.forward
        listener = current.listener
        if listener is None:
            return original(*args, **kwargs)
        listener.end_saving()
        with listener.in_function(list(tensors_in((args, kwargs)))):
            return original(*args, **kwargs)

    function.forward = staticmethod(never_compile(forward, callees=False))


class _Saving(tuple[Any, ...]):
    """The tensors to save. Autograd lets go of this just before it saves them."""

    function: Any
    context: weakref.ref[Any]

    def __del__(self) -> None:
        listener = _listener_for(self.function)
        if listener is not None:
            listener.end_saving()
            tensors, stack = list(tensors_in(self)), ExitStack()
            stack.enter_context(listener.in_function([]))
            nodes = stack.enter_context(listener.keeping_identities(self.function, tensors))
            nodes.append(self.context())
            listener.hold_while_saving(stack, len(tensors))


def _save_for_backward(original: Callable[..., None]) -> Callable[..., None]:
    def save_for_backward(context: Any, *tensors: Any) -> None:
        original(context, *tensors)
        if torch.compiler.is_compiling():
            return
        function = getattr(context, "_forward_cls", None)
        if function is not None and _listener_for(function) is not None:
            saving = context.to_save = _Saving(tensors)
            saving.function, saving.context = function, weakref.ref(context)

    return never_compile(save_for_backward, callees=False)


SITES: tuple[tuple[Any, str, Callable[[Any], Any]], ...] = (
    ((_module._SingleLevelFunction, "apply", _apply),)
    if isinstance(vars(_module.Function)["apply"], classmethod)
    else (
        (_module.BackwardCFunction, "__init__", _context_init),
        (_module.FunctionCtx, "save_for_backward", _save_for_backward),
    )
)
