"""Device time over a sweep of budgets on a GPU, with and without offload.

Usage: python -m benchmarks.budgets WORKLOAD... The exit status is 1 if more memory costs over 2%.
A model that waits for the device shows the host's time too, so give the simulator SIM_HOST=0.01.
"""

import argparse
import contextlib
import gc
import io
import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate

from benchmarks.gpu_models import GPU_MODELS
from benchmarks.memory import allocator_peak
from benchmarks.peers import EAGER
from benchmarks.workloads import Workload, build
from recomp_plugin import attach

_TOLERANCE = 0.02
# About a second on an H100, in which the host queues the whole step.
_HEAD_START_CYCLES = 1 << 31


class Point(NamedTuple):
    budget: int
    peak: int
    seconds: float


def device_seconds(workload: Workload) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    workload.step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _peak(workload: Workload) -> int:
    return [allocator_peak(workload.step, "cuda") for _ in range(3)][-1]


def sweep(workload: Workload, points: int, offload: str | None) -> Iterator[Point]:
    """From full checkpointing's peak to plain training's."""
    workload.zero_gradients()
    checkpointed = workload.twin()
    EAGER["full"](checkpointed)
    for budget in np.linspace(1.02 * _peak(checkpointed), 1.05 * _peak(workload), points):
        with (
            contextlib.redirect_stdout(io.StringIO()),
            attach(workload.model, activation_budget=int(budget), offload=offload),
        ):
            yield Point(int(budget), _peak(workload), device_seconds(workload))


def worst_step_up(points: Sequence[Point]) -> float:
    """The largest share by which a budget is slower than some smaller one."""
    best = accumulate((point.seconds for point in points), min)
    return max(point.seconds / least - 1 for point, least in zip(points, best, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=GPU_MODELS, metavar="WORKLOAD")
    worst = 0.0
    for name in parser.parse_args().workloads:
        workload = build(name, device="cuda")
        alone, offloaded = (list(sweep(workload, 8, place)) for place in (None, "host"))
        pairs = list(zip(alone, offloaded, strict=True))
        rows = [(a.budget / 2**30, a.seconds * 1e3, b.seconds * 1e3) for a, b in pairs]
        print(tabulate(rows, [f"{name}: GiB", "ms", "with offload"], floatfmt=".1f"))
        losses = worst_step_up(alone), worst_step_up(offloaded), max(map(worst_step_up, pairs))
        text = "More memory costs up to {:.1%}, or {:.1%} with offload. Allowing it costs {:.1%}.\n"
        print(text.format(*losses), flush=True)
        worst = max(worst, *losses)
        del workload
        gc.collect()
    return int(worst > _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
