"""Seeded properties on random small graphs: the cut is optimal, and rebuilds are exact."""

import itertools
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Measured
from torch import nn

from recomp_plugin import attach
from recomp_plugin.planning.cut import Prices, cut, sweep
from recomp_plugin.planning.graph import Graph, Op, Val
from recomp_plugin.planning.search import Offer, cheapest, overrun
from recomp_plugin.planning.trace import Kind

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@st.composite
def priced_graphs(draw):
    values, ops = [Val(0), Val(1)], []
    for index in range(draw(st.integers(1, 7))):
        inputs = draw(st.lists(st.integers(0, len(values) - 1), max_size=3))
        outputs = range(len(values), len(values) + draw(st.integers(1, 2)))
        # Only a value that can always be rebuilt is overwritten here, so that a choice exists.
        pin = draw(st.sampled_from(["", "", "", "odd"]))
        values += [Val(v, index, not pin and draw(st.integers(0, 5)) == 0) for v in outputs]
        ops.append(Op("op", Kind.ELEMENTWISE, tuple(inputs), tuple(outputs), pin=pin))
    saves = draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=6))
    costs = tuple(draw(st.integers(1, 60)) for _ in ops)
    weights = tuple(draw(st.integers(0, 20)) for _ in values)
    return Prices(Graph(tuple(ops), tuple(values), tuple(saves)), costs, weights)


def brute_force(prices):
    """The cost and bytes of every valid choice, worked out without the graph's own methods."""
    graph, outcomes = prices.graph, {}
    free = [index for index, op in enumerate(graph.ops) if not op.pin]
    for size in range(len(free) + 1):
        for choice in itertools.combinations(free, size):
            used = {v for v in graph.saves if not graph.values[v].overwritten}
            used.update(v for index in choice for v in graph.ops[index].inputs)
            kept = [v for v in used if graph.values[v].producer not in choice]
            if not any(graph.values[v].overwritten for v in kept):
                cost = sum(prices.costs[index] for index in choice)
                outcomes[frozenset(choice)] = cost, sum(prices.weights[v] for v in kept)
    return outcomes


@seeded
@given(priced_graphs(), st.fractions(0, 30, max_denominator=7))
def test_the_cut_is_optimal_and_keeps_on_a_tie(prices, rho):
    outcomes = brute_force(prices)
    cost, kept = outcomes[cut(prices, rho, prices.graph.replayable)]
    assert (cost + rho * kept, cost) == min((c + rho * k, c) for c, k in outcomes.values())


@seeded
@given(priced_graphs())
def test_the_sweep_holds_the_optimum_for_every_threshold(prices):
    outcomes, corners = brute_force(prices), sweep(prices, resolution=0)
    assert all(before < after for before, after in itertools.pairwise(corners))
    for rho in (Fraction(n, 3) for n in range(0, 1300, 7)):
        best = min(cost + rho * kept for cost, kept in outcomes.values())
        assert min(outcomes[c][0] + rho * outcomes[c][1] for c in corners) == best


menus = st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=1, max_size=4)


@seeded
@given(st.lists(menus, min_size=1, max_size=4), st.integers(0, 25))
def test_the_search_across_layers_is_optimal(layers, allowance):
    offers = [Offer(*np.array(menu, dtype=float).T) for menu in layers]

    def cost(picks):
        return sum(offer.cost[pick] for offer, pick in zip(offers, picks, strict=True))

    every = itertools.product(*(range(len(menu)) for menu in layers))
    fitting = [cost(picks) for picks in every if overrun(offers, picks) <= allowance]
    picks = cheapest(offers, allowance)
    assert (picks and cost(picks)) == min(fitting, default=None)
    assert picks is None or overrun(offers, picks) <= allowance


STEPS = [
    lambda a, b, w: a * b,
    lambda a, b, w: a - 0.5 * b,
    lambda a, b, w: a.tanh(),
    lambda a, b, w: F.gelu(a.T),
    lambda a, b, w: a @ w,
    lambda a, b, w: (a @ b.T).softmax(-1) @ b,
    lambda a, b, w: F.layer_norm(a, a.shape[1:], w[0], w[1]),
    lambda a, b, w: F.dropout(a, 0.3),
    lambda a, b, w: (a + b).relu_(),
    lambda a, b, w: (a @ w).mul_(0.5).add_(b),
    lambda a, b, w: torch.cat([a[:, 16:], -b[:, :16]], 1),
    lambda a, b, w: a * torch.rand_like(b),
    lambda a, b, w: a.sort(-1).values,
    lambda a, b, w: a.to(torch.bfloat16).sigmoid().float(),
    lambda a, b, w: a / (1 + b.square().mean(-1, keepdim=True)),
]


class RandomLayer(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.weight = nn.Parameter(torch.randn(32, 32) / 8)

    def forward(self, x):
        values = [x * self.weight]
        for step, first, second in self.recipe:
            a, b = values[-1 - first % len(values)], values[second % len(values)]
            values.append(STEPS[step](a, b, self.weight))
        return x + values[-1].sin()


recipes = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 1), st.integers(0, 9)),
    min_size=2,
    max_size=9,
)
options = st.sampled_from([{"max_rho": 1}, {"max_rho": 50}, {"policy": "full"}, {"policy": "sqrt"}])


@settings(seeded, max_examples=60)
@given(recipes, options)
def test_rebuilt_values_are_exact(recipe, options):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(RandomLayer(recipe) for _ in range(3))), torch.randn(32, 32)
    plain = Measured(model, lambda: model(x).square().mean())
    with attach(model, **options) as handle:
        for _ in range(2):
            step = Measured(model, lambda: model(x).square().mean())
            assert step.equals(plain)
        assert step.peak <= handle.plan.activation_peak_bytes
        assert handle.metrics["recompute/freed_mib"] > 0 or "policy" in options
