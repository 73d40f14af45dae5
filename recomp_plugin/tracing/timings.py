"""What each operator of a traced step asks of the device, and what that costs in seconds."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.settings import random_state, restored
from recomp_plugin._torch.tensors import Deferred, tree_map_only
from recomp_plugin.devices import Device, Work
from recomp_plugin.planning.trace import Trace
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.recorder import generator_for
from recomp_plugin.tape.storage import extent, is_plain

# Events time a kernel only if that takes this many times as long as the host takes to queue it.
_CLEAR_OF_HOST = 1.5


class Timings:
    """Calls with equal keys are alike, and are given the least time that any of them took.

    Every replayable operator runs twice in a learning step, and again in each identical layer, so
    the least is free of the lazy initialisation that the first run pays for.
    """

    def __init__(self) -> None:
        self._least: dict[Hashable, float] = {}
        # On a device that runs behind the host: the marks around a call, and the host's time in it.
        self._marks: dict[Hashable, tuple[Any, Any, float]] = {}
        # By the index of a cost in the trace.
        self._calls: dict[int, tuple[Hashable, Work]] = {}

    def note_time(self, key: Hashable, seconds: float) -> None:
        self._least[key] = min(seconds, self._least.get(key, math.inf))

    def time_on_device(
        self, device: Device, key: Hashable, op: Operator, args: Any, kwargs: Any
    ) -> None:
        """Run a call twice more, once for each key. The first keeps the device busy while the
        second is queued, so the marks around that one leave the host's time out.

        Neither leaves a mark: they write copies, and the generator is put back.
        """
        if key in self._marks or op.is_pure:
            return
        generator = generator_for(args, kwargs) if op.draws(args) else None
        written = set(map(id, op.written(args, kwargs) if op.writes else ()))
        with (
            suppress(torch.OutOfMemoryError),
            restored((), [], None if generator is None else random_state(generator)),
        ):
            args = tree_map_only(Tensor, lambda t: t.clone() if id(t) in written else t, args)
            op.replay(*args, **kwargs)
            began, start = time.perf_counter(), device.mark()
            op.replay(*args, **kwargs)
            self._marks[key] = start, device.mark(), time.perf_counter() - began

    def note_call(
        self, cost: int, key: Hashable, op: Operator, tensors: list[Tensor], flops: float
    ) -> None:
        """``tensors`` are all that the call reads and writes. With no ``key``, it is not timed."""
        dense = [tensor for tensor in tensors if isinstance(tensor, Deferred) or is_plain(tensor)]
        moved = sum(min(tensor.numel(), extent(tensor)) * tensor.itemsize for tensor in dense)
        multiplies = op.multiplies or op.base == "convolution_backward"
        dtype = dense[0].dtype if multiplies and dense and dense[0].is_floating_point() else None
        self._calls[cost] = key, Work(moved * bool(flops), flops, dtype, 0.0)

    def note_work(
        self, cost: int, work: Work, is_free_on_host: bool = False, key: Hashable = None
    ) -> None:
        """Work that no call has timed, unless by ``key``."""
        self._calls[cost] = cost if key is None else key, work
        if is_free_on_host:
            self.note_time(cost, 0.0)

    def fill(self, trace: Trace, device: Device, spare_bytes: int) -> None:
        # What this step did not run is priced like its other products, or its other passes.
        rates: dict[bool, list[float]] = {False: [], True: []}
        for key, work in self._calls.values():
            if self._least.get(key) and work.flops:
                rates[work.matmul_dtype is None].append(self._least[key] / work.flops)
        rate = {kind: statistics.median_high(found or [0.0]) for kind, found in rates.items()}
        calls = [
            Work(*work[:3], self._least.get(key, rate[work.matmul_dtype is None] * work.flops))
            for key, work in self._calls.values()
        ]
        measured = {}
        for key, (start, stop, queueing) in self._marks.items():
            if (seconds := device.seconds_between(start, stop)) > _CLEAR_OF_HOST * queueing:
                measured[key] = seconds
        prices = device.price(calls, spare_bytes)
        for (cost, (key, _)), seconds in zip(self._calls.items(), prices, strict=True):
            trace.seconds[cost] = measured.get(key, seconds)
