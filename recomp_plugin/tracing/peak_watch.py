"""Read the allocator after every operator, where nothing else can tell how high memory went.

That is in a step that has turned out larger than its plan, and between a traced forward and its
backward.
Invariant: operators run as they do under the tracer, so the bits are the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import Mode, own_modes, under_fake_tensors, why_not_record
from recomp_plugin._torch.tensors import has_own_dispatch, tensors_in
from recomp_plugin.devices import Device
from recomp_plugin.devices.meter import Meter
from recomp_plugin.tape.operators import operator
from recomp_plugin.tape.storage import is_plain
from recomp_plugin.tracing.nodes import is_mode_sensitive, note_arrival
from recomp_plugin.tracing.notes import is_worth_reading

# More are taken for an evaluation that an unused graph has outlived.
_MOST_BLOCKS = 64


class _Reader(Mode):
    def __init__(self, device: Device, read: Callable[[int], int]) -> None:
        """``read`` is given the workspace of the operator that has just run."""
        self._device, self._read = device, read

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented
        op, kwargs, device = operator(func), kwargs or {}, self._device
        if op.is_view or under_fake_tensors():
            return op.call(*args, **kwargs)
        before = device.before_operator()
        result = op.call(*args, **kwargs)
        outputs = tensors_in(result)
        if all(map(is_plain, (*tensors_in((args, kwargs)), *outputs))):
            workspace = sum(device.workspace(before, func, args, kwargs, result))
            if is_worth_reading(device, outputs, workspace):
                self._read(workspace)
        return result


class GapWatch(_Reader):
    """Watches this thread's blocks without gradients, such as a teacher's forward.

    Other code there is not watched, since a backward may never come to end that.
    """

    _blocks = 0

    def begin(self) -> None:
        if self._blocks < _MOST_BLOCKS:
            patches.GRAD_SWITCHES.hold(self)
            current.on_grad_switch = self._follow_grad_mode
            self._follow_grad_mode()

    def end(self) -> None:
        if current.on_grad_switch == self._follow_grad_mode:
            current.on_grad_switch = None
        self.stop()
        patches.GRAD_SWITCHES.release(self)

    def _follow_grad_mode(self) -> None:
        self.stop()
        self._blocks += 1
        if self._blocks >= _MOST_BLOCKS or not patches.GRAD_SWITCHES.is_held_by(self):
            self.end()
        elif not (torch.is_grad_enabled() or own_modes() or why_not_record()):
            self.start()


class PeakWatch(_Reader):
    def __init__(self, meter: Meter) -> None:
        super().__init__(meter.device, meter.read)
        self._meter = meter

    def forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            patches.COMPOSITE_OVERRIDES.hold(self)
            self.start()
            return forward(*args, **kwargs)
        finally:
            self.stop()
            patches.COMPOSITE_OVERRIDES.release(self)

    @contextmanager
    def backward(self, backward: BackwardPass) -> Iterator[None]:
        hooks = []
        try:
            patches.COMPOSITE_OVERRIDES.hold(self)
            for node in backward.nodes():
                if hasattr(node, "variable"):
                    hooks.append(node.register_prehook(partial(note_arrival, self._meter, node)))
                else:
                    if not is_mode_sensitive(node):
                        hooks.append(node.register_prehook(lambda _: self.start()))
                    hooks.append(node.register_hook(self._leave_node))
            yield
        finally:
            for hook in hooks:
                hook.remove()
            patches.COMPOSITE_OVERRIDES.release(self)

    def _leave_node(self, gradients: Any, _: Any) -> None:
        self.stop()
        # A compiled or foreign backward runs no operator.
        if is_worth_reading(self._meter.device, tensors_in(gradients), 0):
            self._meter.read()
