"""Make one call of a pure custom function into one operator, which either engine can replay.

The operator is given the function's tensors, and a token that carries the rest of the call. Its
results are the new tensors that the function returns or saves. Invariant: the first run is the
function's own, with its real context and arguments; a replay has a context that is thrown away.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from recomp_plugin._torch.autograd import takes_context
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import above_modes, excluded_keys, no_dispatch_modes
from recomp_plugin._torch.settings import RandomState, Setting, has_moved, random_state, restored
from recomp_plugin._torch.tensors import (
    has_memory,
    tensors_in,
    tree_flatten,
    tree_unflatten,
    version_of,
)
from recomp_plugin.devices import device_for
from recomp_plugin.errors import anchor_changed, replay_differs
from recomp_plugin.tape.draws import offset_now
from recomp_plugin.tape.known_kernels import is_own
from recomp_plugin.tape.operators import OWN_NAMESPACE, call_of
from recomp_plugin.tape.storage import address_of, is_plain

# Any further results are simply kept.
_RESULTS = 8
_LIBRARY = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
_CACHES_CASTS: Setting = torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled


@cache
def _operator_for(name: str) -> Any:
    _LIBRARY.define(
        f"{name}(Tensor[] tensors, Tensor token) -> ({', '.join(['Tensor?'] * _RESULTS)})"
    )
    _LIBRARY.impl(name, run_call, "CompositeExplicitAutograd")
    return getattr(getattr(torch.ops, OWN_NAMESPACE), name).default


def run_call(tensors: list[Tensor], token: Tensor) -> tuple[Tensor | None, ...]:
    call: _Call | _Once = call_of(token)
    return call.run(tensors)


def has_drawn(token: Tensor) -> bool:
    """Whether the call holds a generator's state for its replay."""
    return call_of(token).random is not None


class _Context:
    """Takes whatever a forward tells its context."""

    def __init__(self, needs_input_grad: Any) -> None:
        self.needs_input_grad, self.to_save = needs_input_grad, ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.to_save = tensors

    def _ignore(self, *_: Any) -> None:
        pass

    save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = _ignore


def _is_held_itself(tensor: Tensor) -> bool:
    """A weight with a class or attributes of its own, which a bare view of it would lack."""
    return isinstance(tensor, nn.Parameter) and (
        type(tensor) is not nn.Parameter or bool(vars(tensor))
    )


