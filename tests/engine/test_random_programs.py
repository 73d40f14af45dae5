"""A seeded property: on random programs, the two engines do the same."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import Measured
from torch import nn

from benchmarks.memory import allocator_held
from recomp_plugin import attach

STEPS = [
    lambda a, b, w: a * b,
    lambda a, b, w: a - 0.5 * b,
    lambda a, b, w: a.tanh(),
    lambda a, b, w: F.gelu(a.T),
    lambda a, b, w: a @ w,
    lambda a, b, w: (a @ b.T).softmax(-1) @ b,
    lambda a, b, w: F.layer_norm(a, a.shape[1:], w[0], w[1]),
    lambda a, b, w: F.dropout(a, 0.3),
    lambda a, b, w: (a + b).relu_(),
    lambda a, b, w: (a @ w).mul_(0.5).add_(b),
    lambda a, b, w: torch.cat([a[:, 16:], -b[:, :16]], 1),
    lambda a, b, w: a * torch.rand_like(b),
    lambda a, b, w: (a * 2).mul_(b).sigmoid_(),
    lambda a, b, w: (a + 1).transpose_(0, 1).cos(),
    lambda a, b, w: F.batch_norm(a, None, None, w[0], w[1], True),
    lambda a, b, w: F.conv1d(a[None], w[..., None])[0],
    lambda a, b, w: F.scaled_dot_product_attention(*[t[None, None] for t in (a, b, b)])[0, 0],
    lambda a, b, w: F.linear(a.T[None], w, w[0])[0],
    lambda a, b, w: a[b[0].argsort()] * torch.tensor(0.5),
    lambda a, b, w: a.masked_fill(b > 0, 0.25),
    lambda a, b, w: a.sort(-1).values,
    lambda a, b, w: a.to(torch.bfloat16).sigmoid().float(),
    lambda a, b, w: a / (1 + b.square().mean(-1, keepdim=True)),
]


class RandomLayer(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe
        self.weight = nn.Parameter(torch.randn(32, 32) / 8)

    def forward(self, x):
        values = [x * self.weight]
        for step, first, second in self.recipe:
            a, b = values[-1 - first % len(values)], values[second % len(values)]
            values.append(STEPS[step](a, b, self.weight).float())
        return x + values[-1].sin()


recipes = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.integers(0, 1), st.integers(0, 9)),
    min_size=2,
    max_size=9,
)
options = st.sampled_from([{"max_rho": 1}, {"max_rho": 50}, {"policy": "full"}, {"policy": "sqrt"}])


# Shrinking a failure would take minutes.
@settings(derandomize=True, deadline=None, database=None, max_examples=80, phases=[Phase.generate])
@given(recipes, options, st.booleans())
def test_both_engines_give_plain_bits_in_the_same_memory(recipe, options, autocasts):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(RandomLayer(recipe) for _ in range(3))), torch.randn(32, 32)

    def loss():
        with torch.autocast("cpu", enabled=autocasts):
            return model(x).square().mean()

    plain, held = Measured(model, loss), {}
    for engine in ("python", "native"):
        with attach(model, engine=engine, **options) as handle:
            for _ in range(2):
                step = Measured(model, loss)
                assert step.equals(plain)
            report = handle.plan.to_dict()
            assert step.peak <= handle.plan.activation_peak_bytes
            drops = any(span["decision"] != "keep" for span in report["spans"])
            assert drops or options == {"max_rho": 1}
            assert report["engine"] == engine and not report["python_layers"]
            # The first layer may have nothing that is worth a copy of its input.
            assert len(report["native_layers"]) in (
                (2, 3) if engine == "native" and drops else (0,)
            )
            held[engine] = allocator_held(loss)
    # The Python engine makes a tensor of each number that autograd saves.
    assert held["native"] == pytest.approx(held["python"], abs=256)
