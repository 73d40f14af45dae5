"""How long planning takes as a model gets deeper. Run `python -m benchmarks.planning`.

The first plan is everything between a finished trace and a plan under a budget, with cold caches:
the graphs, the cuts, the search and the check on the timeline. A new shape is what a step of a
never-seen length waits for: estimating its sizes, searching, checking, and the layers' programs.
"""

import contextlib
import gc
import io
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.workloads import build
from recomp_plugin import Options, Plan, attach
from recomp_plugin.planning import cut, lifetimes, rebuild
from recomp_plugin.planning.cache import PlanCache
from recomp_plugin.planning.planner import Planner, Prediction

_LONGEST = 96


def first_plan_seconds(prediction: Prediction) -> float:
    budget = prediction.plain.activation_peak // 2
    for cached in (cut.cut, cut.sweep, lifetimes.lifetimes, rebuild.rebuild_program):
        cached.cache_clear()
    gc.collect()
    start = time.process_time()
    planner = Planner(prediction.planner.trace, Options(activation_budget=budget))
    if not planner.decide(planner.costs, replace(prediction.limits, activations=budget)).fits:
        raise RuntimeError("No plan fits half of the plain peak.")
    return time.process_time() - start


@contextlib.contextmanager
def _timed_planning() -> Iterator[list[float]]:
    seconds, original = [], PlanCache.plan

    def plan(*args: Any) -> Any:
        start = time.perf_counter()
        found = original(*args)
        seconds.append(time.perf_counter() - start)
        return found

    PlanCache.plan = plan  # type: ignore[assignment, method-assign]
    try:
        yield seconds
    finally:
        PlanCache.plan = original  # type: ignore[method-assign]


def planning_seconds(layers: int) -> tuple[float, float]:
    """For the first plan, the least of five rounds; for a new shape, the median of twenty."""
    workload = build("host-bound", layers=layers, sequence=_LONGEST, batch=2)
    with attach(workload.model) as handle:
        workload.step()
    assert isinstance(handle.plan, Plan)
    prediction = handle.plan.prediction
    first = min(first_plan_seconds(prediction) for _ in range(5))

    # Each of these lengths is new, and none fits the budget without dropping something.
    lengths = random.Random(0).sample(range(_LONGEST // 2, _LONGEST), 24)
    budget = int(0.45 * prediction.plain.activation_peak)
    with attach(workload.model, activation_budget=budget), _timed_planning() as seconds:
        for length in (_LONGEST, *lengths):
            workload.batch = dict.fromkeys(workload.batch, torch.randint(32, (2, length)))
            workload.step()
    return first, statistics.median(seconds[-20:])


def main() -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        rows = [(layers, *planning_seconds(layers)) for layers in (32, 100, 320)]
    table = [(layers, f"{first:.2f}", f"{1e3 * new:.1f}") for layers, first, new in rows]
    print(tabulate(table, ["Layers", "First plan, s", "New shape, ms"], "github"))


if __name__ == "__main__":
    main()
