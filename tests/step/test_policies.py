"""What each policy drops, against the allocator and a plain run."""

import pytest
import torch
from engines import attach
from support import GPT, MIB, Measured, checkpointed, count_in_step, tokens

from benchmarks.memory import allocator_held
from benchmarks.workloads import build

pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most"),
    [("gpt2-eager", 0.35), ("llama-flash", 0.62), ("bert", 0.9), ("resnet50", 0.9)],
)
def test_defaults_on_the_main_workloads(name, most):
    workload = build(name)
    plain = Measured(workload.model, workload.loss)
    held = allocator_held(workload.loss)
    with attach(workload.model) as handle:
        for _ in range(2):
            step = Measured(workload.model, workload.loss)
            assert step.equals(plain)
            assert step.peak <= most * plain.peak
        assert step.peak <= handle.plan.activation_peak_bytes <= 1.05 * step.peak
        freed = handle.metrics["recompute/freed_mib"] * MIB
        assert freed == pytest.approx(held - allocator_held(workload.loss), rel=0.05)


def test_policies_are_exact_and_ordered():
    model, batch = GPT(), tokens()
    plain = Measured(model, lambda: model(batch, batch))
    held = {}
    for policy in ("none", "attention", "selective", "full", "sqrt"):
        with attach(model, policy=policy, max_rho=10) as handle:
            for _ in range(3):
                step = Measured(model, lambda: model(batch, batch))
                assert step.equals(plain)
            assert handle.plan.activation_peak_bytes == pytest.approx(step.peak, rel=0.05)
            held[policy] = allocator_held(lambda: model(batch, batch))
    assert list(held.values()) == sorted(set(held.values()), reverse=True)
    assert held["none"] == allocator_held(lambda: model(batch, batch))


def test_none_drops_nothing_even_while_learning():
    model, batch = GPT(), tokens()
    plain = count_in_step(lambda: model(batch, batch), "mm", "gelu", "softmax")
    with attach(model, policy="none") as handle:
        assert count_in_step(lambda: model(batch, batch), "mm", "gelu", "softmax") == plain
        assert handle.metrics["recompute/freed_mib"] == 0


def test_full_matches_full_checkpointing():
    model, batch = GPT(), tokens()
    with checkpointed(model.blocks):
        peer = Measured(model, lambda: model(batch, batch))
    with attach(model, policy="full"):
        for _ in range(2):
            assert Measured(model, lambda: model(batch, batch)).peak <= 1.02 * peer.peak


@pytest.mark.parametrize("policy", ["selective", "attention"])
@pytest.mark.parametrize(("dtype", "head_size"), [(torch.float32, 128), (torch.bfloat16, 128)])
def test_unfused_attention_keeps_no_quadratic_float(policy, dtype, head_size):
    model = GPT(layers=1, width=head_size, heads=1).to(dtype)
    held = []
    with attach(model, policy=policy):
        for length in (64, 128, 192):
            batch = tokens(1, length)
            model(batch, batch).backward()
            held.append(allocator_held(lambda batch=batch: model(batch, batch)))
    # The second difference leaves the s² term alone: one bit per score, for the dropout mask.
    assert (held[0] - 2 * held[1] + held[2]) / (2 * 64**2) <= 1 / 8


def test_fused_attention_is_skipped_and_never_replayed(capsys):
    model, batch = GPT(fused=True, dropout=0.0), tokens()
    with attach(model, max_rho=float("inf")) as handle:
        model(batch, batch).backward()
        assert count_in_step(lambda: model(batch, batch), "flash") == len(model.blocks)
        assert handle.metrics["recompute/freed_mib"] > 0
    assert "not recomputed in 4 of 4 layers" in capsys.readouterr().out


def test_masks_are_narrowed_rather_than_drawn_again():
    model, batch = GPT(), tokens()
    plain = count_in_step(lambda: model(batch, batch), "bernoulli")
    with attach(model) as handle:
        model(batch, batch).backward()
        assert count_in_step(lambda: model(batch, batch), "bernoulli") == plain
        assert "mask kept as" in str(handle.plan)


@pytest.mark.slow
def test_sqrt_beats_full_on_a_thin_deep_model():
    model, batch = GPT(layers=64, width=16, heads=1, dropout=0.0, fused=True), tokens(4, 64)
    plain = Measured(model, lambda: model(batch, batch))
    with attach(model, policy="full"):
        full = Measured(model, lambda: model(batch, batch))
    with attach(model, policy="sqrt") as handle:
        for _ in range(2):
            step = Measured(model, lambda: model(batch, batch))
            assert step.equals(plain)
            assert step.peak <= 0.8 * full.peak
        assert handle.plan.activation_peak_bytes == pytest.approx(step.peak, rel=0.05)
