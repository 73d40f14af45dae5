"""Keep forwards without gradients, outside any training step, within the limit.

Invariant: with room to spare, and in generation, the model runs as it would with nothing attached.
"""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import under_fake_tensors, why_not_record
from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.settings import autocast_dtype
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin._torch.zero import whole_shape
from recomp_plugin.budget.guard import Guard
from recomp_plugin.config import Options
from recomp_plugin.devices.meter import Meter
from recomp_plugin.loss_head.evaluation import EvaluationHead, PlainHead
from recomp_plugin.loss_head.teacher import TeacherWatch
from recomp_plugin.model.wrapper import Wrapper
from recomp_plugin.tiles.need import LayerCall, Need
from recomp_plugin.tracing.signature import signature_of

# A layer's rows only suggest the logits', so the projection is looked for well before it is tight.
_CAUTION = 2
_LOGIT_BYTES = 4


class Evaluation(threading.local):
    """Each thread has its own state."""

    def __init__(self, guard: Guard, options: Options, width: int, tiles: Need) -> None:
        """``width`` is the most columns that logits may have."""
        self._guard, self._options, self._width = guard, options, width
        self._plain, self._tiles = PlainHead(None), tiles
        # Of the running evaluation; or of the last, if that has deferred any logits.
        self.head: EvaluationHead | None = None
        # The bytes that the running evaluation may still allocate.
        self.room: Callable[[], float] = lambda: math.inf
        self._depth = self._blocks = 0
        self._is_open = self._is_left_alone = self._in_layer = self._has_layers = False
        self._teacher, self._has_teacher = TeacherWatch(), False
        # What was allocated when it began.
        self._start: int | None = None

    def enclose(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a host's ``step``, which evaluates one batch, the loss included."""
        blocks = self._blocks
        try:
            self._blocks = blocks + 1
            if not blocks:
                self.expect_teacher()
            return step(*args, **kwargs)
        finally:
            self._blocks = blocks
            self.end()

    def expect_teacher(self) -> None:
        """A block begins, in which a model that is not attached may make its logits first."""
        self._teacher.listen(self._width * self._options.rules.recomputes, self._join_teacher)

    def _join_teacher(self, hidden: Tensor) -> None:
        self._begin({})
        if self.head is not None and self._is_open:
            self._has_teacher = True
            self.head.leave_layer()

    @property
    def is_in_block(self) -> bool:
        return self._blocks > 0

    def run(self, wrapper: Wrapper, is_enclosed: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Run a wrapped module. If it ``is_enclosed`` with its loss, the caller calls ``end``."""
        depth = self._depth
        if self._in_layer or (depth and self._is_left_alone):
            return wrapper.original(*args, **kwargs)
        try:
            self._depth = depth + 1
            self._teacher.stop()
            goes_on, self._has_teacher = wrapper.is_layer or self._has_teacher, False
            if not depth and not (goes_on and self._is_open):
                self._begin(kwargs)
            if wrapper.is_layer and not self._is_left_alone:
                return self._run_layer(wrapper, args, kwargs)
            output = wrapper.original(*args, **kwargs)
            if not depth and (is_enclosed or self._blocks) and self._has_layers and self.head:
                self.head.leave_layer()
            return output
        finally:
            self._depth = depth
            if not (depth or is_enclosed):
                self.end()

    def _run_layer(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        """Every layer call of an evaluation comes through here."""
        head = self.head
        if head is not None and current.projection is not None:
            head.enter_layer()
        if not (self._has_layers or self._guard.has_stepped):
            self._guard.make_room_for(_LOGIT_BYTES * _rows((args, kwargs)) * self._width)
        try:
            self._in_layer = self._has_layers = True
            output = self._forward(wrapper, args, kwargs)(*args, **kwargs)
        finally:
            self._in_layer = False
        if head and _CAUTION * self._plain.bytes_for(_rows(output), self._width) > self.room():
            head.leave_layer()
        return output

    def _forward(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Callable[..., Any]:
        """The layer's, in tiles if it would not fit without."""
        if (tiling := self._tiles.tiling) is None:
            return wrapper.original
        device = self._guard.meter.device
        call = LayerCall(args, kwargs, device, autocast_dtype(device.torch_device), trains=False)
        form = Evaluation, signature_of(args, kwargs).form, call.autocast
        if not self._tiles.are_needed(form, call, self.room()):
            return wrapper.original
        return partial(tiling.run_layer, wrapper.module, wrapper.original)

    def _begin(self, kwargs: Any) -> None:
        guard, start = self._guard, self._start
        self._is_left_alone, self._has_layers = True, False
        if why_not_record() or under_fake_tensors():
            return
        self.make_way()
        if _is_generation(kwargs):
            return
        guard.follow_model()
        if guard.last is not None and guard.last.ran.planner.trace is not self._plain.trace:
            self._plain = PlainHead(guard.last.ran.planner.trace)
        self._start = guard.meter.peek() if start is None else start
        self.room = partial(_room, guard.meter, guard.ceiling(self._start))
        self.head = EvaluationHead(guard.meter.device, self._plain, self.room, self._options.exact)
        self._is_open, self._is_left_alone = True, False

    def end(self) -> None:
        """The forward is over, and so is any block around it."""
        if self._depth or self._blocks:
            return
        self._teacher.stop()
        head, self._is_open, self._has_teacher, self._start = self.head, False, False, None
        if head is not None:
            head.end_forward()
            if head.head is None or not head.head.projections:
                self.head = None
            else:
                self._guard.before_update = self.make_way

    def make_way(self) -> None:
        """Call before anything else needs the memory of its logits, or changes the weights."""
        self._teacher.stop()
        head, self.head, self._is_open = self.head, None, False
        self._start = self._guard.before_update = None
        if head is not None:
            head.make_way()


def widest_outside(model: nn.Module, layers: Named) -> int:
    """The longest side of any matrix that is not in a layer."""
    inside = {id(parameter) for _, layer in layers for parameter in layer.parameters()}
    outside = (p for p in model.parameters() if id(p) not in inside and not nn.parameter.is_lazy(p))
    return max((max(shape) for shape in map(whole_shape, outside) if len(shape) == 2), default=0)


def _rows(value: Any) -> int:
    """Of its first tensor, such as tokens."""
    return sum(math.prod(t.shape[:-1]) for t in tensors_in(value)[:1] if not t.is_nested)


def _room(meter: Meter, ceiling: float) -> float:
    return ceiling - meter.peek()


def _is_generation(kwargs: dict[str, Any]) -> bool:
    """Whether the call has no labels, and is given a cache or comes from a ``generate``."""
    given = [name for name, value in kwargs.items() if value is not None and value is not False]
    if "labels" in given:
        return False
    if any("cache" in name or name.startswith("past_key") for name in given):
        return True
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "generate":
        frame = frame.f_back
    return frame is not None
