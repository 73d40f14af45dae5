"""The closed forms against published figures, brute force and a real layer."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.memory import allocator_held
from recomp_plugin.errors import ConfigError
from recomp_plugin.offline import closed_forms as forms
from recomp_plugin.offline.closed_forms import Transformer

SMALL = Transformer(layers=12, hidden=768, heads=12, seq=2048)
MEDIUM = Transformer(layers=24, hidden=1024, heads=16, seq=1024, batch=8, dtype="fp16")
GPT3 = Transformer(layers=96, hidden=12288, heads=96, seq=2048)
MT_NLG = Transformer(layers=105, hidden=20480, heads=128, seq=2048)


def overhead_pct(model, outcome):
    return 100 * outcome.extra_flops / model.step_flops


def gigabytes(size, digits=1):
    return round(size / 1e9, digits)


def rhos(model):
    return {value.name: value.rho for span in model.spans for value in span.values}


def test_twelve_layer_example():
    # This example counts three s² tensors in bf16, so its mask is two bytes wide.
    model = replace(SMALL, score_mask_bytes=2)
    assert gigabytes(forms.plain(model).kept_bytes, 2) == 4.27
    assert round(100 * model.quadratic_bytes / model.layer_bytes) == 85
    assert model.attention_span.rho == (2 * 64 + 7) / 6 == 22.5
    assert round(model.attention_span.flops / 1e9, 1) == 6.8
    assert round(model.layer_flops / 1e9, 1) == 41.9
    assert round(overhead_pct(model, forms.attention(model)), 1) == 5.4
    assert round(forms.attention(model).kept_bytes / 1e6) == 642


def test_default_convention_has_a_one_byte_mask():
    s, h, a = 2048, 768, 12
    assert SMALL.layer_bytes == 34 * s * h + 5 * a * s * s
    assert gigabytes(forms.plain(SMALL).kept_bytes, 2) == 3.66
    assert SMALL.attention_span.rho == 27
    assert [value.name for value in SMALL.attention_span.values if not value.saved] == [
        "QK^T scores"
    ]


def test_twenty_four_layer_example():
    assert round(MEDIUM.layer_bytes / 1e6) == 956
    # The example's 22.9 GB is 24 times the rounded 956 MB.
    assert forms.plain(MEDIUM).kept_bytes == 22_951_231_488 == approx(22.9e9, rel=0.003)
    assert gigabytes(forms.attention(MEDIUM).kept_bytes) == 6.8
    assert gigabytes(forms.full(MEDIUM).kept_bytes) == 0.4
    assert gigabytes(forms.full(MEDIUM).peak_bytes) == 1.4
    assert overhead_pct(MEDIUM, forms.full(MEDIUM)) == approx(100 / 3)
    assert forms.offload_seconds(MEDIUM.layer_bytes, 25e9) == approx(0.076, abs=0.001)
    assert replace(MEDIUM, vocab=50257).static_state.total_bytes == approx(5.6e9, rel=0.02)


def test_forward_of_the_twenty_four_layer_example_is_2_41e11():
    assert round(MEDIUM.layer_flops / 1e11, 2) == 2.41
    assert round(1e3 * forms.recompute_seconds(MEDIUM.layer_flops, 50), 1) == 4.8


def test_attention_saves_70_percent_which_is_75_of_what_full_saves():
    plain = forms.plain(MEDIUM).kept_bytes
    saved = plain - forms.attention(MEDIUM).kept_bytes
    assert round(100 * saved / plain) == 70
    assert round(100 * saved / (plain - forms.full(MEDIUM).peak_bytes)) == 75


def test_attention_peak_adds_the_one_live_span():
    outcome = forms.attention(MEDIUM)
    assert outcome.peak_bytes - outcome.kept_bytes == 5 * 16 * 1024**2 * 8
    assert gigabytes(outcome.peak_bytes) == 7.5


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("t", [1, 2, 4, 8])
@pytest.mark.parametrize("base", [GPT3, MT_NLG, MEDIUM], ids=["gpt3", "mt-nlg", "medium"])
def test_korthikanti_bytes_per_layer(base, t, sequence_parallel):
    model = replace(base, tensor_parallel=t, sequence_parallel=sequence_parallel)
    s, h, a = model.seq, model.hidden, model.heads
    linear = 34 / t if sequence_parallel else 10 + 24 / t
    unit = model.layers * s * model.batch * h
    assert forms.plain(model).kept_bytes == approx(unit * (linear + 5 * a * s / (h * t)), rel=1e-12)
    assert forms.attention(model).kept_bytes == unit * linear
    assert forms.full(model).kept_bytes == unit * 2


@pytest.mark.parametrize(("base", "saved_pct"), [(GPT3, 70), (MT_NLG, 65)])
@pytest.mark.parametrize("t", [1, 8])
def test_korthikanti_savings(base, saved_pct, t):
    model = replace(base, tensor_parallel=t, sequence_parallel=True)
    share = forms.attention(model).kept_bytes / forms.plain(model).kept_bytes
    assert round(100 * (1 - share)) == saved_pct


@pytest.mark.parametrize(("model", "published", "ours"), [(GPT3, 2.7, 0.46), (MT_NLG, 1.6, 0.28)])
def test_overhead_counts_what_runs_and_not_the_papers_12_s2bh(model, published, ours):
    s2bh = model.seq**2 * model.batch * model.hidden
    assert round(100 * model.layers * 12 * s2bh / model.step_flops, 1) == published
    assert 100 * model.seq / (6 * model.hidden) == approx(published, abs=0.1)
    # Of the 4s²bh in both attention matmuls, only QK^T is needed to rebuild the span.
    assert model.attention_span.values[0].flops == 2 * s2bh
    assert round(overhead_pct(model, forms.attention(model)), 2) == ours


def test_a_matmuls_rho_is_twice_its_depth_over_its_element_size():
    for dtype, size in (("bf16", 2), ("fp32", 4)):
        model = replace(SMALL, dtype=dtype)
        found = rhos(model)
        for name in ("Q, K and V", "MLP up-projection", "residual after attention"):
            assert found[name] == 2 * 768 / size
        assert found["QK^T scores"] == 2 * 64 / size
        assert found["attention output"] == 2 * 2048 / size
        assert model.layer_input.rho == 2 * 3072 / size
        assert found["GELU output"] == found["norm outputs"] == 8 / size


def test_selective_drops_the_attention_span_even_above_max_rho():
    assert GPT3.attention_span.rho > 50
    tiers = {span.name: span.tier for span in GPT3.spans}
    assert {tiers[name] for name in forms.selective(GPT3, 50).dropped} == {
        "elementwise",
        "attention",
    }
    assert forms.selective(GPT3, 0) == forms.attention(GPT3)


def test_fused_attention_has_no_tier_and_is_replayed_only_as_a_last_resort():
    model = replace(SMALL, seq=64, flash=True)
    assert model.layer_bytes == 34 * 64 * 768
    assert forms.attention(model) == forms.plain(model)
    assert "attention output" not in forms.selective(model, math.inf).dropped
    outcomes = [outcome for _, outcome in forms.sweep(model)]
    assert "attention output" not in forms.fit(model, outcomes[-2].peak_bytes).dropped
    assert "attention output" in forms.fit(model, outcomes[-2].peak_bytes - 1).dropped


def test_greedy_is_optimal_at_the_sweeps_points_and_not_between_them():
    model = replace(MEDIUM, layers=2)
    names = [span.name for span in model.spans]
    plans = [
        forms.drop(model, dict(zip(names, counts, strict=True)))
        for counts in itertools.product(range(3), repeat=len(names))
    ]

    def cheapest(budget):
        return min(plan.extra_flops for plan in plans if plan.peak_bytes <= budget)

    points = [outcome for _, outcome in forms.sweep(model)]
    assert all(point.extra_flops == cheapest(point.peak_bytes) for point in points)
    between = points[2].peak_bytes - 1
    assert forms.fit(model, between).extra_flops > cheapest(between)


@pytest.mark.parametrize(("layers", "segments"), [(1, 1), (4, 2), (24, 5), (36, 6), (64, 8)])
def test_best_segmentation_is_the_square_root(layers, segments):
    assert forms.best_segments(layers) == segments


def test_segmented_peak_matches_a_walk_through_backward():
    for layers in range(1, 60):
        model = replace(MEDIUM, layers=layers)
        peaks = []
        for segments in range(1, layers + 1):
            lengths = [len(range(start, layers, segments)) for start in range(segments)]
            inputs = max(kept + length - 1 for kept, length in enumerate(lengths, 1))
            peaks.append(inputs * model.checkpoint_bytes + model.layer_bytes)
            assert forms.segmented(model, segments).peak_bytes == peaks[-1]
        assert peaks[forms.best_segments(layers) - 1] == min(peaks)


def test_sqrt_beats_full_only_by_rebuilding_inputs_first():
    assert replace(MEDIUM, flash=True).layer_bytes == 17 * MEDIUM.checkpoint_bytes
    for model in (replace(MEDIUM, layers=36), replace(MEDIUM, layers=36, flash=True)):
        full, sqrt = forms.full(model), forms.segmented(model, 6)
        assert sqrt.peak_bytes < full.peak_bytes
        assert sqrt.extra_flops == (36 + 30) * model.layer_flops
        assert forms.whole_segment_peak(model, 6) > 2 * full.peak_bytes


def test_a_real_vocabulary_makes_the_loss_head_the_peak():
    model = Transformer(6, 768, 12, 1024, dtype="fp32", vocab=50257)
    outcome = forms.full(model)
    assert model.head_bytes == approx(3 * 206e6, rel=0.02)
    assert outcome.peak_bytes == outcome.kept_bytes + model.head_bytes
    assert outcome.kept_bytes == forms.full(replace(model, vocab=None)).kept_bytes


@pytest.mark.parametrize(("dtype", "width"), [("bf16", 16), ("fp32", 16), ("fp64", 32)])
def test_static_state_per_parameter(dtype, width):
    model = replace(GPT3, dtype=dtype, vocab=50257)
    static = model.static_state
    assert static.parameters == approx(175e9, rel=0.01)
    assert static.total_bytes == width * static.parameters
    assert replace(model, tensor_parallel=8).static_state.total_bytes == static.total_bytes / 8


@st.composite
def models(draw):
    t = draw(st.sampled_from([1, 2, 4]))
    heads = t * draw(st.integers(1, 4))
    return Transformer(
        layers=draw(st.integers(1, 12)),
        hidden=heads * draw(st.sampled_from([8, 64, 128])),
        heads=heads,
        seq=t * draw(st.integers(1, 600)),
        batch=draw(st.integers(1, 4)),
        dtype=draw(st.sampled_from(["bf16", "fp32"])),
        vocab=draw(st.sampled_from([None, 33, 2000, 50257])),
        flash=draw(st.booleans()),
        tensor_parallel=t,
        sequence_parallel=draw(st.booleans()),
    )


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(models(), st.floats(0, 1))
def test_a_budget_is_met_with_little_to_spare_and_the_timeline_agrees(model, share):
    leanest, plain = forms.fit(model, 0), forms.plain(model)
    assert leanest.peak_bytes <= forms.full(model).peak_bytes
    assert forms.fit(model, plain.peak_bytes) == plain
    budget = leanest.peak_bytes + int(share * (plain.peak_bytes - leanest.peak_bytes))
    fitted = forms.fit(model, budget)
    assert 0 <= budget - fitted.peak_bytes < max(span.bytes for span in model.spans)
    for outcome in (fitted, plain, forms.selective(model, 50)):
        points = forms.timeline(model, outcome.dropped)
        assert max(size for _, size in points) == outcome.peak_bytes
        assert points[model.layers][1] == outcome.kept_bytes
        assert points[-1] == (model.step_flops + outcome.extra_flops, 0)


class Layer(nn.Module):
    """The layer that the closed forms describe."""

    def __init__(self, hidden, heads):
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(0.1)
        self.norm, self.out = nn.LayerNorm(hidden), nn.Linear(hidden, hidden)
        self.qkv = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(3))
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU(),
            nn.Linear(4 * hidden, hidden),
        )

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (f(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in self.qkv)
        weights = self.dropout((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1))
        x = x + self.dropout(self.out((weights @ v).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
def test_a_real_stack_holds_and_computes_what_the_forms_say(dtype, size):
    # On CPU, dropout saves its mask in the activations' own dtype.
    model = Transformer(3, 64, 4, 48, batch=2, dtype=dtype, mask_bytes=size)
    stack = nn.Sequential(*(Layer(64, 4) for _ in range(3))).to(getattr(torch, dtype))
    x = torch.randn(2, 48, 64, dtype=getattr(torch, dtype), requires_grad=True)
    assert sum(p.numel() for p in stack.parameters()) == model.static_state.parameters

    with FlopCounterMode(display=False) as counter:
        stack(x).sum().backward()
    assert counter.get_total_flops() == model.step_flops

    # The output is held in place of the input, which was allocated earlier.
    outputs = []
    held = allocator_held(lambda: outputs.append(stack(x)))
    assert outputs[0].requires_grad
    assert held == approx(forms.plain(model).kept_bytes, rel=0.01)


@pytest.mark.parametrize("text", ["bf16", "BF16", "bfloat16", "torch.bfloat16"])
def test_dtype_spellings(text):
    assert forms.dtype_name(text) == "bfloat16"


@pytest.mark.parametrize("bad", [{"layers": 2.0}, {"batch": True}, {"seq": None}, {"vocab": 0}])
def test_python_callers_are_validated_too(bad):
    with pytest.raises(ConfigError, match=f"{next(iter(bad))}=.*whole number"):
        replace(SMALL, **bad)
