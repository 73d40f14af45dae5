"""Take over a model's own checkpointing.

transformers, diffusers and torch's wrapper each call a function that they keep in an attribute, and
get a stand-in there. Flags stay on, since a checkpointing layer also switches its KV cache off. A
direct call of torch's ``checkpoint`` is lifted (``_torch/checkpoints.py``) if a layer runs in it,
or if a layer hands it its own input and weights.
Invariant: the original still runs wherever no layer would be recorded in its place.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from recomp_plugin._torch import checkpoints, patches
from recomp_plugin._torch.autograd import current_pass, next_node_number
from recomp_plugin._torch.compiler import Resuming, get_callback, never_compile, set_callback
from recomp_plugin._torch.modes import why_not_record
from recomp_plugin._torch.modules import CHECKPOINT_FUNCTION, Named, has_class, saved_buffers
from recomp_plugin._torch.tensors import tensors_in, version_of
from recomp_plugin.model.callables import mentions_checkpoint, module_of, modules_behind
from recomp_plugin.model.stand_in import StandIn
from recomp_plugin.parallel.notices import Notices, announce
from recomp_plugin.tape.borrowed import is_quantised

_WRAPPER_FUNCTION = "checkpoint_fn"
_OWN_KEYWORDS = {
    "preserve_rng_state",
    *inspect.getfullargspec(inspect.unwrap(checkpoint)).kwonlyargs,
}
_FUNCTION_OF = methodcaller("get", CHECKPOINT_FUNCTION)
_DROPPED_GRADIENTS = (
    "Results will differ from earlier runs: the model's reentrant checkpointing was dropping "
    "gradients, as it does when none of its inputs requires one, or its outputs are in a list or "
    "dict. The plugin has taken it over, so those weights now get plain training's gradients. "
    "Freeze them if they should not train."
)
_ADVANCED_TWICE = (
    "Results will differ from earlier runs: the model's {kind}checkpointing was advancing buffers "
    "such as '{name}' twice a step. The plugin has taken it over, so in the layers they now "
    "advance once, as in plain training."
)
_BYPASSED = (
    "The model checkpoints the parts of '{name}' without calling it, so the plugin cannot take "
    "that over, and no budget is enforced there. Name modules that are called, with layers=..."
)


@dataclass
class _Call:
    """A layer's forward that is running."""

    layer: nn.Module
    inputs: Any
    # The checkpoint that the layer has put around its own work.
    region: checkpoints.Region | None = None


class _Thread(threading.local):
    # Of a layer that the plugin answers for.
    in_layer: _Call | None = None
    # Whether a stand-in has let through the call of a layer, or of a module made of layers.
    is_enclosed = False


