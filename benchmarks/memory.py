"""What torch's allocator holds while a function runs, counted from zero at the call.

On CPU this sums the profiler's memory events in time order, and repeats to the byte. Profilers do
not nest, so `fn` must not start one. The CPU allocator reports only blocks that were allocated
under a profiler: freeing any other tensor inside `fn` does not lower the count.
"""

import gc
import os
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch._C._autograd import (
    _disable_profiler,
    _enable_profiler,
    _prepare_profiler,
)
from torch._C._profiler import ProfilerActivity, RecordScope

# Otherwise the profiler prints two lines for every measurement.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

_END = "end of measurement"


class Usage(NamedTuple):
    """Bytes beyond those held at the call: the most at any moment, and those left at the end."""

    peak: int
    held: int


def allocator_peak(fn: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """The most bytes that the allocator holds while `fn` runs."""
    return allocator_usage(fn, device).peak


def allocator_held(fn: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """The bytes still held when `fn` returns, including what its result keeps alive."""
    return allocator_usage(fn, device).held


def allocator_usage(fn: Callable[[], object], device: torch.device | str = "cpu") -> Usage:
    """Both figures from one call of `fn`."""
    device = torch.device(device)
    if device.type == "cpu":
        return _cpu_usage(fn)
    if device.type == "cuda":
        return _cuda_usage(fn, device)
    raise ValueError(f"Cannot measure the allocator of device '{device}'. Use 'cpu' or 'cuda'.")


def _cpu_usage(fn: Callable[[], object]) -> Usage:
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    activities = {ProfilerActivity.CPU}
    # A collection could free an earlier measurement's tensors, which would be subtracted.
    collects = gc.isenabled()
    gc.disable()
    _prepare_profiler(config, activities)
    # Memory events are reported whatever the scope; this one leaves out an event per operator.
    _enable_profiler(config, activities, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
    try:
        result = fn()
        # The result is freed after the mark but under the profiler: the allocator remembers the
        # size of a block freed unwatched, and later reports it for another at that address.
        with torch.profiler.record_function(_END):
            del result
    finally:
        trace = _disable_profiler()
        if collects:
            gc.enable()
    events: list[Any] = trace.events()
    end = next(event.start_ns() for event in events if event.name() == _END)
    events = [event for event in events if event.name() == "[memory]" and event.start_ns() < end]
    events.sort(key=lambda event: event.start_ns())
    levels = list(accumulate((event.nbytes() for event in events), initial=0))
    return Usage(max(levels), levels[-1])


def _cuda_usage(fn: Callable[[], object], device: torch.device) -> Usage:
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = fn()
    torch.cuda.synchronize(device)
    held = torch.cuda.memory_allocated(device)
    del result
    return Usage(torch.cuda.max_memory_allocated(device) - before, held - before)
