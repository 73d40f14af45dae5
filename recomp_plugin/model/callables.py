"""Read a callable, without calling it, for the modules that it could run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from recomp_plugin._torch.modules import CHECKPOINT_FUNCTION

# Enough for a partial of a closure over a list of lists.
_DEPTH = 4


def module_of(function: Any) -> nn.Module | None:
    """The module that ``function`` is, or is a method of."""
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def modules_behind(items: Iterable[Any], depth: int = _DEPTH) -> Iterator[nn.Module]:
    """The modules among ``items``, and those that they are bound to, close over or name."""
    for item in items:
        if isinstance(item, nn.Module):
            yield item
        elif depth:
            yield from modules_behind(_referents(item), depth - 1)


def _referents(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple):
        yield from item
    elif isinstance(item, partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, MethodType):
        yield item.__self__
        # Of an object that is no module, only what the method names.
        names = getattr(getattr(item, "__code__", None), "co_names", ())
        yield from map(getattr(item.__self__, "__dict__", {}).get, names)
    elif isinstance(item, FunctionType):
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # It is still empty.
                yield cell.cell_contents
        yield from (*(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values())
        named = map(item.__globals__.get, item.__code__.co_names)
        yield from (each for each in named if isinstance(each, nn.Module))


def mentions_checkpoint(forward: Any) -> bool:
    """Whether ``forward``, or a decorator of it, looks as if it calls ``checkpoint``."""
    if isinstance(forward, partial):
        return forward.func is checkpoint or mentions_checkpoint(forward.func)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    # One that calls the function in its attribute is heard of through the stand-in there.
    names, scope = (
        () if CHECKPOINT_FUNCTION in names else names,
        getattr(forward, "__globals__", {}),
    )
    if any("checkpoint" in name.split("_") or scope.get(name) is checkpoint for name in names):
        return True
    return hasattr(forward, "__wrapped__") and mentions_checkpoint(forward.__wrapped__)
