"""timm's models, with ``set_grad_checkpointing()``, meet a budget just above their own peak."""

import pytest
import torch
from cuda_kit import ON_A_GPU

from benchmarks.vision import SLACK, build, compare

pytestmark = ON_A_GPU
pytest.importorskip("timm")


@pytest.mark.usefixtures("real_sizes")
@pytest.mark.parametrize("name", ["convnext_atto", "pvt_v2_b0"])
def test_the_budget_holds(name):
    torch.use_deterministic_algorithms(False)
    outcome = compare(build(name, "cuda", batch=64), steps=2, slack=1.06)
    assert outcome.budgeted <= SLACK * outcome.own < outcome.plain / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_are_plain_trainings(reentrant, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
    family = build("test_vit", "cuda", batch=2)
    outcome = compare(family, steps=2, slack=3)
    assert outcome.is_exact and outcome.budgeted and not outcome.notices
