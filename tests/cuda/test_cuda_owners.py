"""What others do meanwhile: to logits, inputs, masks and buffers, and to the generator."""

import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from cuda_kit import ON_A_GPU
from engines import attach
from logit_uses import USES, Small, run
from owners import check_seed
from torch import nn

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("engine"), pytest.mark.filterwarnings("ignore")]
DEFERRING = {"activation_budget": "3MB"}


@pytest.mark.parametrize("seed", range(20, 30))
def test_whatever_an_owner_does(seed):
    check_seed(seed, "cuda")


@pytest.mark.parametrize("name", ["capsule", "data", "format", "masked view", "larger"])
def test_logits_are_a_real_tensor(name):
    for when in ("before the loss", "after the update"):
        plain = run(USES[name], when, None, "cuda")
        assert run(USES[name], when, DEFERRING, "cuda") == plain


@pytest.mark.parametrize("route", ["data", "old alias"])
def test_held_logits_outlast_a_write_to_their_weight(route):
    model, x = Small().cuda(), torch.randn(2, 8, 4).cuda()
    expected = model(x)[1].detach()
    alias = model.head.weight.data if route == "old alias" else None
    with attach(model, **DEFERRING):
        loss, logits, _ = model(x)
        (model.head.weight.data if alias is None else alias).mul_(2)
        loss.backward()
    assert type(logits) is not torch.Tensor and torch.equal(logits, expected)


class Intruder:
    """Has another thread draw just as a dropout kernel is about to, at the calls ``at``."""

    def __init__(self):
        self.at, self.calls = (), itertools.count()
        original = torch.library.get_kernel("aten::native_dropout", "CUDA")

        def kernel(keys, *args):
            if next(self.calls) in self.at:
                thread = threading.Thread(target=lambda: torch.rand(8, device="cuda"))
                thread.start()
                thread.join()
            return original.call_boxed(keys, *args)

        self.library = torch.library.Library("aten", "IMPL")
        self.library.impl("native_dropout", kernel, "CUDA", with_keyset=True, allow_override=True)


class Noisy(nn.Linear):
    def forward(self, x):
        dropped = F.dropout(x.tanh(), 0.5)
        self.seen = dropped.detach().cpu()
        return super().forward(dropped)


@pytest.mark.parametrize("call", range(6))
def test_another_threads_draw_never_changes_what_backward_sees(call):
    """Calls 0 to 2 are forward's, and the rest are replays."""
    model, x = nn.Sequential(*(Noisy(32, 32) for _ in range(3))).cuda(), torch.randn(64, 32).cuda()
    intruder, slopes = Intruder(), {}

    def note_slope(layer, _, output):
        output.register_hook(lambda slope: slopes.update({layer: slope.cpu()}))

    for layer in model:
        layer.register_forward_hook(note_slope)
    try:
        with attach(model, policy="full"):
            for step in range(5):
                intruder.at, intruder.calls = [call] * (step == 3), itertools.count()
                model.zero_grad()
                model(x).square().mean().backward()
                assert step != 3 or next(intruder.calls) > call
                for layer in model:
                    torch.testing.assert_close(
                        layer.weight.grad.cpu(), slopes[layer].T @ layer.seen
                    )
    finally:
        intruder.library._destroy()
