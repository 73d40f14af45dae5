"""Read the allocator after every operator, in a step that has turned out larger than its plan.

Such a step was not traced, so nothing else can tell whether it passed the budget.
Invariant: operators run as they do under the tracer, so the bits are the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import Mode, under_fake_tensors
from recomp_plugin._torch.tensors import has_own_dispatch, tensors_in
from recomp_plugin.devices.meter import Meter
from recomp_plugin.tape.operators import operator
from recomp_plugin.tape.storage import is_plain
from recomp_plugin.tracing.nodes import is_mode_sensitive, note_arrival
from recomp_plugin.tracing.notes import is_worth_reading


class PeakWatch(Mode):
    def __init__(self, meter: Meter) -> None:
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

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented
        op, kwargs, device = operator(func), kwargs or {}, self._meter.device
        if op.is_view or under_fake_tensors():
            return op.call(*args, **kwargs)
        before = device.before_operator()
        result = op.call(*args, **kwargs)
        outputs = tensors_in(result)
        if all(map(is_plain, (*tensors_in((args, kwargs)), *outputs))):
            workspace = sum(device.workspace(before, func, args, kwargs, result))
            if is_worth_reading(device, outputs, workspace):
                self._meter.read(workspace)
        return result
