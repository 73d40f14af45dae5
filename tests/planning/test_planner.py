"""The planner on one small trace: no step is run."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from recomp_plugin import Options
from recomp_plugin.planning.cache import PlanCache
from recomp_plugin.planning.lifetimes import replays
from recomp_plugin.planning.planner import Planner
from recomp_plugin.planning.shapes import TraceFamily
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.tracing.dry_run import dry_run

ROWS, WIDTH, LAYERS = 128, 256, 6
UNIT = 4 * ROWS * WIDTH


class Layer(nn.Module):
    """The one that docs/architecture.md follows."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def traced(rows):
    with torch.device("meta"):
        model = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        x = torch.empty(rows, WIDTH, requires_grad=True)
    return dry_run(model, list(model.named_children()), (x,), {})


@pytest.fixture(scope="module")
def trace():
    return traced(ROWS)


def decide(trace, limit=math.inf, quickly=False, **options):
    budget = None if math.isinf(limit) else int(limit)
    planner = Planner(trace, Options(activation_budget=budget, **options))
    return planner.decide(planner.costs, MemoryLimits(activations=limit), quickly)


def rebuilds(prediction, index):
    """The names of the calls that backward runs again, grouped by when."""
    graph, moments = prediction.planner.layers[index].graph, {}
    for moment, replay in replays(graph, prediction.choices[index]):
        moments.setdefault(moment, []).append(graph.ops[replay.call].name)
    return list(moments.values())


def test_the_defaults_drop_the_gelu_and_the_norm_and_rebuild_each_when_it_is_needed(trace):
    prediction = decide(trace)
    assert rebuilds(prediction, 2) == [["gelu"], ["native_layer_norm"]]
    assert prediction.freed_bytes == LAYERS * (5 * UNIT + 8 * ROWS)


def test_full_rebuilds_in_forward_order_and_leaves_out_the_last_matmul(trace):
    assert rebuilds(decide(trace, policy="full"), 2) == [["native_layer_norm", "addmm", "gelu"]]


@pytest.mark.parametrize("quickly", [False, True])
def test_a_tighter_limit_never_costs_less(trace, quickly):
    least, most = (decide(trace, policy=p).profile.activation_peak for p in ("full", "none"))
    plans = [decide(trace, limit, quickly) for limit in np.linspace(most, least, 12)]
    assert all(plan.fits for plan in plans)
    flops = [plan.replayed_flops for plan in plans]
    assert flops[0] == 0 < flops[-1] and flops == sorted(flops)
    assert not decide(trace, 0.8 * least, quickly).fits


def test_the_hosts_cost_per_operator_favours_fewer_and_larger_spans(trace):
    # The norm is cheaper per byte on the device, and frees a quarter of what the GELU does.
    seconds = [0.0] * len(trace.flops)
    for op in (op for call in trace.calls for op in call.operations):
        seconds[op.cost] = {"native_layer_norm": 1e-7, "gelu": 1e-6}.get(op.name, 1.0)
    timed = replace(trace, seconds=seconds)
    limit = decide(trace, policy="none").profile.activation_peak - 3.5 * UNIT

    def replayed(host_seconds):
        planner = Planner(timed, Options(activation_budget=int(limit)), host_seconds=host_seconds)
        plan = planner.decide(planner.costs, MemoryLimits(activations=limit))
        return [name for i in range(LAYERS) for stage in rebuilds(plan, i) for name in stage]

    assert replayed(0.0) == ["native_layer_norm"] * 4
    assert replayed(1e-4) == ["gelu"]


@pytest.mark.parametrize("rows", [ROWS // 4, 3 * ROWS // 2])
@pytest.mark.parametrize("first", [False, True])
def test_a_buffer_that_only_one_of_two_traces_had_is_not_extrapolated(rows, first):
    traces = traced(ROWS), traced(ROWS + 16)
    for trace in traces:
        trace.buffers[-1].size = UNIT // 100 * (trace is traces[first])
    family = TraceFamily((ROWS,), traces[0])
    family.add((ROWS + 16,), traces[1])
    estimate = family.estimate((rows,))
    assert estimate is None or estimate.costs.sizes[-1] < UNIT


def test_a_new_shape_is_planned_from_earlier_traces_and_fits(trace):
    limits = MemoryLimits(activations=0.5 * decide(trace, policy="none").profile.activation_peak)
    cache = PlanCache(Options(activation_budget=int(limits.activations)), 1)
    assert cache.plan("form", (ROWS,), limits).prediction is None
    for rows in (ROWS, 48, 80):
        cache.learn("form", (rows,), traced(rows), limits)
    for rows in (100, 120, 40):
        plan, true = cache.plan("form", (rows,), limits), traced(rows)
        assert not plan.traces and not plan.is_exact
        assert Planner(true, Options()).same_choices(plan.prediction, true.costs(), limits).fits
        assert any(plan.prediction.choices) == (rows > 64)
