"""Meshes, subgroups and pipelines, on four real gloo processes."""

import hosts_mesh_cases
import pytest
from hosts_launch import assert_passed, launcher

CASES = [f"hosts_mesh_cases.{name}" for name in hosts_mesh_cases.CASES]

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("four_ranks")]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    return launcher(request, tmp_path_factory, 4, CASES)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("engine_name", ["native", "python"])
def test_on_every_rank(launch, engine_name, case):
    assert_passed(launch(engine_name), case, 4)
