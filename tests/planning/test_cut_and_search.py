"""Seeded properties on random small graphs: the cut and the search are optimal."""

import itertools
from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from recomp_plugin.planning.cut import Prices, cut, sweep
from recomp_plugin.planning.graph import Graph, Op, Val
from recomp_plugin.planning.search import Offers, cheapest, greedy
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


menus = st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=3, max_size=3)


@seeded
@given(st.lists(menus, min_size=1, max_size=4), st.integers(0, 25))
def test_the_search_across_layers_is_optimal_and_the_quick_one_fits(layers, allowance):
    offers = Offers(*np.array(layers, dtype=float).transpose(2, 0, 1))

    def fits(picks):
        chosen = [menu[pick] for menu, pick in zip(layers, picks, strict=True)]
        before = itertools.accumulate((kept for kept, _, _ in chosen), initial=0)
        return all(held + own[1] <= allowance for held, own in zip(before, chosen, strict=False))

    every = itertools.product(range(3), repeat=len(layers))
    fitting = [offers.total_cost(picks) for picks in every if fits(picks)]
    best, quick = cheapest(offers, allowance), greedy(offers, allowance)
    assert (best and offers.total_cost(best)) == min(fitting, default=None)
    assert (fits(best) and fits(quick)) if fitting else quick is None
