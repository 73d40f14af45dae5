"""The executors that watch operators from Python: for planned steps, and for traced ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from recomp_plugin._torch import patches
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import open_tapes
from recomp_plugin._torch.modes import Mode, own_modes
from recomp_plugin._torch.tensors import has_own_dispatch
from recomp_plugin.config import PYTHON
from recomp_plugin.engines.calibration import COLD, on_own_thread, seconds_per_call
from recomp_plugin.engines.executor import LayerCall
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.tape.operators import operator
from recomp_plugin.tape.recorder import Recorder
from recomp_plugin.tape.storage import storage_of
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import LayerRecord
from recomp_plugin.tape.verifying_recorder import VerifyingRecorder, why_verify
from recomp_plugin.tracing.tracer import Tracer

# Recording an operator and calling it again, in calls that a dispatch mode merely passes on.
_REPLAY_COST = 4


class PythonEngine:
    name = PYTHON

    def __init__(self) -> None:
        self._operator_seconds = _mode_seconds()
        self.host_seconds = _REPLAY_COST * self._operator_seconds

    def run_layer(self, call: LayerCall, tape: Tape, result: StepResult) -> Any:
        name = call.key[0]
        kind = VerifyingRecorder if why_verify(tape.hazards, name, call.program) else Recorder
        recorder = kind(tape, LayerRecord(name), call.program, call.chained)
        return _run(recorder, call, result)

    def run_without_gradients(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if own_modes():
            return forward(*args, **kwargs)
        guard = _WriteGuard()
        try:
            patches.COMPOSITE_OVERRIDES.hold(guard)
            guard.start()
            return forward(*args, **kwargs)
        finally:
            guard.stop()
            patches.COMPOSITE_OVERRIDES.release(guard)

    def added_seconds(self, tape: Tape) -> tuple[float, float]:
        work = tape.work
        unseen = (work.operators + work.saves) * self._operator_seconds
        return work.recording_seconds + unseen, work.rebuilding_seconds


class TracingExecutor:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def run_layer(self, call: LayerCall, tape: Tape, result: StepResult) -> Any:
        recorder = self._tracer.recorder(
            call.key, call.signature, call.program, call.chained, call.forward_number
        )
        return _run(recorder, call, result)


def _run(recorder: Recorder, call: LayerCall, result: StepResult) -> Any:
    recorder.tape.borrowed.begin_layer(call.key[1], (call.args, call.kwargs), call.buffers)
    output = recorder.run(call.forward, call.args, call.kwargs)
    result.departed |= recorder.departed
    result.outgrown |= recorder.lost
    return output


class _WriteGuard(Mode):
    """Records nothing, and copies the anchors of open tapes before they are overwritten."""

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented
        op, kwargs = operator(func), kwargs or {}
        for tensor in op.written(args, kwargs) if op.writes and not op.is_view else ():
            if (storage := storage_of(tensor)) is not None:
                protect_open_tapes(storage)
        return op.call(*args, **kwargs)


def protect_open_tapes(storage: torch.UntypedStorage) -> None:
    for tape in tuple(open_tapes):
        tape.protect_anchors(storage)


@cache
def _mode_seconds() -> float:
    """What passing through a dispatch mode adds to an operator call."""
    guard = _WriteGuard()

    def watched(tensor: torch.Tensor) -> None:
        try:
            guard.start()
            tensor.neg()
        finally:
            guard.stop()

    added = on_own_thread(lambda: seconds_per_call(watched) - seconds_per_call(torch.neg))
    return COLD * max(0.0, added)
