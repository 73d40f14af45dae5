"""The deferred loss head and offload under each host, on one rank."""

from functools import partial

import pytest
from hosts_long_cases import check, with_accelerate, with_lightning, with_trainer
from hosts_loops import reset_accelerate

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
BF16 = 1e-2


@pytest.mark.parametrize(
    ("run", "tolerance"),
    [
        pytest.param(with_lightning, 1e-5, id="lightning", marks=pytest.mark.slow),
        pytest.param(with_trainer, 1e-5, id="trainer", marks=pytest.mark.slow),
        pytest.param(partial(with_accelerate, mixed_precision="bf16"), BF16, id="accelerate"),
        pytest.param(
            partial(with_accelerate, mixed_precision="bf16", early=True),
            BF16,
            id="attached before prepare",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_held_to_the_minimum(run, tolerance, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        check(run, tolerance)
    finally:
        reset_accelerate()
