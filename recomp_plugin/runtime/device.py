"""How much memory a device has, how much of it is free, and how much is allocated right now."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

# The share of free memory that is left unplanned. The C heap fragments more than CUDA's cache.
_MARGINS = {"cuda": 0.10}
_HOST_MARGIN = 0.25
_CGROUPS = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    capacity: int
    free: int


def margin(device: torch.device) -> float:
    return _MARGINS.get(device.type, _HOST_MARGIN)


def memory_of(device: torch.device) -> Memory:
    """Memory that the allocator has taken but is not using counts as free."""
    if device.type == "cuda":
        free, capacity = torch.cuda.mem_get_info(device)
        held = torch.cuda.memory_reserved(device)
        allowed = int(capacity * torch.cuda.get_per_process_memory_fraction(device))
        return Memory(capacity, min(free + held, allowed) - torch.cuda.memory_allocated(device))
    system = psutil.virtual_memory()
    limits = [Memory(system.total, system.available), *container_limits(), *_process_limits()]
    spare = _heap().fordblks if _mallinfo else 0
    return Memory(min(m.capacity for m in limits), max(0, min(m.free for m in limits) + spare))


def container_limits(
    root: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")
) -> Iterator[Memory]:
    """The limits of this process's control group and of every group above it, v2 and v1."""
    lines: list[str] = []
    with suppress(OSError):
        lines = membership.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers == "":
            base, files = root, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            base = root / "memory"
            files = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (base / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # No such group here, or its limit is "max".
                limit, used = (int((folder / name).read_text()) for name in files[:2])
                yield Memory(limit, limit - used + _reclaimable(folder, files[2]))


def _reclaimable(folder: Path, key: str) -> int:
    with suppress(OSError):
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int(stats.get(key, 0))
    return 0


def _process_limits() -> Iterator[Memory]:
    """``ulimit -v`` and ``ulimit -d``."""
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            limit = process.rlimit(resource)[0]
            if limit != psutil.RLIM_INFINITY:
                yield Memory(limit, limit - size)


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


def _heap() -> Any:
    return _mallinfo()


def counts_allocations(device: torch.device) -> bool:
    """Whether ``allocated`` reads an allocator, rather than the process's resident size."""
    return device.type == "cuda" or _mallinfo is not None


def allocated(device: torch.device) -> int:
    """Bytes in use. On CPU that is the whole heap, so only differences mean anything."""
    if device.type == "cuda":
        return cuda_counters(device)["current"]
    if _mallinfo is None:
        return int(psutil.Process().memory_info().rss)
    heap = _mallinfo()
    return int(heap.uordblks + heap.hblkhd)


def cuda_counters(device: torch.device) -> dict[str, int]:
    counters: dict[str, int] = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"][
        "all"
    ]
    return counters
