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
    nodes, events = list(trace.experimental_event_tree()), []
    for node in nodes:
        nodes.extend(node.children)
        if node.name == "[memory]":
            fields = node.extra_fields
            events.append((node.start_time_ns, fields.total_allocated, fields.alloc_size))
    _, total, size = min(events)
    return result, max(level for _, level, _ in events) - (total - size)
