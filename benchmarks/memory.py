"""What torch's allocator holds while a function runs, counted from zero at the call.

On CPU this sums the profiler's memory events in time order, and repeats to the byte. Profilers do
not nest, so `fn` must not start one. Only blocks that `fn` allocated count there: freeing any other
tensor inside `fn` does not lower the count.
"""

import gc
import os
from collections.abc import Callable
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
    # A collection comes at no fixed moment, so the figures would not repeat.
    collects = gc.isenabled()
    gc.disable()
    _prepare_profiler(config, activities)
    # Memory events are reported whatever the scope; this one leaves out an event per operator.
    _enable_profiler(config, activities, {RecordScope.USER_SCOPE})  # type: ignore[call-arg]
    try:
        result = fn()
    finally:
        trace = _disable_profiler()
        if collects:
            gc.enable()
    del result  # only now, so that what it keeps alive counts as held
    live: dict[int, int] = {}
    peak = held = 0
    for block in memory_events(trace):
        if block.alloc_size > 0:
            live[block.ptr] = block.alloc_size
            held += block.alloc_size
            peak = max(peak, held)
        else:
            # The allocator remembers the size of a block that was freed unwatched, and reports it
            # for a later one at that address. So the size that it gives for a release is not used.
            held -= live.pop(block.ptr, 0)
    return Usage(peak, held)


def memory_events(trace: Any) -> list[Any]:
    """The allocations and releases in a profiler's trace, in time order."""
    events = list(trace.experimental_event_tree())
    for event in events:
        events.extend(event.children)
    events.sort(key=lambda event: event.start_time_ns)
    return [event.extra_fields for event in events if event.name == "[memory]"]


def _cuda_usage(fn: Callable[[], object], device: torch.device) -> Usage:
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = fn()
    torch.cuda.synchronize(device)
    held = torch.cuda.memory_allocated(device)
    del result
    return Usage(torch.cuda.max_memory_allocated(device) - before, held - before)
