"""Take over a model's own checkpointing: transformers', diffusers' and torch's wrapper.

Each calls a function that it keeps in an attribute, and gets a stand-in there. Flags stay on, since
a checkpointing layer also switches its KV cache off. Invariant: the original still runs wherever
what it encloses would not be recorded.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from recomp_plugin._torch.autograd import current_pass
from recomp_plugin._torch.compiler import get_callback
from recomp_plugin._torch.modes import why_not_record
from recomp_plugin._torch.modules import CHECKPOINT_FUNCTION, Named, has_class, saved_buffers
from recomp_plugin._torch.zero import whole_shape
from recomp_plugin.model.stand_in import StandIn
from recomp_plugin.parallel.notices import announce
from recomp_plugin.tape.borrowed import is_quantised

_WRAPPER_FUNCTION = "checkpoint_fn"
_OWN_KEYWORDS = {
    "preserve_rng_state",
    *inspect.getfullargspec(inspect.unwrap(checkpoint)).kwonlyargs,
}
_FUNCTION_OF = methodcaller("get", CHECKPOINT_FUNCTION)


class _Thread(threading.local):
    # Whether a layer that the plugin answers for is running its forward.
    in_layer = False
    # Whether a stand-in has let through the call of a layer, or of a module made of layers.
    is_enclosed = False


class Takeover:
    def __init__(self, model: nn.Module, layers: Named) -> None:
        self.thread = _Thread()
        self.is_active = False
        self._layers = {module for _, module in layers}
        self._weights = {id(p) for layer in self._layers for p in layer.parameters()}
        self._repeatable = {
            layer for layer in self._layers if not any(map(_may_have_state, layer.modules()))
        }
        self._covered: dict[nn.Module, bool] = {}
        modules = list(model.modules())
        self._hosts = [m for m in modules if hasattr(m, "gradient_checkpointing")]
        self._tables = list(map(vars, self._hosts))
        self._stand_ins = [
            StandIn(m, _WRAPPER_FUNCTION, self._around)
            for m in modules
            if has_class(m, "CheckpointWrapper")
        ]
        self._has_wrappers = bool(self._stand_ins)
        self._functions: list[Any] | None = None
        self.refresh()

    def refresh(self) -> None:
        """A trainer may switch checkpointing on again at any time, with a new function."""
        if list(map(_FUNCTION_OF, self._tables)) == self._functions:
            return
        self._stand_ins = [each for each in self._stand_ins if each.is_in_place]
        for host, function in zip(self._hosts, map(_FUNCTION_OF, self._tables), strict=True):
            if function is not None and not isinstance(function, StandIn):
                self._stand_ins.append(StandIn(host, CHECKPOINT_FUNCTION, self._around))
        self._functions = list(map(_FUNCTION_OF, self._tables))
        is_on = any(getattr(host, "gradient_checkpointing", False) for host in self._hosts)
        if (self._has_wrappers or (is_on and self._stand_ins)) and not self.is_active:
            self.is_active = True
            announce(
                lambda: (
                    "The plugin takes over the model's own checkpointing, until remove(). "
                    'If that offloaded, give the plugin offload="host".'
                )
            )

    def remove(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().remove()

    def _around(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_callback() not in (None, False):
            return original(*args, **kwargs)
        if self.thread.in_layer:
            return _directly(original, *args, **kwargs)
        module = _module_of(args[0] if args else kwargs.get("function"))
        if module is None or not self._covers(module) or current_pass() != -1 or why_not_record():
            return original(*args, **kwargs)
        before = self.thread.is_enclosed
        try:
            self.thread.is_enclosed = True
            return _directly(original, *args, **kwargs)
        finally:
            self.thread.is_enclosed = before

    def _covers(self, module: nn.Module) -> bool:
        """Whether all that it multiplies by lies in layers."""
        if module not in self._covered:
            matrices = [id(p) for p in module.parameters() if len(whole_shape(p)) > 1]
            has_layer = not self._layers.isdisjoint(module.modules())
            self._covered[module] = has_layer and self._weights.issuperset(matrices)
        return self._covered[module]

    def was_checkpointed(self, layer: nn.Module) -> bool:
        """Whether the model would have checkpointed all of this call, so that doing so is safe."""
        if layer not in self._repeatable:
            return False
        if self.thread.is_enclosed or isinstance(vars(layer).get(_WRAPPER_FUNCTION), StandIn):
            return True
        is_on = layer.training and getattr(layer, "gradient_checkpointing", False)
        return is_on and has_class(layer, "GradientCheckpointingLayer")

    def as_layer(
        self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if current_pass() != -1:
            return _run_again(layer, forward, args, kwargs)
        before = self.thread.in_layer
        try:
            self.thread.in_layer = True
            return forward(*args, **kwargs)
        finally:
            self.thread.in_layer = before


def _may_have_state(module: nn.Module) -> bool:
    """Such as running statistics, which a second run would advance. Quantised weights are none."""
    buffers = saved_buffers(module)
    own = (*buffers, *module.parameters(recurse=False))
    return any(buffer.is_floating_point() for buffer in buffers) and not any(map(is_quantised, own))


def bypass_checkpointing(twin: nn.Module) -> None:
    """For good, in a copy of the model."""
    for table, name, value in _bypasses(twin):
        table[name] = value


def _bypasses(model: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    return [
        (vars(module), name, partial(_directly, vars(module)[name]))
        for module in model.modules()
        for name in (CHECKPOINT_FUNCTION, _WRAPPER_FUNCTION)
        if callable(vars(module).get(name))
    ]


def _run_again(layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """As it ran in forward, though checkpointing may have been switched, or put back, since."""
    changes = _bypasses(layer)
    if has_class(layer, "GradientCheckpointingLayer"):
        changes.append((vars(layer), "gradient_checkpointing", True))
    before = [(table, name, table.get(name)) for table, name, _ in changes]
    try:
        for table, name, value in changes:
            table[name] = value
        return forward(*args, **kwargs)
    finally:
        for table, name, value in before:
            table[name] = value


def _directly(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What ``original`` would run in forward, with no checkpoint around it."""
    function, *given = args or (kwargs.pop("function"),)
    while isinstance(original, StandIn):
        original = original.original
    make_contexts = kwargs.get("context_fn", getattr(original, "keywords", {}).get("context_fn"))
    kwargs = {name: value for name, value in kwargs.items() if name not in _OWN_KEYWORDS}
    context = None if make_contexts is None else make_contexts()[0]
    if context is None or type(context).__module__ == checkpoint.__module__:  # It only saves.
        return function(*given, **kwargs)
    with context:
        return function(*given, **kwargs)


def _module_of(function: Any) -> nn.Module | None:
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None
