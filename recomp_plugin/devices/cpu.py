"""The CPU, whose memory is the C heap."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import psutil
import torch

from recomp_plugin.devices.base import Device, Memory, Reading, Work
from recomp_plugin.devices.host_memory import host_memory
from recomp_plugin.devices.streams import COPY_THREAD
from recomp_plugin.devices.workspace.matmul import is_emulated
from recomp_plugin.devices.workspace.rules import workspace, workspace_if_on_cpu


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def _find_mallinfo() -> Any:
    """glibc's counters, unless another allocator is loaded and they do not move."""
    with suppress(OSError, AttributeError, TypeError):
        read = ctypes.PyDLL(None).mallinfo2
        read.restype = _MallocInfo
        before, block = read(), torch.empty(1 << 16, dtype=torch.uint8, device="cpu")
        after = read()
        if after.uordblks + after.hblkhd - before.uordblks - before.hblkhd >= block.nbytes // 2:
            return read
    return None


_mallinfo = _find_mallinfo()
_LIBC: Any = _mallinfo and ctypes.PyDLL(None)
# Handing memory back takes milliseconds, so it waits until the process has grown by this much.
_UNRETURNED = 8 << 20


class Cpu(Device):
    # The C heap fragments more than a caching allocator does.
    margin = 0.25
    prediction_margin = 0.005
    granule = 1
    # The math libraries take their buffers from the same heap.
    tolerance = 1 << 20
    # Under another allocator than glibc's, the resident size is read instead.
    counts_allocations = _mallinfo is not None
    counts_only_tensors = False
    is_asynchronous = False
    # Drawing is priced by its time, which is far above its arithmetic.
    draw_flops = 100
    generator_state_bytes = 5056
    prefers_foreach = False
    stages_collectives = True
    least_summed_rows = 2
    sums_by_address = False

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self._least_resident = 0

    def memory(self) -> Memory:
        capacity, free = host_memory()
        return Memory(capacity, max(0, free + (_mallinfo().fordblks if _mallinfo else 0)))

    def read(self) -> Reading:
        if _mallinfo is None:
            return Reading(psutil.Process().memory_info().rss)
        heap = _mallinfo()
        return Reading(heap.uordblks + heap.hblkhd)

    def noise(self, operators: int) -> int:
        """The heap holds a node and a recipe for each."""
        return (64 + operators) << 10

    def others_work(self) -> dict[int, float]:
        seconds: dict[int, float] = {}
        own = threading.get_native_id()
        for thread in threading.enumerate() if _mallinfo else ():
            number = thread.native_id
            if number is not None and number != own and not thread.name.startswith(COPY_THREAD):
                # Linux's clock for a thread. Asking pthreads for it can crash once that has ended.
                with suppress(OSError):
                    seconds[id(thread)] = time.clock_gettime(~number << 3 | 6)
        return seconds

    def rounding(self, size: int) -> int:
        return 0

    def fragments(self) -> bool:
        return False

    def return_freed(self) -> None:
        """Autograd's small nodes split the heap's gaps, so the next tensor seldom fits one."""
        if _mallinfo is not None:
            size = psutil.Process().memory_info().rss
            if size > self._least_resident + _UNRETURNED:
                _LIBC.malloc_trim(0)
                size = self._least_resident = psutil.Process().memory_info().rss
            self._least_resident = min(size, self._least_resident)

    def generator(self) -> torch.Generator | None:
        return torch.default_generator if self.torch_device.type == "cpu" else None

    def stream(self) -> Hashable:
        return None

    def mark(self) -> Any:
        return time.perf_counter()

    def has_reached(self, mark: Any) -> bool:
        return True

    def seconds_between(self, start: Any, stop: Any) -> float:
        return float(stop - start)

    def before_operator(self) -> Any:
        return None

    def workspace(self, before: Any, func: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        """Modelled, so that no profiler is needed: profilers do not nest, and users run theirs."""
        is_kernel = getattr(func, "namespace", "") == "aten" and not isinstance(result, bool)
        return workspace(func, args, kwargs, result) if is_kernel else []

    def expected_workspace(self, func: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        return workspace_if_on_cpu(func, args, kwargs, result)

    def multiplies_rows_alike(self, left: torch.Tensor) -> bool:
        """Emulated bf16 holds a whole product in single precision. Threads split its sums."""
        return is_emulated(left) and left.shape[1] > 2 and torch.get_num_threads() == 1

    def price(self, work: Sequence[Work], spare_bytes: int) -> list[float]:
        return [call.host_seconds for call in work]
