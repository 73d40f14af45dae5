"""The object that stands in for a module's ``forward``."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from recomp_plugin._torch import compiler
from recomp_plugin._torch.partitioner import end_layer
from recomp_plugin.compiled.compiler import Compiler, begin_layer
from recomp_plugin.model.stand_in import StandIn
from recomp_plugin.tape.borrowed import LayerBuffers


class Owner(Protocol):
    @property
    def compiler(self) -> Compiler | None: ...

    def run(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any: ...

    def run_without_gradients(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any: ...

    def remove(self) -> None: ...


class Wrapper(StandIn):
    """Hands calls to its owner. The module's class, tree and state stay as they are."""

    # For a call that came from ``torch.compile``, the wrapper that would run it without.
    uncompiled: Wrapper | None = None

    def __init__(self, module: nn.Module, name: str, is_layer: bool, owner: Owner) -> None:
        self.module = module
        self.name = name or type(module).__name__
        self.is_layer = is_layer
        self.owner: Owner | None = owner
        # Names the owner to code that dynamo traces, which guards on it.
        self.mark = owner.compiler.mark if is_layer and owner.compiler else ""
        self.buffers = (is_layer and LayerBuffers(module)) or None
        super().__init__(module, "forward", None)
        self._function = None if self.was_own else type(module).forward
        # A shallow copy would otherwise share this wrapper, and so run as the original.
        self._state = StandIn(module, "__getstate__", _without_stand_ins)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            is_marked = self.mark and torch.is_grad_enabled() and begin_layer(self.mark)
            output = self.original(*args, **kwargs)
            if is_marked:
                end_layer()
            return output
        if self._function is not None and self._function is not type(self.module).forward:
            # The module's class, or that class's forward, has been replaced since.
            self._function = type(self.module).forward
            self.original = types.MethodType(self._function, self.module)
        if self.owner is None:
            return self.original(*args, **kwargs)
        if compiler.get_callback() not in (None, False) and self.owner.compiler:
            # The session works outside the compiler, which is let in again for the forward.
            callback = compiler.set_callback(None)
            try:
                detour = _Detour(self, self.owner.compiler, callback)
                if not torch.is_grad_enabled():
                    return detour.original(*args, **kwargs)
                return self.owner.run(detour, args, kwargs)
            finally:
                compiler.set_callback(callback)
        if not torch.is_grad_enabled():
            return self.owner.run_without_gradients(self, args, kwargs)
        return self.owner.run(self, args, kwargs)

    compiler.never_compile(__call__, callees=False)

    def remove(self) -> None:
        self.owner, self.mark = None, ""
        self._state.remove()
        super().remove()


def _without_stand_ins(get_state: Callable[[], Any]) -> Any:
    state = get_state()
    if isinstance(state, dict):
        state = dict(state)
        for name in ("forward", "__getstate__"):
            while isinstance(top := state.get(name), StandIn):
                del state[name]
                if top.was_own:
                    state[name] = top.original
    return state


class _Detour(Wrapper):
    """A wrapper as its owner sees it, for one call that came from ``torch.compile``."""

    buffers = None

    def __init__(self, wrapper: Wrapper, compiler: Compiler, callback: Any) -> None:
        self.module, self.name, self.is_layer = wrapper.module, wrapper.name, wrapper.is_layer
        self.original = functools.partial(compiler.enter, wrapper, callback)
        self.uncompiled = wrapper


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
