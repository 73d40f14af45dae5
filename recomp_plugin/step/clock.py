"""Time a step, and work out how much longer it took than it would have without the plugin.

On a CPU that is the time that the plugin spent. A GPU runs behind the host, so each of the two can
hide the other's added work. The step is cut into three phases: the layers' forward, the loss head,
and the layers' backward. Host and device are then taken through those as two queues, once with
what the plugin added to each and once without.
Invariant: only a traced step, or the first, waits for the device.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from recomp_plugin.devices import Device
from recomp_plugin.planning.planner import Prediction

_PHASES = 3
# A device that ends a phase this share of it behind the host has not waited in it.
_BUSY_LAG = 0.1


class Phase(NamedTuple):
    """Seconds. The host's are measured, and the device's are the plan's prices."""

    host_added: float
    device_added: float = 0.0
    device_plain: float = 0.0


def phases_of(
    prediction: Prediction | None,
    device: Device,
    recording: float,
    rebuilding: float,
    loss: float,
    graphs: float,
) -> list[Phase]:
    """From the host's seconds in each, and in compiled ``graphs``; and from the plan's prices."""
    head = 0.0 if prediction is None else prediction.loss_seconds
    if prediction is None or not device.is_asynchronous:
        fused = 0.0 if prediction is None else graphs and graphs * prediction.compiled_share
        return [Phase(recording), Phase(0.0, head), Phase(rebuilding, fused)]
    # The device waits for the link about as long in either direction.
    plain, stalled = prediction.plain_seconds, prediction.stalled_seconds / 2
    return [
        Phase(recording, stalled, plain[0]),
        Phase(loss, head, plain[1]),
        Phase(rebuilding, prediction.replayed_seconds - head + stalled, plain[2]),
    ]


class Timing(NamedTuple):
    seconds: float
    overhead: float


class _Step(NamedTuple):
    # Where each phase begins and the last one ends: on the host's clock, and in the device's work.
    times: Sequence[float]
    marks: Sequence[Any]
    began_idle: bool
    phases: Sequence[Phase]
    # The host's time in the plugin after that.
    closing: float
    is_traced: bool


class Clock:
    """On a GPU a step's figures are ready once the device has got there, so they may be those of
    an earlier step."""

    def __init__(self, device: Device) -> None:
        self.device = device
        # The host's time in closing the last planned step.
        self.closing = 0.0
        self._times: list[float] = []
        self._marks: list[Any] = []
        self._began_idle = True
        self._unread: deque[_Step] = deque(maxlen=4)
        self._read: tuple[_Step, Timing] | None = None
        # By how much the device was behind the host at the end of that step.
        self._lag = 0.0

    def start(self) -> None:
        self._began_idle = self.device.is_idle()
        self._times, self._marks = [time.perf_counter()], [self.device.mark()]

    def split(self, phase: int) -> None:
        """That phase begins."""
        if len(self._marks) == phase:
            self._times.append(time.perf_counter())
            self._marks.append(self.device.mark())

    def stop(self, phases: Sequence[Phase], is_traced: bool) -> Timing:
        times, marks = [*self._times, time.perf_counter()], [*self._marks, self.device.mark()]
        if len(marks) <= _PHASES:
            del times[1:-1], marks[1:-1]
            phases = [Phase(*map(sum, zip(*phases, strict=True)))]
        if not self.device.is_asynchronous:
            timing = Timing(times[-1] - times[0], phases[0].host_added + phases[0].device_added)
        else:
            closing = 0.0 if is_traced else self.closing
            timing = self._latest(_Step(times, marks, self._began_idle, phases, closing, is_traced))
        return timing

    def _latest(self, step: _Step) -> Timing:
        unread, waits = self._unread, step.is_traced or self._read is None
        unread.append(step)
        while unread and (waits or self.device.has_reached(unread[0].marks[-1])):
            self._read = unread[0], self._measure(unread.popleft())
        if self._read is not None and self._read[0].is_traced == step.is_traced:
            return self._read[1]
        return _through_queues(step, 0.0, [phase.device_plain for phase in step.phases])

    def _measure(self, step: _Step) -> Timing:
        between, first = self.device.seconds_between, 0.0
        if self._read is not None and not step.began_idle:
            last = self._read[0]
            gained = between(last.marks[-1], step.marks[0]) - (step.times[0] - last.times[-1])
            first = max(0.0, self._lag + gained)
        spans = [between(*pair) for pair in pairwise(step.marks)]
        self._lag, plain = first, []
        for phase, span, (start, stop) in zip(
            step.phases, spans, pairwise(step.times), strict=True
        ):
            self._lag = max(0.0, self._lag + span - (stop - start))
            most = max(0.0, span - phase.device_added)
            plain.append(most if self._lag > _BUSY_LAG * span else min(most, phase.device_plain))
        modelled = _through_queues(step, first, plain)
        return Timing(max(sum(spans), modelled.seconds), modelled.overhead)


def _through_queues(step: _Step, lag: float, plain: Sequence[float]) -> Timing:
    """``plain`` is the device's seconds in each phase of plain training."""
    host = host_alone = 0.0
    device = device_alone = lag
    for phase, own, (start, stop) in zip(step.phases, plain, pairwise(step.times), strict=True):
        host += stop - start
        host_alone += max(0.0, stop - start - phase.host_added)
        device = max(device + own + phase.device_added, host)
        device_alone = max(device_alone + own, host_alone)
    end = max(device, host + step.closing)
    return Timing(end - lag, end - device_alone)
