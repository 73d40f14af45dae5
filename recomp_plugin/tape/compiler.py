"""Where ``torch.compile`` has been applied, and how to step out of it and back in."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from recomp_plugin.tape.internals import C

# Sets the callback through which dynamo takes frames, and returns the one before. None is off.
set_callback: Callable[[Any], Any] = C._dynamo.eval_frame.set_eval_frame

_ORIGINAL = "_torchdynamo_orig_callable"
_copies: dict[Hashable, Callable[..., Any]] = {}


def eager_module(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile(module)`` was given."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else eager_module(inner)


def is_compiled_function(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and _ORIGINAL in vars(function)


def eager_function(function: Any) -> Any:
    """The function that ``torch.compile(function)`` was given."""
    return eager_function(vars(function)[_ORIGINAL]) if is_compiled_function(function) else function


def is_compiled(module: nn.Module) -> bool:
    """Whether calls of ``module`` itself enter the compiler."""
    return (
        module._compiled_call_impl is not None
        or "_orig_mod" in module._modules
        or is_compiled_function(vars(module).get("forward"))
    )


def graphs_compiled() -> int:
    utilities = sys.modules.get("torch._dynamo.utils")
    return 0 if utilities is None else int(utilities.counters["stats"]["unique_graphs"])


def private_copy(function: Callable[..., Any], name: str, key: Any) -> Callable[..., Any]:
    """``function`` with a code object that only callers with the same ``name`` and ``key`` get.

    Dynamo caches graphs by code object, up to a limit, and learns which sizes vary by its name.
    """
    if (name, key) not in _copies:
        code = function.__code__.replace(co_name=name)
        _copies[name, key] = types.FunctionType(code, function.__globals__, name)
    return _copies[name, key]
