"""Remember what steps took beyond their traces, so that later plans leave room for it.

Between the last layer's forward and its backward, all that a plan keeps is in memory. What came on
top of that then will come on top of any other plan too, so the room that it needs is known.
Elsewhere it is not, and plans take the lowest-memory setting until a trace has seen the cause.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace

from recomp_plugin.planning.cache import PlanCache
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.shapes import Dims
from recomp_plugin.planning.timeline import MemoryLimits

_REMEMBERED = 8
# Steps that are traced in wait for a cause. A lazy gradient penalty commonly comes at every 16th.
_MOST_TRACES = 20


@dataclass
class Surprise:
    form: Hashable
    dims: Dims
    input_bytes: int
    # The course that the step was taken to follow, and the activations that it reached.
    ran: Prediction
    peak: int
    # What it needs on top of what a plan keeps; infinite if that is not known.
    room: float
    # Whether a trace can show it, and whether those that are known do.
    is_traceable: bool = True
    is_explained: bool = False


class Surprises:
    def __init__(self, plans: PlanCache) -> None:
        self._plans = plans
        self._known: deque[Surprise] = deque(maxlen=_REMEMBERED)
        self._traces_left = 0

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, surprise: Surprise, was_traced: bool = False) -> None:
        if surprise.is_traceable:
            # What was learnt of other shapes lacks the cause too.
            self.forget_traces(but_latest=was_traced)
        elif surprise.room <= self.room(surprise.dims, surprise.input_bytes):
            return
        self._known.append(surprise)
        if was_traced:
            self.take_in_trace(surprise.form)

    def forget_traces(self, but_latest: bool = False) -> None:
        self._plans.forget(but_latest)
        self._traces_left = _MOST_TRACES
        for each in self._known:
            each.is_explained = False

    def room(self, dims: Dims, input_bytes: int) -> float:
        """For a step of this shape. A cause is taken to grow with the inputs."""
        rooms = (
            each.room * max(1, input_bytes / max(1, each.input_bytes))
            for each in self._known
            if not (each.is_explained and (each.dims == dims or math.isinf(each.room)))
        )
        return max(rooms, default=0)

    def applied(self, limits: MemoryLimits, dims: Dims, input_bytes: int) -> MemoryLimits:
        if not self._known or not (room := self.room(dims, input_bytes)):
            return limits
        if math.isinf(room):
            return replace(limits, aim_activations=0)
        return replace(limits, rest_bytes=math.ceil(room))

    def take_in_trace(self, form: Hashable) -> None:
        waits = False
        for each in self._known:
            if each.is_traceable and not each.is_explained:
                each.is_explained = self._is_explained(each)
                waits |= math.isinf(each.room) and not each.is_explained
        if waits and self._traces_left:
            self._traces_left -= 1
            self._plans.request_retrace(form, outgrown=True, at_once=True)

    def _is_explained(self, surprise: Surprise) -> bool:
        """Whether today's traces would have foretold it."""
        limits = surprise.ran.limits
        known = self._plans.lookup(surprise.form, surprise.dims, limits).prediction
        if known is None:
            return False
        again = known.planner.carry_over(surprise.ran, known.costs, limits)
        return again.profile.activation_peak >= surprise.peak
