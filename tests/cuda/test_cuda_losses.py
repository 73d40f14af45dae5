"""Distillation and other losses on a GPU, where a row's sum depends on its address."""

import losses
import pytest
import torch
from cuda_kit import ON_A_GPU, plain_step
from support import GPT, Measured, checkpointed, tokens

from recomp_plugin import attach

pytestmark = [*ON_A_GPU, pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")]
NAMES = "hinton", "soft targets", "stacked mixture", "masked rows", "categorical", "slice in place"


def distillation(name, batch, vocabulary, widths, dtype):
    """The student, and its loss within a scope."""
    student, teacher = (
        GPT(layers=2, width=width, heads=width // 8, vocabulary=vocabulary, fused=True).cuda()
        for width in widths
    )
    teacher.eval()

    def loss(scope=torch.enable_grad):
        with scope(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            if name in losses.ALONE:
                return losses.ALONE[name](student(batch))
            with torch.no_grad():
                targets = teacher(batch)
            return losses.DISTILLATION[name](student(batch), targets)

    return student, loss


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "autocast"])
@pytest.mark.parametrize("name", NAMES)
def test_a_loss_in_blocks_has_the_same_bits(name, dtype, monkeypatch):
    for constant in ("BATCH", "MASK", "WEIGHTS"):
        monkeypatch.setattr(losses, constant, getattr(losses, constant).cuda())
    # An odd vocabulary, so that rows have every alignment.
    student, loss = distillation(name, losses.BATCH, 2051, (8, 16), dtype)
    plain = plain_step(student, loss)
    with attach(student, activation_budget=int(0.85 * plain.peak)) as handle:
        steps = [Measured(student, lambda: loss(handle.step)) for _ in range(2)]
    assert all(step.equals(plain) and step.peak <= 0.85 * plain.peak for step in steps)


@pytest.mark.usefixtures("real_sizes")
@pytest.mark.parametrize(("exact", "share"), [(True, 0.5), (False, 0.25)])
def test_distillation_at_a_real_size(exact, share):
    batch = tokens(2, 8192, 128256).cuda()
    student, loss = distillation("batchmean", batch, 128256, (512, 1024), torch.bfloat16)
    with checkpointed(student.blocks):
        budget = int(share * plain_step(student, loss).peak)
    with attach(student, activation_budget=budget, exact=exact) as handle:
        assert max(Measured(student, lambda: loss(handle.step)).peak for _ in range(2)) <= budget
