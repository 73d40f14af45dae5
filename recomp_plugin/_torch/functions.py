"""Notice when a custom ``autograd.Function`` runs, and when its tensors are saved.

Up to torch 2.13 every call passes through a Python ``apply``. From 2.14 that is C++, and libraries
bind it when they are imported, so a call is known by the context object that it makes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import LayerListener, current
from recomp_plugin._torch.tensors import tensors_in

# These only relabel or communicate tensors, through the dispatcher.
_TRUSTED = (
    "torch.distributed.",
    "torch.nn.modules._functions",
    "deepspeed.runtime.zero.parameter_offload",
)
_module: Any = torch.autograd.function
APPLY_IS_PYTHON = isinstance(vars(_module.Function)["apply"], classmethod)


def _listener_for(function: Any) -> LayerListener | None:
    return None if function.__module__.startswith(_TRUSTED) else current.layer


def _guard(listener: LayerListener, function: Any, given: list[Any]) -> Any:
    return nullcontext() if listener.knows(function) else listener.in_function(function, given)


def apply(_: Any) -> Any:
    def noticed(cls: Any, *args: Any, **kwargs: Any) -> Any:
        original, listener = super(_module._SingleLevelFunction, cls).apply, _listener_for(cls)
        if listener is None:
            return original(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if listener.knows(cls):
            _enclose_next_forward(cls)
        with _guard(listener, cls, tensors), listener.keeping_identities(cls, tensors) as nodes:
            result = original(*args, **kwargs)
            nodes += {tensor.grad_fn for tensor in tensors_in(result)}
        return result

    return classmethod(never_compile(noticed, callees=False))


def context_init(_: Any) -> Any:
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
        listener = current.layer
        if listener is None:
            return original(*args, **kwargs)
        listener.end_saving()
        if listener.knows(function):
            return listener.run_known(function, original, args, kwargs)
        with listener.in_function(function, tensors_in((args, kwargs))):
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
            tensors, stack = tensors_in(tuple(self)), ExitStack()
            stack.enter_context(_guard(listener, self.function, []))
            nodes = stack.enter_context(listener.keeping_identities(self.function, tensors))
            nodes.append(self.context())
            listener.hold_while_saving(stack, len(tensors))


def save_for_backward(original: Callable[..., None]) -> Callable[..., None]:
    def noticed(context: Any, *tensors: Any) -> None:
        original(context, *tensors)
        if torch.compiler.is_compiling():
            return
        function = getattr(context, "_forward_cls", None)
        if function is not None and _listener_for(function) is not None:
            saving = context.to_save = _Saving(tensors)
            saving.function, saving.context = function, weakref.ref(context)

    return never_compile(noticed, callees=False)