class Takeover:
    def __init__(self, model: nn.Module, layers: Named, notices: Notices) -> None:
        self.thread, self._notices = _Thread(), notices
        self._layers = {module: name or type(module).__name__ for name, module in layers}
        self.has_run_layer = False
        # Whether layers must run through ``as_layer``, which others are spared.
        self.is_active = any(mentions_checkpoint(layer.forward) for layer in self._layers)
        self._is_announced = self._was_reentrant = False
        # Classes whose forward has been seen to do nothing outside its own checkpoint.
        self._self_checkpointing: set[type] = set()
        # Layers whose buffers have yet to be watched through a call.
        self._unwatched = {m for m in self._layers if any(map(saved_buffers, m.modules()))}
        self._repeatable = {
            layer for layer in self._layers if not any(map(_may_have_state, layer.modules()))
        }
        modules = list(model.modules())
        self._hosts = [m for m in modules if hasattr(m, "gradient_checkpointing")]
        self._tables = list(map(vars, self._hosts))
        self._inside = {m for layer in self._layers for m in layer.modules()}
        self._stand_ins = [
            self._stand_in(m, _WRAPPER_FUNCTION)
            for m in modules
            if has_class(m, "CheckpointWrapper")
        ]
        self._has_wrappers = bool(self._stand_ins)
        self._functions: list[Any] | None = None
        self.refresh()
        self._release = weakref.finalize(self, patches.CHECKPOINTS.release, id(self))
        patches.CHECKPOINTS.hold(id(self))
        checkpoints.owners[id(self)] = self

    def refresh(self) -> None:
        """A trainer may switch checkpointing on again at any time, with a new function."""
        if list(map(_FUNCTION_OF, self._tables)) == self._functions:
            return
        self._stand_ins = [each for each in self._stand_ins if each.is_in_place]
        for host, function in zip(self._hosts, map(_FUNCTION_OF, self._tables), strict=True):
            if function is not None and not isinstance(function, StandIn):
                self._stand_ins.append(self._stand_in(host, CHECKPOINT_FUNCTION))
        self._functions = list(map(_FUNCTION_OF, self._tables))
        is_on = any(getattr(host, "gradient_checkpointing", False) for host in self._hosts)
        if self._has_wrappers or (is_on and self._stand_ins):
            self._activate()

    def _activate(self) -> None:
        if not self._is_announced:
            self.is_active = self._is_announced = True
            announce(
                lambda: (
                    "The plugin takes over the model's own checkpointing, until remove(). "
                    'If that offloaded, give the plugin offload="host".'
                )
            )

    def remove(self) -> None:
        checkpoints.owners.pop(id(self), None)
        self._release()
        while self._stand_ins:
            self._stand_ins.pop().remove()

    def _stand_in(self, host: nn.Module, name: str) -> StandIn:
        return StandIn(host, name, self._within_layer if host in self._inside else self._around)

    def _within_layer(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_callback() not in (None, False):
            return _directly(original, *args, **kwargs)
        return self._around(original, *args, **kwargs)

    def _around(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The plan sets the tags on a layer's nodes aside.
            return original(*args, **kwargs)
        if args and (callback := get_callback()) not in (None, False):
            try:  # Dynamo could not trace the checkpoint. It is let in again behind that.
                set_callback(None)
                return self._around(original, Resuming(args[0], callback), *args[1:], **kwargs)
            finally:
                set_callback(callback)
        if self.thread.in_layer:
            return self._bypass(original, args, kwargs)
        module = module_of(args[0] if args else kwargs.get("function"))
        if module is None or not self._covers(module) or current_pass() != -1 or why_not_record():
            return original(*args, **kwargs)
        before = self.thread.is_enclosed
        try:
            self.thread.is_enclosed = True
            return self._bypass(original, args, kwargs)
        finally:
            self.thread.is_enclosed = before

    never_compile(_within_layer, callees=False)
    never_compile(_around, callees=False)

    def _bypass(self, original: Any, args: Any, kwargs: Any) -> Any:
        if _setting(original, kwargs, "use_reentrant"):
            return self.run_reentrant(partial(_directly, original, *args, **kwargs), args[1:])
        return _directly(original, *args, **kwargs)

    def _covers(self, module: nn.Module) -> bool:
        """Whether it is a layer, or holds one."""
        return not self._layers.keys().isdisjoint(module.modules())

    def lift(self) -> bool:
        """A layer, or a module around it, is being called. Lift any checkpoints that enclose it."""
        is_lifted = current_pass() == -1 and checkpoints.lift_regions()
        if is_lifted:
            self._activate()
        return is_lifted

    def note_region(self, region: checkpoints.Region, function: Any, args: Sequence[Any]) -> None:
        call = self.thread.in_layer
        if not self.has_run_layer:
            self._warn_if_bypassed(function)
        if call is not None and _is_around_all(call, function, args) and region.is_innermost:
            region.lift()
            call.region = region
            self._activate()

    def claims_reentrant(self, function: Any, args: Sequence[Any]) -> bool:
        if (call := self.thread.in_layer) is not None:
            return _is_around_all(call, function, args)
        if not self.has_run_layer:
            self._warn_if_bypassed(function)
        is_free = current_pass() == -1 and checkpoints.may_lift()
        return is_free and any(map(self._covers, modules_behind((function, *args))))

    def _warn_if_bypassed(self, function: Any) -> None:
        """As ``checkpoint_sequential`` does to a layer that is an ``nn.Sequential``."""
        reached = set(modules_behind((function,)))
        for layer, name in self._layers.items() if not any(map(self._covers, reached)) else ():
            if not reached.isdisjoint(layer.modules()):
                self._notices.warn("bypassed", _BYPASSED.format(name=name))

    def run_reentrant(self, run: Callable[[], Any], args: Sequence[Any]) -> Any:
        """``run`` stands for a reentrant checkpoint, which only follows the tensors that it is
        given, and returns, one by one."""
        self._was_reentrant = True
        output = run()
        followed = output if isinstance(output, tuple) else (output,)
        if not any(isinstance(each, torch.Tensor) and each.requires_grad for each in args):
            followed = ()
        if any(t.requires_grad and not _is_among(t, followed) for t in tensors_in(output)):
            self._notices.warn("dropped gradients", _DROPPED_GRADIENTS)
        return output

    def was_checkpointed(self, layer: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether the model would have checkpointed all of this call, so that doing so is safe."""
        given = (*args, *kwargs.values())
        if checkpoints.in_lifted_region() and any(isinstance(each, list | dict) for each in given):
            return False  # The checkpointed code may go on to change it, as a DenseNet's does.
        return layer in self._repeatable and self._is_enclosed(layer)

    def _is_enclosed(self, layer: nn.Module) -> bool:
        if self.thread.is_enclosed or isinstance(vars(layer).get(_WRAPPER_FUNCTION), StandIn):
            return True
        if type(layer) in self._self_checkpointing or checkpoints.in_lifted_region():
            return True
        is_on = layer.training and getattr(layer, "gradient_checkpointing", False)
        return is_on and has_class(layer, "GradientCheckpointingLayer")

    def as_layer(
        self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        before, call = self.thread.in_layer, _Call(layer, (args, kwargs))
        buffers = _stamps(layer) if layer in self._unwatched and layer.training else None
        first_node = next_node_number()
        try:
            self.thread.in_layer = call
            if current_pass() != -1:
                return self._run_again(layer, forward, args, kwargs)
            output = forward(*args, **kwargs)
        finally:
            self.thread.in_layer = before
        region = call.region
        if region and (region.first_node, region.end_node) == (first_node, next_node_number()):
            self._self_checkpointing.add(type(layer))
        if buffers is not None:
            self._compare_buffers(layer, buffers)
        return output

    def _compare_buffers(self, layer: nn.Module, before: dict[str, Any]) -> None:
        self._unwatched.discard(layer)
        after = _stamps(layer)
        changed = [name for name in before if before[name][1:] != after.get(name, ())[1:]]
        if changed and self._is_enclosed(layer):
            self._unwatched.clear()
            name = f"{self._layers[layer]}.{changed[0]}"
            if self._was_reentrant:
                self._notices.warn("buffers", _ADVANCED_TWICE.format(kind="reentrant ", name=name))
            else:
                announce(partial(_ADVANCED_TWICE.format, kind="", name=name))

    def _run_again(
        self, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """As it ran in forward, though checkpointing may have been switched, or put back, since."""
        changes, is_removed = _bypasses(layer), id(self) not in checkpoints.owners
        if has_class(layer, "GradientCheckpointingLayer"):
            changes.append((vars(layer), "gradient_checkpointing", True))
        before = [(table, name, table.get(name)) for table, name, _ in changes]
        try:
            patches.CHECKPOINTS.hold(id(changes))
            checkpoints.owners[id(self)] = self
            for table, name, value in changes:
                table[name] = value
            return forward(*args, **kwargs)
        finally:
            for table, name, value in before:
                table[name] = value
            if is_removed:
                checkpoints.owners.pop(id(self), None)
            patches.CHECKPOINTS.release(id(changes))


def _is_among(tensor: torch.Tensor, others: Sequence[Any]) -> bool:
    return any(tensor is other for other in others)


def _is_around_all(call: _Call, function: Any, args: Sequence[Any]) -> bool:
    """Whether a checkpoint within a layer is given its input, and can reach all its weights.

    Any other may be there to work in chunks, which holds less than replaying the layer would.
    """
    given = tensors_in(args)
    if call.region is not None or not (given and _is_among(given[0], tensors_in(call.inputs))):
        return False
    return any(
        module is call.layer or set(module.parameters()) >= set(call.layer.parameters())
        for module in modules_behind((function, *args))
    )


def _stamps(layer: nn.Module) -> dict[str, Any]:
    """Each buffer is held, so that no other can be given its id."""
    buffers = ((name, b) for name, b in layer.named_buffers() if not nn.parameter.is_lazy(b))
    return {name: (buffer, id(buffer), version_of(buffer)) for name, buffer in buffers}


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


def _setting(original: Any, kwargs: Any, name: str) -> Any:
    """One of ``checkpoint``'s keywords, whether it is given now or was bound before."""
    while isinstance(original, StandIn):
        original = original.original
    return kwargs.get(name, getattr(original, "keywords", {}).get(name))


def _directly(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What ``original`` would run in forward, with no checkpoint around it."""
    function, *given = args or (kwargs.pop("function"),)
    make_contexts = _setting(original, kwargs, "context_fn")
    kwargs = {name: value for name, value in kwargs.items() if name not in _OWN_KEYWORDS}
    context = None if make_contexts is None else make_contexts()[0]
    if context is None or type(context).__module__ == checkpoint.__module__:  # It only saves.
        return function(*given, **kwargs)
    with context:
        return function(*given, **kwargs)


never_compile(_directly, callees=False)
