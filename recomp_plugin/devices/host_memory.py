"""How much memory the host lets this process use."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from recomp_plugin.devices.base import Memory

_CGROUPS = Path("/sys/fs/cgroup")
# The count of ranks on this machine, as torchrun, DeepSpeed, Open MPI and MPICH give it; and on
# each machine, as Slurm does, in the form "4(x2),3".
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)


def ranks_on_this_machine() -> int:
    """Or a bound on that. One launcher may start another, so the largest count holds."""
    counts = [n for name in _LOCAL_SIZES for n in _numbers(name)]
    if max(counts, default=1) > 1 or "LOCAL_WORLD_SIZE" in os.environ:
        return max([1, *counts])
    # Lightning only gives the size of the world. Each of its ranks sees all of the machine's GPUs.
    world = max(_numbers("WORLD_SIZE"), default=1)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        world = torch.distributed.get_world_size()
    devices = torch.accelerator.device_count()
    return max(1, min(world, devices) if devices > 1 else world if not counts else 1)


def _numbers(variable: str) -> list[int]:
    return list(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get(variable, ""))))


def host_memory() -> Memory:
    """The least of the machine's, the container's and the process's own limits."""
    system = psutil.virtual_memory()
    limits = [Memory(system.total, system.available), *container_limits(), *_process_limits()]
    return Memory(min(limit.capacity for limit in limits), min(limit.free for limit in limits))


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
