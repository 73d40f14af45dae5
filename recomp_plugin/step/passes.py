"""Forwards without gradients that run inside a step, such as one that makes its targets.

Nothing is saved in them, but their temporaries come on top of all that the step has kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from recomp_plugin._torch.autograd import current_pass
from recomp_plugin._torch.modes import why_not_record
from recomp_plugin.devices.meter import Meter
from recomp_plugin.tracing.peak_watch import PeakWatch
from recomp_plugin.tracing.signature import signature_of
from recomp_plugin.tracing.tracer import Tracer

# Further ones are taken for an evaluation that an unused graph has outlived.
_MOST = 32


class Passes:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._count = 0
        self._is_running = False

    @property
    def takes_another(self) -> bool:
        is_busy = self._is_running or self._count >= _MOST
        return not is_busy and current_pass() == -1 and not why_not_record()

    def is_expected(self, most_bytes: Sequence[float], args: Any, kwargs: Any) -> bool:
        at = self._count
        return at < len(most_bytes) and signature_of(args, kwargs).size <= most_bytes[at]

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any, watched: bool) -> Any:
        self._count += 1
        try:
            self._is_running = True
            if watched:
                return PeakWatch(self._meter).forward(forward, *args, **kwargs)
            return forward(*args, **kwargs)
        finally:
            self._is_running = False

    def trace(
        self, tracer: Tracer, forward: Callable[..., Any], args: Any, kwargs: Any, is_alone: bool
    ) -> Any:
        """``is_alone`` unless it runs within a forward that is being traced already."""
        tracer.note_pass(signature_of(args, kwargs))
        try:
            tracer.notes.is_guarded = True
            if is_alone:
                tracer.begin_forward()
            return self.run(forward, args, kwargs, watched=False)
        finally:
            tracer.notes.is_guarded = False
            if is_alone:
                tracer.end_forward()
