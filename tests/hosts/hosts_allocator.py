"""The allocator's peak in a process whose other threads free tensors too.

The profiler sees only its own thread's events, and gloo's threads are often the last to hold a
collective's buffers, so a sum of events creeps upwards. With torch's reporting flag set, every
event carries the allocator's own total over all threads.
"""

import ctypes
import gc
from pathlib import Path

import torch
from torch._C._autograd import _disable_profiler, _enable_profiler, _prepare_profiler
from torch._C._profiler import ProfilerActivity, RecordScope

from benchmarks.memory import memory_events


def count_every_thread():
    """Call once, before the first tensor is made."""
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage").value = True


def measured(run, *args, **kwargs):
    """The result of a run that builds its own model, and the allocator's peak over all of it."""
    # Garbage that went during the run would lower its peak, and DeepSpeed's takes two passes.
    while gc.collect():
        pass
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    _prepare_profiler(config, {ProfilerActivity.CPU})
    _enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.USER_SCOPE})
    try:
        result = run(*args, **kwargs)
    finally:
        trace = _disable_profiler()
    events = memory_events(trace)
    before = events[0].total_allocated - events[0].alloc_size
    return result, max(event.total_allocated for event in events) - before
