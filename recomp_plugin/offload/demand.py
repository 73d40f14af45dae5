"""Foresee what a learning step must offload, and refuse before it fills a place that is too small.

A layer is taken to keep what the one before it kept, if the two are alike and are given the same
shapes. What can stay on the device is no part of the demand, and what backward adds is not known,
so it is a lower bound as long as all of those layers run.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch.nn.parameter import is_lazy

from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.zero import whole_shape
from recomp_plugin.config import HOST, Options
from recomp_plugin.devices.meter import Meter
from recomp_plugin.errors import ConfigError
from recomp_plugin.offload.links import Link, free_bytes, renew_limit
from recomp_plugin.offload.offloader import Offloader
from recomp_plugin.sizes import format_bytes
from recomp_plugin.tracing.signature import Signature


class _Call(NamedTuple):
    # How many layers like it there are from it on, itself included.
    alike: int
    signature: Signature
    # How many readings of memory the trace had when it began.
    readings: int


class Demand:
    def __init__(self, layers: Named, options: Options, room: Callable[[], float]) -> None:
        """``room`` gives the bytes that a step can still allocate before it is sure to fail."""
        self._options, self._room = options, room
        self._alike: dict[str, int] = {}
        counts: Counter[object] = Counter()
        for name, layer in reversed(layers):
            shapes = tuple(tuple(whole_shape(p)) for p in layer.parameters() if not is_lazy(p))
            kind = name.rpartition(".")[0], type(layer), shapes
            counts[kind] += 1
            self._alike[name] = counts[kind]
        self._last: _Call | None = None
        self._kept = self._workspace = self._sent = 0
        self._skips = False
        # What the last learning step had to send, and had room for.
        self._wanted = self._limit = 0

    def before_layer(
        self, offloader: Offloader, meter: Meter, number: int, name: str, signature: Signature
    ) -> None:
        """``number`` counts the step's layer calls from zero."""
        last = self._last if number else None
        leaving, self._sent = offloader.sent_bytes - self._sent, offloader.sent_bytes
        readings = [] if offloader.tracer is None else offloader.tracer.trace.readings
        call = self._last = _Call(self._alike[name], signature, len(readings))
        if last is None:
            self._kept = self._workspace = self._wanted = 0
            return
        self._skips |= last.alike > call.alike + 1
        if last.alike != call.alike + 1 or last.signature != signature:
            self._kept = self._workspace = 0
        elif signature.sizes:
            # These leave out the tracer's own work, but not what was on its way to the link.
            top = max((peak for _, _, peak in readings[last.readings :]), default=0)
            self._workspace = max(0, top - leaving - (meter.peek() - meter.beside))
            offloader.before_sending = partial(self._check, call)

    def _check(self, call: _Call, link: Link, kept: int) -> None:
        """The layer before ``call`` has ``kept`` bytes to send."""
        # More than a layer's input only counts once two layers have kept it.
        each, self._kept = min(kept, max(self._kept, call.signature.sizes[0])), kept
        if not link.space.is_touched:
            renew_limit(link, self._options)
        limit, used = link.space.limit, link.space.used
        self._limit, self._wanted = limit, max(self._wanted, used + call.alike * kept)
        sure = used + call.alike * each
        if sure <= limit or self._skips or self._options.offload_limit is not None:
            return
        if (least := min(sure, sure + self._workspace - self._room())) > limit:
            raise ConfigError(
                f"This step cannot fit unless it offloads at least {_exact(math.ceil(least))}. "
                f"{self._shortage()} This counts on {call.alike} more layers like the last one. "
                "If fewer will run, set any offload_limit, and the step is tried."
            )

    def _shortage(self) -> str:
        options, limit, most = self._options, self._limit, self._wanted
        free, is_host = free_bytes(options), options.offload == HOST
        where = "host memory" if is_host else f"the folder '{options.offload}'"
        why = "half of its share of what was free" if options.offload_limit is None else "its limit"
        other = "free some host memory, offload to a folder" if is_host else "use a larger disk"
        remedy = f"Set offload_limit={most}" if most <= free else f"To make it fit, {other}"
        return (
            f"Offload has {_exact(limit)} available in {where}, which is {why}, and the layers "
            f"have {_exact(most)} to send. {remedy}, or use shorter sequences or a smaller batch."
        )

    def explain(self, error: BaseException) -> None:
        """Add to the error of a step that has not fitted what it could not offload."""
        if self._wanted > self._limit and error.args:
            error.args = f"{error.args[0]} {self._shortage()}", *error.args[1:]
        self._wanted = 0


def _exact(size: int) -> str:
    return f"{size} bytes ({format_bytes(size)})"
