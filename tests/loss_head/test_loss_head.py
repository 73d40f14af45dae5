"""Cross-entropy in blocks: a lower peak, and the same bits."""

import pytest
import torch
import torch.nn.functional as F
from support import GPT, Measured, checkpointed, tokens

from benchmarks.workloads import build
from recomp_plugin import BudgetError, attach

VOCABULARY = 50_257


def small_model():
    return GPT(layers=2, width=8, heads=1, vocabulary=VOCABULARY), tokens(2, 100, VOCABULARY)


def test_large_vocabulary_goes_below_full_checkpointing():
    workload = build("large-vocab", sequence=256)
    with checkpointed(workload.layers):
        full = Measured(workload.model, workload.loss)
    budget = int(0.75 * full.peak)
    with attach(workload.model, activation_budget=budget) as handle:
        for _ in range(2):
            step = Measured(workload.model, workload.loss)
            assert step.equals(full)
            assert step.peak <= budget
        assert handle.plan.activation_peak_bytes == pytest.approx(step.peak, rel=0.05)


WEIGHTS = torch.linspace(0.5, 2, VOCABULARY)


@pytest.mark.parametrize(
    ("settings", "in_blocks"),
    [
        ({}, True),
        ({"reduction": "sum", "ignore_index": 7}, True),
        ({"reduction": "none", "weight": WEIGHTS}, True),
        ({"weight": WEIGHTS, "ignore_index": 7}, True),
        ({"label_smoothing": 0.1}, False),
        ({"label_smoothing": 0.1, "weight": WEIGHTS, "ignore_index": 7}, False),
    ],
)
def test_every_setting_is_respected_or_left_alone(settings, in_blocks):
    model, batch = small_model()
    labels = batch.flatten().clone()
    labels[::3] = settings.get("ignore_index", -100)

    def loss():
        value = F.cross_entropy(model(batch).flatten(0, 1), labels, **settings)
        return (value * torch.linspace(1, 2, value.numel())).sum()

    def enclosed():
        with handle.step():
            return loss()

    plain = Measured(model, loss)
    budget = int((0.75 if in_blocks else 1.05) * plain.peak)
    with attach(model, activation_budget=budget) as handle:
        for _ in range(2):
            step = Measured(model, enclosed)
            assert step.equals(plain)
            assert step.peak <= budget


@pytest.mark.parametrize("use", ["autocast", "twice", "penalty"])
def test_blocks_survive_autocast_and_repeated_backward(use):
    model, batch = GPT(layers=2, width=8, heads=1, vocabulary=999), tokens(2, 50, 999)

    def loss():
        with torch.autocast("cpu", enabled=use == "autocast"):
            value = model(batch, batch)
        if use == "twice":
            value.backward(retain_graph=True)
        if use == "penalty":
            (slope,) = torch.autograd.grad(value, model.embed.weight, create_graph=True)
            value = value + slope.square().sum()
        return value

    plain = Measured(model, loss)
    with attach(model, activation_budget="100MB") as handle:
        assert Measured(model, loss).equals(plain)
        assert handle.plan.prediction.planner.timeline.loss_heads[1:]


def test_a_loss_out_of_reach_is_refused_with_the_remedy():
    model, batch = small_model()

    def loss():
        return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())

    budget = int(0.75 * Measured(model, loss).peak)
    with attach(model, activation_budget=budget), pytest.raises(BudgetError) as refusal:
        loss().backward()
    assert "with handle.step():" in str(refusal.value)
    assert refusal.value.breakdown["loss head"] > 10 * refusal.value.breakdown["activations"]
    with attach(model, activation_budget=refusal.value.minimum_bytes):
        assert Measured(model, loss).peak <= refusal.value.minimum_bytes
