"""Gradients and random state on a GPU equal plain training's. The models are small."""

import csv

import pytest
import torch
import torch.nn.functional as F
from cuda_kit import ON_A_GPU, gpt, plain_step, run_fresh
from engines import assert_ran, attach
from support import GPT, Measured, count_in_step, tokens
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from recomp_plugin.loss_head import rows, trials

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("engine")]
SMALL = {"layers": 4, "width": 32, "heads": 2}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("policy", ["selective", "attention", "full", "sqrt"])
def test_exact_with_dropout_and_leaner(policy, dtype):
    model, loss, plain = gpt((1, 192), dtype, **SMALL | {"layers": 6})
    with attach(model, policy=policy) as handle:
        for _ in range(3):
            step = Measured(model, loss)
            assert step.equals(plain)
            assert step.peak < 0.6 * plain.peak
    assert_ran(handle.plan)


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_fused_attention_is_skipped(backend):
    with sdpa_kernel(backend):
        model, loss, plain = gpt((2, 64), torch.bfloat16, fused=True, **SMALL)
        with attach(model) as handle:
            assert all(Measured(model, loss).equals(plain) for _ in range(2))
            assert count_in_step(loss, "_attention") == len(model.blocks)
            assert "not recomputed in 4 of 4 layers" in str(handle.plan)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("share", [0.5, 0.8])
def test_exact_under_a_budget(fused, share):
    model, loss, plain = gpt((2, 96), torch.bfloat16, fused=fused, **SMALL | {"layers": 12})
    with attach(model, activation_budget=int(share * plain.peak)):
        steps = [Measured(model, loss) for _ in range(3)]
    assert all(step.equals(plain) and step.peak <= share * plain.peak for step in steps)


def capped_loss(route, logits, labels):
    logits, labels = (torch.tanh(logits / 30) * 30)[:, :-1], labels[:, 1:, None]
    if route == "cross_entropy":
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    if route == "logsumexp":
        return (logits.gather(-1, labels).squeeze(-1) - logits.logsumexp(-1)).mean()
    return getattr(logits, route)(-1).gather(-1, labels).mean()


