"""Unmodified language models go far below full checkpointing's peak."""

import re

import pytest
import torch
import transformers
from support import Measured, checkpointed, tokens

from benchmarks.workloads import build
from recomp_plugin import BudgetError, attach, plan_model

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
VOCABULARY = 8000
DECODER = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
FAMILIES = {"llama": DECODER, "gemma2": DECODER, "cohere": DECODER, "gpt2": {}}


def family(name, dtype=torch.float32):
    sizes = {"num_hidden_layers": 3, "hidden_size": 32, "num_attention_heads": 2}
    special = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(
        name, vocab_size=VOCABULARY, **sizes, **special, **FAMILIES[name]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    layers = model.transformer.h if name == "gpt2" else model.model.layers
    batch = tokens(4, 128, VOCABULARY)
    return model, layers, lambda: model(batch, labels=batch).loss


def within(share, model, layers, loss, **options):
    with checkpointed(layers):
        full = Measured(model, loss)
    with attach(model, activation_budget=int(share * full.peak), **options):
        steps = [Measured(model, loss) for _ in range(2)]
    assert max(step.peak for step in steps) <= share * full.peak
    return full, steps


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.45), (torch.bfloat16, 0.3)])
@pytest.mark.parametrize("name", FAMILIES)
def test_families_keep_their_bits(name, dtype, share):
    full, steps = within(share, *family(name, dtype))
    assert all(step.equals(full) for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "share", "exact"),
    [(torch.float32, 0.45, True), (torch.bfloat16, 0.3, True), (torch.float32, 0.2, False)],
)
def test_large_vocab(dtype, share, exact):
    workload = build("large-vocab")
    full, steps = within(
        share, workload.model.to(dtype), workload.layers, workload.loss, exact=exact
    )
    for step in steps:
        assert step.equals(full) == exact
        for ours, theirs in zip(step.state[:-1], full.state[:-1], strict=True):
            assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def test_a_refusal_names_minimums_that_work(tmp_path):
    model, _, loss = family("llama")
    with attach(model, activation_budget="64KiB"), pytest.raises(BudgetError) as refusal:
        loss().backward()
    ways = dict(re.findall(r"With (.*?) it is (\d+) bytes", str(refusal.value)))
    assert list(ways) == ["offload", "exact=False", "offload and exact=False"]
    for name, size in ways.items():
        options = {"offload": tmp_path if "offload" in name else None, "exact": "exact" not in name}
        with attach(model, activation_budget=int(size), **options):
            peaks = [Measured(model, loss).peak for _ in range(2)]
        assert 0.9 * int(size) < max(peaks) <= int(size) < refusal.value.minimum_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("exact", "share"), [(True, 0.45), (False, 0.2)])
def test_a_dry_run_plans_the_same_head(exact, share):
    model, _, loss = family("llama")
    batch = tokens(4, 128, VOCABULARY)
    options = {"activation_budget": int(share * Measured(model, loss).peak), "exact": exact}
    forecast = plan_model(model, batch, kwargs={"labels": batch}, **options)
    with attach(model, **options):
        peak = [Measured(model, loss).peak for _ in range(2)][-1]
    assert forecast.fits
    assert forecast.activation_peak_bytes == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize(("exact", "share"), [(True, 0.45), (False, 0.2)])
def test_changing_shapes_fit(exact, share, tmp_path):
    model, _, _ = family("llama")
    batches = [tokens(2, n, VOCABULARY) for n in (90, 256, 33, 200, 129, 241, 7, 180, 256)]
    losses = [lambda batch=batch: model(batch, labels=batch).loss for batch in batches]
    plain = [Measured(model, loss) for loss in losses]
    budget = int(share * plain[1].peak)
    with attach(model, activation_budget=budget, exact=exact, offload=tmp_path):
        for loss, expected in zip(losses, plain, strict=True):
            step = Measured(model, loss)
            assert step.peak <= budget
            assert step.equals(expected) or (not exact and expected.peak > 2 * budget)
