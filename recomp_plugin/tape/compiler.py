"""What ``torch.compile`` has done to a model, read without importing the compiler."""

from __future__ import annotations

from typing import Any

from torch import nn


def eager_module(module: nn.Module) -> nn.Module:
    """The module that ``torch.compile(module)`` was given."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else eager_module(inner)


def eager_function(function: Any) -> Any:
    """The function that ``torch.compile(function)`` was given, through any ``functools.wraps``."""
    if callable(function) and not isinstance(function, nn.Module):
        while "_torchdynamo_orig_callable" in getattr(function, "__dict__", ()):
            function = function._torchdynamo_orig_callable
    return function
