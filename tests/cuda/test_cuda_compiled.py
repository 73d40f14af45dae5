"""Inductor's own kernels for CUDA. The simulator launches them, and they write no values."""

import pytest
import torch
from cuda_kit import ON_A_GPU, plain_step
from support import GPT, Measured, tokens

from recomp_plugin import attach

pytestmark = ON_A_GPU


@pytest.mark.usefixtures("real_sizes")
def test_compiled_layers_hold_a_budget_and_use_it():
    torch.use_deterministic_algorithms(False)
    torch.compiler.reset()
    model = GPT(layers=16, width=512, heads=8, fused=True).cuda().bfloat16()
    batch = tokens(16, 1024).cuda()
    for block in model.blocks:
        block.compile()
    budget = int(0.5 * plain_step(model, lambda: model(batch, batch)).peak)
    with attach(model, activation_budget=budget) as handle:
        peaks = [Measured(model, lambda: model(batch, batch)).peak for _ in range(4)]
    assert max(peaks) <= budget < peaks[-1] / 0.93
    assert handle.plan.engine == "compiler"
