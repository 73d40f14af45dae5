"""Time operators and size their workspace, during a traced step only."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from typing import Any

import torch

from recomp_plugin.tape.operators import Operator, tensors_in
from recomp_plugin.tape.workspace import workspace


class Timings:
    """The least time seen for each distinct call.

    Every replayable operator runs twice in a learning step, and again in each identical layer, so
    the least is free of the lazy initialisation that the first run pays for.
    """

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._laps: list[tuple[Hashable, Any, Any]] = []

    def now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def add(self, key: Hashable, start: Any) -> None:
        self._laps.append((key, start, self.now()))

    def least(self) -> dict[Hashable, float]:
        found: dict[Hashable, float] = {}
        for key, start, stop in self._laps:
            if self._cuda:
                stop.synchronize()
            seconds = start.elapsed_time(stop) / 1e3 if self._cuda else stop - start
            found[key] = min(seconds, found.get(key, math.inf))
        return found


class Workspace:
    """What a kernel allocates and frees again: modelled on CPU, read from CUDA's counters."""

    def __init__(self, device: torch.device, real: bool) -> None:
        self._device = device
        self._counted = real and device.type == "cuda"
        self._before: dict[str, int] = {}

    def _counters(self) -> dict[str, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        return dict(stats["allocated_bytes"]["all"])

    def before(self) -> None:
        if self._counted:
            self._before = self._counters()

    def after(self, op: Operator, args: Any, kwargs: Any, result: Any) -> list[int]:
        if not self._counted:
            modelled = op.base and not isinstance(result, bool)
            return workspace(op.func, args, kwargs, result) if modelled else []
        if op.name.startswith("convolution") and torch.backends.cudnn.benchmark:
            # The counters include the search's trials, which back off when memory is short.
            return [sum(t.nbytes for t in tensors_in((args, result)))]
        now = self._counters()
        return [min(now["freed"] - self._before["freed"], now["peak"] - now["current"])]
