"""Where ``torch.compile`` has been applied, and how to step out of it and back in."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from recomp_plugin._torch.modules import COMPILED_CHILD

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C
_frames = _C._dynamo.eval_frame

# Sets the callback through which dynamo takes frames, and returns the one before. None is off.
set_callback: Callable[[Any], Any] = _frames.set_eval_frame
# Neither None nor False if the caller was reached from ``torch.compile``.
get_callback: Callable[[], Any] = _frames.get_eval_frame_callback

_ORIGINAL = "_torchdynamo_orig_callable"


def never_compile(function: F, *, callees: bool = True) -> F:
    """Have dynamo pass over ``function`` when it meets its frame, at no cost per call."""
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


class Resuming(functools.partial[Any]):
    """Calls ``function`` with dynamo on again, whose ``callback`` had been taken off."""

    callback: Any

    def __new__(cls, function: Callable[..., Any], callback: Any) -> Resuming:
        self = super().__new__(cls, function)
        self.callback = callback
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        before = set_callback(self.callback)
        try:
            return self.func(*self.args, *args, **self.keywords | kwargs)
        finally:
            set_callback(before)

    never_compile(__call__, callees=False)


def before_compiling(call: Callable[[], None]) -> None:
    """Have dynamo, which must have been imported, call this before it takes up any frame."""
    sys.modules["torch._dynamo.callback"].on_compile_start(lambda _: call())


def is_compiler_working() -> bool:
    """Whether the caller was called by the compiler itself, rather than traced or run by it."""
    return torch._guards.CompileContext.try_get() is not None


def constant_while_tracing(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without importing dynamo, which is slow."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def count_as_compiled() -> None:
    """``fullgraph=True`` objects to a call in which no compiled frame ran."""
    swap = getattr(_frames, "set_fullgraph_compiled_frame_count", None)
    if swap is not None and swap(-1) >= 0:
        swap(1)


def eager_module(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile(module)`` was given."""
    inner = module._modules.get(COMPILED_CHILD)
    return module if inner is None else eager_module(inner)


def is_compiled_function(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and _ORIGINAL in vars(function)


def eager_function(function: Any) -> Any:
    """The function that ``torch.compile(function)`` was given."""
    return eager_function(vars(function)[_ORIGINAL]) if is_compiled_function(function) else function


def compiled_among(modules: Iterable[nn.Module | None]) -> list[nn.Module]:
    """Those whose own calls enter the compiler."""
    return [
        module
        for module in modules
        if module is not None
        and (
            module._compiled_call_impl is not None
            or COMPILED_CHILD in module._modules
            or (
                type(own := vars(module).get("forward")) is types.FunctionType
                and _ORIGINAL in vars(own)
            )
        )
    ]


def with_own_code(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Dynamo caches graphs by code object, up to a limit, and learns which sizes vary by name."""
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, name)
