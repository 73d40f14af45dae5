"""The object that stands in for a module's ``forward``."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from recomp_plugin.planning.levels import NONE
from recomp_plugin.tape import compiler, tags
from recomp_plugin.tape.internals import never_compile, under_compiler
from recomp_plugin.tape.wary import run_without_gradients


class Owner(Protocol):
    def run(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any: ...

    def remove(self) -> None: ...


class Wrapper:
    """Hands calls to its owner while gradients are on. Class, tree and state stay as they are."""

    enters_compiler = False

    def __init__(self, module: nn.Module, name: str, is_layer: bool, owner: Owner) -> None:
        self.module = module
        self.name = name or type(module).__name__
        self.is_layer = is_layer
        self.owner: Owner | None = owner
        # What the compiler replays in this layer. Dynamo guards on it, so a change compiles again.
        self.level = NONE
        self.forward: Callable[..., Any] = module.forward
        self._was_own = "forward" in vars(module)
        # Hosts read the signature of forward, for instance to pick a dataset's columns.
        functools.update_wrapper(self, self.forward, updated=())
        vars(module)["forward"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return tags.run_tagged(self.level, self.forward, args, kwargs)
        if self.owner is None:
            return self.forward(*args, **kwargs)
        if under_compiler():
            # The books are kept outside the compiler, which is let in again for the forward.
            callback = compiler.set_callback(None)
            try:
                detour = _Detour(self, callback)
                if not torch.is_grad_enabled():
                    return detour.forward(*args, **kwargs)
                return self.owner.run(detour, args, kwargs)
            finally:
                compiler.set_callback(callback)
        if not torch.is_grad_enabled():
            return run_without_gradients(self.forward, args, kwargs)
        return self.owner.run(self, args, kwargs)

    never_compile(__call__, callees=False)

    def __getattr__(self, name: str) -> Any:
        """``torch.export`` and TorchScript read ``forward`` as a function."""
        if name in ("__code__", "__globals__", "__closure__"):
            return getattr(self.forward, name)
        raise AttributeError(name)

    def uninstall(self) -> None:
        """Put the original back. If something has wrapped this wrapper since, only fall silent."""
        self.owner, self.level = None, NONE
        if vars(self.module).get("forward") is self:
            if self._was_own:
                vars(self.module)["forward"] = self.forward
            else:
                del vars(self.module)["forward"]

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles get the plain ``forward``, and load without this package."""
        if self._was_own:
            return operator.getitem, ((self.forward,), 0)
        return getattr, (self.module, "forward")


class _Detour(Wrapper):
    """A wrapper as its owner sees it, for one call that came from ``torch.compile``."""

    enters_compiler = True

    def __init__(self, wrapper: Wrapper, callback: Any) -> None:
        self.module, self.name, self.is_layer = wrapper.module, wrapper.name, wrapper.is_layer
        self.forward = functools.partial(_resume, wrapper, callback)


def _resume(wrapper: Wrapper, callback: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(wrapper.module)
    frame = compiler.private_copy(_frame, f"{kind.__name__}_forward", (kind, wrapper.level))
    compiler.set_callback(callback)
    try:
        return frame(wrapper.level, wrapper.forward, args, kwargs)
    finally:
        compiler.set_callback(None)


def _frame(level: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What dynamo compiles in place of ``forward``."""
    return tags.run_tagged(level, forward, args, kwargs)


def owners_within(model: nn.Module) -> list[Owner]:
    """Whoever has wrapped a part of ``model`` already."""
    owners = {}
    for module in model.modules():
        forward = vars(module).get("forward")
        while forward is not None:
            if isinstance(forward, Wrapper) and forward.owner is not None:
                owners[id(forward.owner)] = forward.owner
            forward = getattr(forward, "__wrapped__", None)
    return list(owners.values())
