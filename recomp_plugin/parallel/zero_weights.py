"""Under ZeRO-3, let go of a layer's gathered weights after its forward, and find them in backward.

Invariant: which weights are gathered, and when, depends on the autograd graph alone and never on
the plan. So ranks with different plans issue the same collectives.
"""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import UntypedStorage, nn

from recomp_plugin._torch import zero
from recomp_plugin._torch.autograd import (
    BackwardPass,
    after_backward,
    next_node_number,
    number_of,
)
from recomp_plugin._torch.listeners import backward_listeners
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.errors import cannot_rebuild
from recomp_plugin.tape.tape import Tape


class _Weight:
    """Stands for the copy of a weight that forward used."""

    def __init__(self, parameter: Any, layer: str) -> None:
        self._parameter, self._layer = parameter, layer

    def for_autograd(self, may_be_written: bool = False) -> UntypedStorage:
        storage = zero.gathered_copy(self._parameter) if zero.is_gathered(self._parameter) else None
        if storage is None:
            reason = (
                "it reads a weight that ZeRO-3 has not gathered. Name another module's weight "
                "with deepspeed.zero.register_external_parameter"
            )
            raise cannot_rebuild(self._layer, reason)
        return storage

    def for_recipe(self) -> UntypedStorage:
        return self.for_autograd()


class _Call:
    """One call of a layer. The hooks on its graph keep this alive."""

    def __init__(self, name: str, weights: list[Any], updates: int, nodes: range) -> None:
        self.name, self.weights = name, weights
        # The engine's count at the time. An update advances no weight's version.
        self.updates = updates
        # The numbers of its autograd nodes, and of any since the layer before.
        self.nodes = nodes


class LayerWeights:
    """Holds all of one layer's weights at a time. Backward runs a call's nodes in one stretch."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._coordinator = zero.Coordinator(engine)
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self._next_node = 0
        self._held: _Call | None = None
        listener = weakref.ref(self)
        backward_listeners.append(listener)
        self.close = weakref.finalize(self, backward_listeners.remove, listener)

    def after_layer(self, tape: Tape, layer: nn.Module, output: Any) -> None:
        name, weights = type(layer).__name__, zero.weights_used_by(layer)
        own = {id(weight) for weight in weights}
        copies = [(zero.gathered_copy(weight), weight) for weight in weights]
        copies += [(storage, reference()) for storage, reference in zero.RELEASED.items()]
        for storage, weight in copies:
            if storage is not None and id(weight) in own:
                tape.park(storage, _Weight(weight, name))
        start, self._next_node = self._next_node, next_node_number()
        call = _Call(name, weights, self._engine.global_steps, range(start, self._next_node))
        self._calls.add(call)
        for tensor in tensors_in(output) or tensors_in(output, objects=True):
            # An argument that is handed on belongs to an earlier layer.
            if tensor.grad_fn is not None and number_of(tensor.grad_fn) in call.nodes:
                tensor.grad_fn.register_prehook(partial(self._enter, call))

    def run_backward(self, backward: BackwardPass, run: Callable[[], Any]) -> Any:
        """Backward may enter a layer by a value that it did not return, such as a router's loss."""
        calls = sorted(self._calls, key=lambda call: call.nodes.stop)
        stops = [call.nodes.stop for call in calls]
        newest: dict[_Call, Any] = {}
        for node in backward.nodes() if calls else ():
            number = number_of(node)
            index = bisect_right(stops, number)
            if index < len(calls) and number in (call := calls[index]).nodes:
                newest[call] = max(node, newest.get(call, node), key=number_of)
        hooks = [node.register_prehook(partial(self._enter, call)) for call, node in newest.items()]
        # A node that is held here would keep a custom function's context to the end of the pass.
        node = None
        newest.clear()
        try:
            return run()
        finally:
            for hook in hooks:
                hook.remove()
            self._leave()

    def _enter(self, call: _Call, _: Any) -> None:
        before = self._held
        if before is call:
            return
        if call.updates != self._engine.global_steps:
            reason = "DeepSpeed has updated its weights between forward and backward"
            raise cannot_rebuild(call.name, reason)
        if before is None:
            after_backward(self._leave)
        else:
            shared = {id(weight) for weight in call.weights}
            self._coordinator.release(w for w in before.weights if id(w) not in shared)
        self._held = call
        self._coordinator.hold(call.weights)

    def _leave(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._coordinator.release(held.weights)
