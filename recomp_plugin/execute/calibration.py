"""Measure what torch charges for being watched, which no clock inside a recorder can see."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.modes import unrecorded

_CALLS, _ROUNDS = 20, 5
# Calls in a tight loop find the processor's caches warm, and a model's calls do not. On host-bound
# models they were measured to take about this many times as long.
COLD = 2.6


def seconds_per_call(call: Callable[[Tensor], Any]) -> float:
    """The least mean time of ``call`` on an empty tensor, which takes no memory and no kernel."""
    with unrecorded(), torch.inference_mode(False), torch.enable_grad():
        tensor = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        rounds = []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            for _ in range(_CALLS):
                call(tensor)
            rounds.append(time.perf_counter() - start)
    return min(rounds) / _CALLS
