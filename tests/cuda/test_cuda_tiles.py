"""Tiles on a GPU: masks and gradients on a small model, and memory at a real size."""

import pytest
import torch
from cuda_kit import ON_A_GPU, plain_step
from engines import attach
from support import Measured
from tile_kit import assert_close, by_hand, refusal, tiled

from benchmarks.workloads import build

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("engine")]


def test_they_draw_plain_trainings_masks():
    model, loss = by_hand()
    plain = plain_step(model.cuda(), loss)
    with tiled(model) as handle:
        for _ in range(2):
            assert_close(Measured(model, loss), plain)
    assert handle.plan.tiles


@pytest.mark.usefixtures("real_sizes")
def test_they_halve_the_smallest_budget_of_a_long_sequence():
    torch.use_deterministic_algorithms(False)
    workload = build("llama-8b-lora", layers=2, sequence=32768, device="cuda")
    model, loss = workload.model, workload.loss
    least = refusal(model, loss, exact=False).minimum_bytes
    with attach(model, activation_budget=least, exact=False) as handle:
        assert all(0.85 * least < Measured(model, loss).peak <= least for _ in range(2))
    assert handle.plan.tiles and least < 32768 * 130_000