def with_odd_vocabulary(route, dtype):
    """Rows are long enough for CUDA to add them up by address, and blocks start anywhere."""
    model = GPT(layers=2, width=8, heads=1, vocabulary=2051, fused=True).cuda()
    batch, handles = tokens(3, 1030 if route == "logsumexp" else 139, 2051).cuda(), []

    def loss():
        with handles[-1].step(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            return capped_loss(route, model(batch), batch)

    def run(**options):
        with attach(model, **options) as handle:
            handles.append(handle)
            return [Measured(model, loss) for _ in range(2)], handle.plan.to_dict()

    return run, run(policy="none")[0][-1]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("route", ["cross_entropy", "log_softmax", "softmax", "logsumexp"])
def test_the_logits_are_held_once_with_the_same_bits(route, dtype):
    run, plain = with_odd_vocabulary(route, dtype)
    budget = int((0.7 if route == "logsumexp" else 0.45) * plain.peak)
    steps, plan = run(activation_budget=budget)
    assert all(step.equals(plain) and step.peak <= budget for step in steps)
    assert plan["loss_head"] in ("resident", "held_softmax")


def test_blocks_that_round_otherwise_on_this_device_are_not_trusted(monkeypatch):
    monkeypatch.setattr(trials, "_VERDICTS", {})
    monkeypatch.setattr(rows, "_ALIGNMENT", 1)  # No block is put where it lies in the whole.
    run, plain = with_odd_vocabulary("softmax", None)
    steps, _ = run(activation_budget=4 * plain.peak)
    assert all(step.equals(plain) for step in steps)
    assert not all(trials._VERDICTS.values())


@pytest.mark.parametrize(
    ("share", "way"), [(0.9, "blocks"), (0.65, "held_softmax"), (0.35, "resident")]
)
def test_each_way_of_the_loss_head_has_the_same_bits(share, way):
    model = GPT(layers=2, width=8, heads=1, vocabulary=2051, fused=True).cuda().bfloat16()
    batch = tokens(4, 256, 2051).cuda()

    def loss():
        with handle.step():
            return F.cross_entropy(model(batch).float().flatten(0, 1), batch.flatten())

    with attach(model, policy="none") as handle:
        plain = plain_step(model, loss)
    with attach(model, activation_budget=int(share * plain.peak), cost="flops") as handle:
        steps = [Measured(model, loss) for _ in range(3)]
    assert all(step.equals(plain) and step.peak <= share * plain.peak for step in steps)
    assert handle.plan.to_dict()["loss_head"] == way


def test_logits_that_are_never_made():
    model, loss, plain = gpt((4, 256), layers=2, width=8, heads=1, vocabulary=4099, fused=True)
    with attach(model, activation_budget=int(0.2 * plain.peak), exact=False):
        for step in (Measured(model, loss) for _ in range(2)):
            assert step.peak <= 0.2 * plain.peak
            for ours, theirs in zip(step.state[:-2], plain.state[:-2], strict=True):
                assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


TINY = "model.layers=4", "model.hidden=16", "model.heads=2", "model.seq_len=96"
TRAIN = """
import runpy
sys.argv[0] = sys.path[2] + "/train.py"
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_train_py_gives_the_same_losses(engine, tmp_path):
    def train(name, *overrides):
        said = run_fresh(
            TRAIN, *TINY, "trainer.max_steps=4", f"output_dir={tmp_path / name}", *overrides
        )
        (path,) = (tmp_path / name).rglob("metrics.csv")
        with path.open() as file:
            return [row["train/loss"] for row in csv.DictReader(file) if row["train/loss"]], said

    plain, _ = train("plain", "recompute=none")
    losses, said = train("ours", "recompute=selective", f"recompute.engine={engine}")
    assert losses == plain and len(set(plain)) > 2
    assert "on cuda:0" in said and f"Engine: {engine}" in said


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.up = nn.LSTM(16, 16, 2, dropout=0.5), nn.Linear(16, 16)

    def forward(self, x):
        return self.rnn(F.dropout(self.up(x).tanh(), 0.2).sin())[0]


def test_a_replayed_draw_does_not_make_cudnns_rnns_seed_their_dropout_again():
    def train(model):
        torch.manual_seed(1)
        for _ in range(4):
            model(torch.randn(8, 4, 16, device="cuda")).square().mean().backward()
        return torch.cuda.get_rng_state()  # Each seeding draws.

    model = nn.Sequential(*(Recurrent() for _ in range(3))).cuda()
    plain = train(model)
    with attach(model, policy="full"):
        assert torch.equal(train(model), plain)
        assert count_in_step(lambda: model(torch.ones(8, 4, 16).cuda()).sum(), "dropout") == 6


PENALTY = """
import hashlib, torch, torch.nn.functional as F
from contextlib import nullcontext
from torch import nn
from recomp_plugin import attach

torch.manual_seed(0)
blocks = (nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(4))
model, digest = nn.Sequential(*blocks).cuda(), hashlib.sha1()
with attach(model, engine=sys.argv[1]) if sys.argv[1:] else nullcontext():
    for _ in range(4):
        real, fake = torch.randn(2, 8, 32).cuda()
        mix = ((real + fake) / 2).requires_grad_()
        loss = model(fake).mean() - model(real).mean()
        (slope,) = torch.autograd.grad(model(mix).sum(), mix, create_graph=True)
        (loss + (slope.norm(dim=1) - 1).square().mean()).backward()
        for parameter in model.parameters():
            digest.update(parameter.grad.cpu().numpy().tobytes())
        model.zero_grad()
print("digest", digest.hexdigest())
"""


def test_a_gradient_penalty_adds_up_in_the_same_order_from_a_fresh_process(engine):
    outputs = run_fresh(PENALTY), run_fresh(PENALTY, engine)
    assert len({output.partition("digest ")[2][:40] for output in outputs}) == 1


def test_a_kernel_of_torchs_that_takes_addresses_is_still_replayed():
    """As its `bmm` in Triton does."""

    def gelu(x, approximate="none"):
        result = torch.empty_like(x)
        x.data_ptr(), result.data_ptr()
        return torch.ops.aten.gelu.out(x, approximate=approximate, out=result)

    model, loss, plain = gpt((2, 96), **SMALL)
    with attach(model, policy="full"):
        usual = [Measured(model, loss) for _ in range(2)][-1]
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("gelu", gelu, "CUDA", allow_override=True)
        with attach(model, policy="full"):
            steps = [Measured(model, loss) for _ in range(2)]
    finally:
        library._destroy()
    assert all(step.equals(plain) for step in steps) and steps[-1].peak == usual.peak


class EightBit(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(32, 32)
        self.register_buffer("weight", torch.randn(32, 32).to(torch.float8_e4m3fn).T)

    def forward(self, x):
        one = x.new_ones(())
        given = x.detach().to(self.weight.dtype), self.weight, one, one
        return self.up(x).tanh() * torch._scaled_mm(*given, out_dtype=torch.float32)


def test_a_product_in_float8_is_priced():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no float8")
    model, x = nn.Sequential(*(EightBit() for _ in range(3))).cuda(), torch.randn(32, 32).cuda()
    plain = plain_step(model, lambda: model(x).mean())
    with attach(model, policy="full"):
        assert all(Measured(model, lambda: model(x).mean()).equals(plain) for _ in range(2))
