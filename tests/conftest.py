"""One thread for each worker, one build, fixed prices, and the ``engine`` fixture."""

import os

# Before torch is imported. Workers with a thread pool each would fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"

import engines
import pytest
from marks import slow
from prices import fix_prices


@pytest.fixture(scope="session", autouse=True)
def native_engine_is_built():
    """Otherwise a test's engine would depend on how far the background build had come."""
    from recomp_plugin.engines import build

    for built in [build.ENGINE.start(), build.COUNTER.start()]:
        built.result()


@pytest.fixture(autouse=True)
def prices_are_fixed(request, monkeypatch):
    if request.node.get_closest_marker("cuda") is None:
        fix_prices(monkeypatch.setattr)


@pytest.fixture(params=["native", *slow("python")])
def engine(request):
    """Has ``engines.attach`` use each engine in turn, and checks afterwards that it ran."""
    with engines.using(request.param):
        yield request.param
