"""How long planning takes as a model gets deeper. Run `python -m benchmarks.planning`.

Timed is everything between a finished trace and a plan under a budget, with cold caches: the
graphs, the cuts, the search and the check on the timeline. A further shape reuses the first three.
"""

import contextlib
import gc
import io
import time
from dataclasses import replace

from tabulate import tabulate

from benchmarks.workloads import build
from recomp_plugin import Options, Plan, attach
from recomp_plugin.planning import cut, schedule
from recomp_plugin.planning.planner import Decision, Planner


def planning_seconds(layers: int) -> tuple[float, float]:
    """Process time for the first plan, and for one more; the least of five rounds."""
    workload = build("llama-flash", layers=layers, sequence=16, batch=2)
    with contextlib.redirect_stdout(io.StringIO()), attach(workload.model) as handle:
        workload.step()
    assert isinstance(handle.plan, Plan)
    firsts, furthers = zip(*(_one_round(handle.plan.decision) for _ in range(5)), strict=True)
    return min(firsts), min(furthers)


def _one_round(decision: Decision) -> tuple[float, float]:
    budget = decision.plain.activation_peak // 2
    room = replace(decision.room, activations=budget)
    for cached in (cut.cut, cut.sweep, schedule.schedule):
        cached.cache_clear()
    gc.collect()

    start = time.process_time()
    planner = Planner(decision.planner.trace, Options(activation_budget=budget))
    if not planner.decide(planner.costs, room).fits:
        raise RuntimeError("No plan fits half of the plain peak.")
    middle = time.process_time()
    planner.decide(planner.costs, replace(room, activations=budget * 1.1))
    return middle - start, time.process_time() - middle


def main() -> None:
    rows = [(layers, *planning_seconds(layers)) for layers in (32, 100, 320)]
    table = [
        (n, f"{first:.2f}", f"{1e3 * first / n:.1f}", f"{again:.3f}") for n, first, again in rows
    ]
    print(
        tabulate(table, ["Layers", "First plan, s", "Per layer, ms", "Further shape, s"], "github")
    )


if __name__ == "__main__":
    main()
