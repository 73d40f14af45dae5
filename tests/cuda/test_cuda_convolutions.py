"""cuDNN may give a convolution another engine when it runs again."""

import pytest
import torch
from cuda_kit import ON_A_GPU, needs_a_card, needs_the_simulator, plain_step, run_fresh, simgpu
from engines import attach
from support import MIB, Measured, count_in_step
from torch import nn

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("engine")]
short_of_workspace = needs_the_simulator("say how much workspace an engine takes")


def stack(width, side, kind=nn.Conv2d):
    blocks = (nn.Sequential(kind(width, width, 3, 1, 1), nn.GELU(), nn.Tanh()) for _ in range(3))
    model, x = nn.Sequential(*blocks).cuda(), torch.randn(4, width, side, side, device="cuda")
    return model, lambda: model(x).square().mean()


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(nn.Conv2d, {"benchmark": True, "deterministic": True}), (nn.ConvTranspose2d, {})],
)
@pytest.mark.parametrize(("width", "side"), [(16, 16), (64, 28), (256, 7)])
def test_convolutions_that_cudnn_may_not_repeat_still_train(kind, flags, width, side):
    torch.use_deterministic_algorithms(False)
    model, loss = stack(width, side, kind)
    with torch.backends.cudnn.flags(enabled=True, **flags):
        plain = [Measured(model, loss) for _ in range(3)]
        with attach(model, policy="full"):
            steps = [Measured(model, loss) for _ in range(3)]
    for step in steps:
        torch.testing.assert_close(step.state, plain[-1].state, rtol=1e-3, atol=1e-5)
        assert step.equals(plain[-1]) or not flags


def test_they_are_still_replayed_after_an_allocation_has_failed():
    model, loss = stack(8, 9)
    plain = plain_step(model, loss)
    with attach(model, policy="full"):
        for _ in range(3):
            assert Measured(model, loss).equals(plain)
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(1 << 45, device="cuda")
        assert count_in_step(loss, "convolution") >= 6


@short_of_workspace
@pytest.mark.parametrize("when", ["before attaching", "between steps"])
def test_one_that_has_fallen_back_in_forward_is_kept(when, engine):
    # An engine stays with its thread and sizes, so each case has its own.
    model, loss = stack(8, 10 + len(when) + (engine == "native"))

    def evaluate_on_a_full_card():
        with simgpu.convolution_workspace(1 << 45), torch.no_grad():
            loss()

    with simgpu.convolution_workspace(MIB):
        ample = plain_step(model, loss)
        if when == "before attaching":
            evaluate_on_a_full_card()
        with attach(model, policy="full"):
            if when == "between steps":
                assert all(Measured(model, loss).equals(ample) for _ in range(2))
                evaluate_on_a_full_card()
            steps = [Measured(model, loss) for _ in range(2)]
        plain = Measured(model, loss)
    assert all(step.equals(plain) for step in steps) and not plain.equals(ample)


@short_of_workspace
def test_one_that_falls_back_in_its_replay_is_out_of_memory_and_is_then_kept(engine):
    model, loss = stack(8, 5 + (engine == "native"))
    with simgpu.convolution_workspace(MIB):
        plain = plain_step(model, loss)
        with attach(model, policy="full"):
            Measured(model, loss)
            value = loss()
            too_much = simgpu.convolution_workspace(1 << 45)
            with too_much, pytest.raises(torch.OutOfMemoryError, match=r"layer '2'.*memory_budget"):
                value.backward()
            assert all(Measured(model, loss).equals(plain) for _ in range(2))


CONVOLUTIONS = """
import torch
from torch import nn
from support import Measured
from recomp_plugin import attach

blocks = (nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), nn.GELU()) for _ in range(8))
model, x = nn.Sequential(*blocks).cuda(), torch.randn(32, 64, 96, 96, device="cuda")
with attach(model, policy="full", engine=sys.argv[1]) as handle:
    real = [Measured(model, lambda: model(x).square().mean()).peak for _ in range(2)][-1]
assert real <= handle.plan.activation_peak_bytes, (real, handle.plan.activation_peak_bytes)
"""


@needs_a_card("cudaMallocAsync")
def test_workspace_counts_under_cuda_malloc_async(engine):
    said = run_fresh(CONVOLUTIONS, engine, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert "Traceback" not in said
