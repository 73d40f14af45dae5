"""Plans made on fake tensors, held against the allocator and the closed forms."""

import copy
import random

import pytest
import torch
import transformers
from pytest import approx
from test_closed_forms import Layer
from torch import nn

from benchmarks import workloads
from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, ConfigError, attach, plan_model
from recomp_plugin.offline import closed_forms as forms
from recomp_plugin.offline.closed_forms import Transformer


def stack(layers=3):
    return nn.Sequential(*(Layer(64, 4) for _ in range(layers)))


def real_peak(model, step, **options):
    """The allocator's peak of a planned step, with gradient buffers in place."""
    with attach(model, **options):
        step()
        step()
        return allocator_peak(step)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 4), ("bfloat16", 2)])
@pytest.mark.parametrize(
    ("policy", "form"),
    [("none", forms.plain), ("attention", forms.attention), ("full", forms.full)],
)
def test_the_tracer_agrees_with_the_closed_form(dtype, size, policy, form):
    # On CPU, dropout saves its mask in the activations' own dtype.
    closed = Transformer(4, 1024, 16, 512, batch=2, dtype=dtype, mask_bytes=size)
    with torch.device("meta"):
        model = nn.Sequential(*(Layer(1024, 16) for _ in range(4))).to(getattr(torch, dtype))
        x = torch.empty(2, 512, 1024, dtype=getattr(torch, dtype), requires_grad=True)
    plan = plan_model(model, x, policy=policy).to_dict()
    # The first layer's input is the batch, which a plan does not count.
    assert plan["kept_bytes"] + x.nbytes == approx(form(closed).kept_bytes, rel=0.03)


@pytest.mark.parametrize(
    ("name", "size"),
    [("llama-flash", 128), ("gpt2-eager", 128), ("bert", 96)],
)
def test_the_prediction_is_the_allocators_peak(name, size):
    work = workloads.build(name, layers=2, sequence=size)
    for policy in ("none", "selective", "full"):
        plan = plan_model(work.model, kwargs=work.batch, policy=policy)
        measured = real_peak(work.model, work.step, policy=policy)
        assert plan.activation_peak_bytes == approx(measured, rel=0.05)


def test_a_padded_batch_under_autocast_with_a_loss_outside():
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=64, intermediate_size=128, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=256, use_cache=False,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(256, (2, 128))
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(128) < 100).expand(2, -1).long()}

    def loss(output):
        return nn.functional.cross_entropy(output.logits.flatten(0, 1), tokens.flatten())

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(model(**batch))
        value.backward()

    plan = plan_model(model, kwargs=batch, loss=loss, autocast=torch.bfloat16, policy="none")
    step()
    assert plan.activation_peak_bytes == approx(allocator_peak(step), rel=0.05)


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_is_refused():
    model, budget = stack(), 6_000_000
    largest = plan_model(model, torch.randn(3, 48, 64), activation_budget=budget).largest_batches
    sizes = {policy: found.batch for policy, found in largest.items()}
    assert 0 < sizes["none"] < sizes["attention"] < sizes["full"] == sizes["selective"]

    def peak(batch, **options):
        x = torch.randn(batch, 48, 64)
        return real_peak(model, lambda: model(x).sum().backward(), **options)

    for policy in ("none", "attention", "selective"):
        assert peak(sizes[policy], policy=policy, activation_budget=budget) <= budget
    assert peak(sizes["none"] + 1, policy="none") > budget
    with pytest.raises(BudgetError):
        peak(sizes["selective"] + 1, activation_budget=budget)


class Fussy(nn.Module):
    """Counts its calls, keeps statistics and skips itself at random."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.utils.spectral_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8)
        self.calls = []

    def forward(self, x):
        self.calls.append(random.random())
        return x if torch.rand([]) < 1e-9 else nn.functional.dropout(self.norm(self.linear(x)))


def test_the_model_its_hooks_and_the_generators_are_left_alone():
    model, x, fired = nn.Sequential(Fussy(), Fussy()), torch.randn(4, 8, requires_grad=True), []
    model[0].register_forward_hook(lambda *_: fired.append("forward"))
    model[0].linear.bias.register_hook(lambda _: fired.append("gradient"))
    state, attributes = copy.deepcopy(model.state_dict()), set(vars(model[0]))
    generators = torch.get_rng_state(), random.getstate()

    assert plan_model(model, x, activation_budget="1MiB").to_dict()["freed_bytes"] == 0

    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert not fired and not model[0].calls and set(vars(model[0])) == attributes
    assert x.grad is None and all(parameter.grad is None for parameter in model.parameters())
    model(x).sum().backward()
    assert fired == ["forward", "gradient"]


def test_planning_in_the_middle_of_a_real_step_does_not_end_it():
    model, x = stack(), torch.randn(2, 48, 64)
    alone = plan_model(model, x).activation_peak_bytes
    with attach(model) as handle:
        loss = model(x).sum()
        assert plan_model(model, x).activation_peak_bytes == alone
        assert not handle.metrics
        loss.backward()
        assert handle.plan.activation_peak_bytes == approx(alone, rel=0.05)


class Selects(nn.Linear):
    def forward(self, x):
        return x[super().forward(x) > 0]


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (Selects(4, 4), [torch.ones(2, 4)], "depends on values"),
        (nn.Linear(4, 4), [torch.ones(2, 5)], "failed on fake tensors.*these shapes"),
        (nn.Linear(4, 4), [], "needs example inputs"),
        (nn.Linear(4, 4).requires_grad_(False), [torch.ones(2, 4)], "Unfreeze"),
        (nn.LazyLinear(4), [torch.ones(2, 4)], "lazy parameters"),
        ("gpt2", [torch.ones(2, 4)], "must be a torch.nn.Module"),
    ],
)
def test_what_cannot_be_traced_is_explained(model, inputs, message):
    original = torch._C._nn.cross_entropy_loss
    with pytest.raises(ConfigError, match=message):
        plan_model(model, *inputs)
    assert torch._C._nn.cross_entropy_loss is original