class _Call:
    def __init__(self, function: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._name, self._forward = function.__name__, forward
        context, args = (args[0], args[1:]) if takes_context(function) else (None, args)
        # This package's own functions say what they cost, in their first argument.
        self.flops: float | None = args[0].flops if is_own(function) else None
        self._needs = None if context is None else context.needs_input_grad
        self._first: Any = context, args, kwargs
        self._leaves, self._layout = tree_flatten((args, kwargs))
        self.tensors: list[Tensor] = []
        # By its place among the leaves, each tensor's index. A function may ask whether two of its
        # arguments are one object, so one that is given twice is listed once.
        self._places: dict[int, int] = {}
        indices: dict[int, int] = {}
        self._versions: list[tuple[Tensor, int]] = []
        for place, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor) and _is_held_itself(leaf):
                self._versions.append((leaf, version_of(leaf)))
            elif isinstance(leaf, Tensor):
                if id(leaf) not in indices:
                    indices[id(leaf)] = len(self.tensors)
                    self.tensors.append(leaf)
                self._places[place], self._leaves[place] = indices[id(leaf)], None
        self._need_gradients = [tensor.requires_grad for tensor in self.tensors]
        self._keys = excluded_keys()
        self._generator: torch.Generator | None = None
        self.random: RandomState | None = None
        self.result: Any = None
        self.repeated_flops = 0.0

    def prepare(self) -> None:
        device = self.tensors[0].device
        self._generator = device_for(device).generator()
        read = partial(torch.get_autocast_dtype, device.type)
        write = partial(torch.set_autocast_dtype, device.type)
        self._settings = (read, write), _CACHES_CASTS
        # Outside an autocast block nobody would empty the cache of casts.
        self._wanted = [read() if device.type != "meta" else None, False]

    def run(self, tensors: list[Tensor]) -> tuple[Tensor | None, ...]:
        layer, first, self._first = current.layer, self._first, None
        try:
            current.layer = None
            with above_modes(self._keys), torch.no_grad():
                context, result = (
                    self._replay(tensors) if first is None else self._run_first(*first)
                )
        finally:
            current.layer = layer
        known = set(map(address_of, (*tensors, *(t for t, _ in self._versions))))
        fresh = []
        for tensor in tensors_in((result, context and context.to_save)):
            if has_memory(tensor) and address_of(tensor) not in known:
                known.add(address_of(tensor))
                fresh.append(tensor)
        return (*fresh, *[None] * _RESULTS)[:_RESULTS]

    def _run_first(self, context: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        with no_dispatch_modes():
            random = None if self._generator is None else random_state(self._generator)
        self.result = self._forward(*([] if context is None else [context]), *args, **kwargs)
        with no_dispatch_modes():
            if random is not None and has_moved(random):
                self.random, self._draw_end = random, offset_now(random[0])
        return context, self.result

    def _replay(self, tensors: list[Tensor]) -> tuple[Any, Any]:
        for weight, version in self._versions:
            if version_of(weight) != version:
                raise anchor_changed("?", self._name, weight.shape)
        leaves = list(self._leaves)
        pairs = zip(tensors, self._need_gradients, strict=True)
        given = [tensor.detach().requires_grad_(is_needed) for tensor, is_needed in pairs]
        for place, index in self._places.items():
            leaves[place] = given[index]
        args, kwargs = tree_unflatten(leaves, self._layout)
        context = None if self._needs is None else _Context(self._needs)
        with restored(self._settings, self._wanted, self.random):
            result = self._forward(*([] if context is None else [context]), *args, **kwargs)
            if self.random is not None and offset_now(self.random[0]) != self._draw_end:
                raise replay_differs("?", self._name)  # Another thread has drawn.
        return context, result


def suits_one_operator(args: Any, kwargs: Any) -> bool:
    tensors = [tensor for tensor in tensors_in((args, kwargs)) if not _is_held_itself(tensor)]
    return bool(tensors) and all(is_plain(t) and not t.is_meta for t in tensors)


def call_as_operator(function: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run ``forward``, which is ``function``'s, and return what it does."""
    call = _Call(function, forward, args, kwargs)
    call.prepare()
    return _dispatch(function.__name__, call)


def run_as_operator(
    name: str, run: Callable[[], Any], tensors: list[Tensor], flops: float, repeated_flops: float
) -> Any:
    """Show a trace all of ``run``, which reads ``tensors``, as one call that is never replayed.

    ``repeated_flops`` are those that it takes beyond plain training's ``flops``.
    """
    return _dispatch(name, _Once(run, tensors, flops, repeated_flops))


class _Once:
    def __init__(
        self, run: Callable[[], Any], tensors: list[Tensor], flops: float, repeated_flops: float
    ) -> None:
        self._run, self._keys = run, excluded_keys()
        self.tensors, self.flops, self.repeated_flops = tensors, flops, repeated_flops
        self.result: Any = None

    def run(self, _: list[Tensor]) -> tuple[Tensor | None, ...]:
        with above_modes(self._keys):
            self.result = self._run()
        return (*tensors_in(self.result), *[None] * _RESULTS)[:_RESULTS]


def _dispatch(name: str, call: _Call | _Once) -> Any:
    with no_dispatch_modes():
        token = torch.empty(1, dtype=torch.uint8, device="cpu")[:0]
    vars(token.untyped_storage())["call"] = call
    try:
        _operator_for(re.sub(r"\W", "_", name, flags=re.ASCII))(call.tensors, token)
        return call.result
    finally:
        # A recipe holds the token, and must hold no tensor through it.
        call.tensors, call.result = [], None
