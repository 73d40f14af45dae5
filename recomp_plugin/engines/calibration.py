"""Measure what torch charges for being watched, which no clock inside a recorder can see."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_CALLS, _ROUNDS = 20, 5
# Calls in a tight loop find the processor's caches warm, and a model's calls do not. On host-bound
# models they were measured to take about this many times as long.
COLD = 2.6


def on_own_thread(measure: Callable[[], T]) -> T:
    """Clear of the caller's modes, and of its count of autograd nodes. Backward orders nodes by
    that count, against those that a GPU's own thread has made, so it must stay plain training's."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measure).result()


def seconds_per_call(call: Callable[[Tensor], Any]) -> float:
    """The least mean time of ``call`` on an empty tensor, which takes no memory and no kernel."""
    tensor = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            call(tensor)
        rounds.append(time.perf_counter() - start)
    return min(rounds) / _CALLS


@cache
def plain_call_seconds() -> float:
    """Of an operator call from Python, less its kernel."""
    return COLD * on_own_thread(lambda: seconds_per_call(torch.neg))
