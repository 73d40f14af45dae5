"""What each operator of a traced step asks of the device, and what that costs in seconds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable

from torch import Tensor

from recomp_plugin.devices import Device, Work
from recomp_plugin.planning.trace import Trace
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import extent, is_plain


class Timings:
    """Calls with equal keys are alike, and are given the least time that any of them took.

    Every replayable operator runs twice in a learning step, and again in each identical layer, so
    the least is free of the lazy initialisation that the first run pays for.
    """

    def __init__(self) -> None:
        self._least: dict[Hashable, float] = {}
        # By the index of a cost in the trace.
        self._calls: dict[int, tuple[Hashable, Work]] = {}

    def note_time(self, key: Hashable, seconds: float) -> None:
        self._least[key] = min(seconds, self._least.get(key, math.inf))

    def note_call(
        self, cost: int, key: Hashable, op: Operator | None, tensors: list[Tensor], flops: float
    ) -> None:
        """``tensors`` are all that the call reads and writes."""
        dense = [tensor for tensor in tensors if is_plain(tensor)]
        moved = sum(min(tensor.numel(), extent(tensor)) * tensor.itemsize for tensor in dense)
        multiplies = op is not None and op.multiplies and dense and dense[0].is_floating_point()
        self._calls[cost] = key, Work(moved, flops, dense[0].dtype if multiplies else None, 0.0)

    def note_work(self, cost: int, work: Work) -> None:
        """Work that no call has timed. On a CPU, a pass over blocks costs what the cache saves."""
        self._calls[cost] = cost, work
        if work.matmul_dtype is None:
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
        for cost, seconds in zip(self._calls, device.price(calls, spare_bytes), strict=True):
            trace.seconds[cost] = seconds
