"""Tiles lower the smallest budget, change gradients by rounding, and come only when needed."""

import copy
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from engines import attach
from marks import slow
from support import Measured
from tile_kit import DECODER, FAMILIES, TOKENS, assert_close, by_hand, distance, mlp, refusal, tiled
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, RebuildError, RecomputeWarning, plan_model

QUICK = "llama", "grouped experts", "bert", "by hand"
NAMES = [*QUICK, *slow(*(name for name in FAMILIES if name not in QUICK))]


def family(name):
    torch.manual_seed(0)
    model, loss = FAMILIES[name]()
    return model.train(), loss


@pytest.mark.parametrize("name", NAMES)
def test_they_lower_the_smallest_budget(name, engine):
    model, loss = family(name)
    plain = Measured(model, loss)
    least = refusal(model, loss, exact=False).minimum_bytes
    assert least < 0.8 * refusal(model, loss).minimum_bytes
    with attach(model, activation_budget=least, exact=False) as handle:
        for step in [Measured(model, loss) for _ in range(3)]:
            assert step.peak <= least
            assert_close(step, plain)
    assert any(re.search(r"(mlp|intermediate)$", part) for part in handle.plan.to_dict()["tiles"])
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("name", NAMES)
def test_a_budget_that_needs_none_changes_no_bit(name):
    model, loss = family(name)
    plain, least = Measured(model, loss), refusal(model, loss).minimum_bytes
    with attach(model, activation_budget=int(1.03 * least), exact=False) as handle:
        assert all(Measured(model, loss).equals(plain) for _ in range(2))
    assert handle.plan.to_dict()["tiles"] == {}


@pytest.mark.parametrize("name", ["llama", *slow("gemma", "bert", "vit", "by hand")])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_they_are_as_near_to_fp32_as_plain_training(name, autocast):
    model, own = family(name)
    truth = Measured(model, own)
    model.to(torch.float32 if autocast else torch.bfloat16)
    loss = torch.autocast("cpu", enabled=autocast)(own)
    plain = Measured(model, loss)
    with tiled(model) as handle:
        steps = [Measured(model, loss) for _ in range(2)]
    assert handle.plan.tiles
    assert all(distance(step, truth) <= 1.1 * distance(plain, truth) for step in steps)


def test_a_refusal_foretells_what_they_reach():
    model, loss = family("llama")
    (about,) = re.findall(
        r"exact=False, tiles bring it to about (.*?) KiB", str(refusal(model, loss))
    )
    least = refusal(model, loss, exact=False).minimum_bytes
    assert float(about) * 1024 == pytest.approx(least, rel=0.1)


def test_a_dry_run_plans_the_same_tiles():
    model, loss = family("llama")
    options = {"activation_budget": int(0.5 * refusal(model, loss).minimum_bytes), "exact": False}
    ids = torch.zeros(2, TOKENS // 2, dtype=torch.long)
    forecast = plan_model(model, ids, kwargs={"labels": ids}, **options)
    with attach(model, **options) as handle:
        peak = [Measured(model, loss).peak for _ in range(2)][-1]
    assert forecast.fits and forecast.tiles == handle.plan.tiles
    assert forecast.tiles["model.layers.1.mlp"] == TOKENS // 16
    assert forecast.activation_peak_bytes == pytest.approx(peak, rel=0.05)
    assert forecast.largest_sequences["selective"].batch > TOKENS // 2


def test_only_the_lengths_that_need_them_get_them():
    model, _ = family("llama")

    def loss_at(length):
        ids = torch.arange(length)[None] % 90
        return lambda: model(ids, labels=ids).loss

    budget = int(1.05 * refusal(model, loss_at(256)).minimum_bytes)
    lengths = 256, 600, 100, 523, 256, 600, 200
    plain = [Measured(model, loss_at(length)) for length in lengths]
    with attach(model, activation_budget=budget, exact=False):
        steps = [Measured(model, loss_at(length)) for length in lengths]
    for length, step, wanted in zip(lengths, steps, plain, strict=True):
        assert step.peak <= budget and step.equals(wanted) == (length <= 256)
        assert_close(step, wanted)


def test_the_widest_kind_of_layer_decides():
    sizes = iter([4, 256])
    model, loss = by_hand(lambda: nn.Sequential(*wide(next(sizes))))
    budget = int(0.7 * refusal(model, loss).minimum_bytes)
    with attach(model, activation_budget=budget, exact=False):
        assert all(Measured(model, loss).peak <= budget for _ in range(2))


def test_a_step_that_its_first_layer_says_too_little_of_gets_them_from_the_second_time():
    model, _ = family("llama")
    short, long = (torch.arange(length)[None] % 90 for length in (64, 512))

    def loss():
        return model(short, labels=short).loss + model(long, labels=long).loss

    plain, budget = Measured(model, loss), int(0.7 * refusal(model, loss).minimum_bytes)
    with attach(model, activation_budget=budget, exact=False):
        with pytest.warns(RecomputeWarning, match="A first step peaked"):
            Measured(model, loss)
        for step in [Measured(model, loss) for _ in range(3)]:
            assert step.peak <= budget
            assert_close(step, plain)


def wide(width):
    return nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32)


def test_a_budget_below_them_is_refused_at_once():
    model, loss = family("llama")
    least = refusal(model, loss, exact=False).minimum_bytes
    with attach(model, activation_budget=least // 2, exact=False), pytest.raises(BudgetError):
        Measured(model, loss)


def test_hooks_fire_once_with_the_whole_tensor(engine):
    model, loss = by_hand()
    first, second = model[1]
    seen = []
    first.mlp.register_forward_hook(lambda _, __, output: seen.append(("part", output.shape)))
    second.mlp[1].register_forward_hook(lambda _, __, output: seen.append(("inner", output.shape)))
    first.mlp[1].weight.register_hook(lambda gradient: seen.append(("weight", gradient.shape)))
    plain, wanted = Measured(model, loss), seen.copy()
    with tiled(model) as handle:
        for _ in range(2):
            seen.clear()
            assert_close(Measured(model, loss), plain)
            assert seen == wanted
    assert list(handle.plan.tiles) == ["1.0.mlp"]
    assert "hooks" in handle.plan.to_dict()["untiled"]["1.1.mlp"]


@pytest.mark.parametrize("shape", [(1, 301), (3, 67), (211,)])
def test_any_number_of_rows(shape):
    model = nn.Sequential(nn.Sequential(mlp(), mlp()), nn.Linear(32, 1))
    x = torch.randn(*shape, 32)
    plain = Measured(model, lambda: model(x).square().mean())
    with tiled(model) as handle:
        for _ in range(2):
            assert_close(Measured(model, lambda: model(x).square().mean()), plain)
    assert list(handle.plan.tiles) == ["0.0", "0.1"]


def test_a_gradient_penalty_and_a_second_backward(engine):
    model, x = nn.Sequential(mlp(), mlp()), torch.randn(300, 32, requires_grad=True)

    def loss():
        output = model(x).square().sum()
        (slope,) = torch.autograd.grad(output, x, create_graph=True)
        output.backward(retain_graph=True)
        return output + slope.square().sum()

    plain = Measured(model, loss)
    with tiled(model) as handle:
        for _ in range(2):
            assert_close(Measured(model, loss), plain)
    assert handle.plan.tiles


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.scale, self.unused = mlp(), 1.0, nn.Linear(2, 2)
        self.register_buffer("offset", torch.zeros(32))

    def forward(self, x):
        return self.scale * self.mlp(x + self.offset)


def test_what_is_set_after_forward_does_not_reach_backward(engine):
    model, own = by_hand(Scaled)
    start = copy.deepcopy(model.state_dict())

    def loss():
        model.load_state_dict(start)
        for block in model.train()[1]:
            block.mlp.scale = 1.0
        value = own()
        for block in model.eval()[1]:
            block.mlp.scale = 3.0
            block.mlp.offset += 1
        return value

    plain = Measured(model, loss)
    with tiled(model) as handle:
        for _ in range(2):
            assert_close(Measured(model, loss), plain)
        model.zero_grad()
        loss().backward()
    assert "1.0.mlp" in handle.plan.tiles and model[1][0].mlp.unused.weight.grad is None


class Checkpointing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.after = mlp(), nn.BatchNorm1d(TOKENS // 2)

    def forward(self, x):
        return self.after(checkpoint(self.inner, x, use_reentrant=False))


def test_a_part_that_the_model_checkpoints_is_left_to_it():
    model, loss = by_hand(Checkpointing)
    plain = Measured(model, loss)
    with tiled(model):
        assert all(Measured(model, loss).equals(plain) for _ in range(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_the_models_own_checkpointing_and_offload(reentrant, tmp_path):
    model, loss = family("llama")
    plain = Measured(model, loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    options = {"exact": False, "offload": tmp_path}
    least = refusal(model, loss, **options).minimum_bytes
    with attach(model, activation_budget=least, **options):
        for step in [Measured(model, loss) for _ in range(3)]:
            assert step.peak <= least < 0.25 * plain.peak
            assert_close(step, plain)


def test_an_error_in_forward_leaves_no_stand_in():
    model, loss = family("llama")
    hook = model.model.layers[1].mlp.register_forward_hook(lambda *_: 1 / 0)
    with tiled(model):
        with pytest.raises(ZeroDivisionError):
            loss()
        hook.remove()
        parts = model.model.norm, *model.model.layers[1].children()
        assert not any("forward" in vars(part) for part in parts)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_gets_them_only_if_it_needs_them(context):
    model, loss = family("llama")
    least = refusal(model, loss, exact=False).minimum_bytes
    values = []

    def evaluate():
        with context():
            values.append(loss().item())

    plain = allocator_peak(evaluate)
    with attach(model, activation_budget=least, exact=False):
        Measured(model, loss)
        assert all(allocator_peak(evaluate) <= least < plain for _ in range(2))
    assert values == pytest.approx(values[:1] * 3, rel=1e-6)
    with attach(model, activation_budget=int(1.2 * plain), exact=False):
        assert allocator_peak(evaluate) >= 0.9 * plain


def test_a_weight_that_a_closure_reaches_keeps_its_gradient():
    model, loss = by_hand()
    for linear in (block.mlp[1] for block in model[1]):
        linear.forward = partial(nn.Linear.forward, linear)
    plain = Measured(model, loss)
    with tiled(model):
        assert_close(Measured(model, loss), plain)


class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.mlp = config, nn.Sequential(*wide(256))

    def forward(self, x):
        return nn.functional.dropout(self.config.scale * self.mlp(x), self.config.p)


def test_settings_that_change_between_steps_are_followed(engine):
    config = SimpleNamespace()
    model, loss = by_hand(lambda: Configured(config))

    def steps():
        for config.scale, config.p in ((1.5, 0.0), (1.5, 0.3), (2.5, 0.3), (2.5, 0.6)):
            yield Measured(model, loss)

    plain = list(steps())
    with tiled(model) as handle:
        for step, wanted in zip(steps(), plain, strict=True):
            assert_close(step, wanted)
        value, config.scale = loss(), 4.0
        with pytest.raises(RebuildError, match="a setting that it reads has changed"):
            value.backward()
    assert "1.0.mlp" in handle.plan.tiles


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Dropout(0.1), *wide(256))

    def forward(self, x):
        x = x.flip(1)
        x += self.mlp(x)
        return x


def test_an_input_that_plain_training_does_not_save_may_be_overwritten(engine):
    model, loss = by_hand(InPlace)
    plain, least = Measured(model, loss), refusal(model, loss, exact=False).minimum_bytes
    with attach(model, activation_budget=least, exact=False) as handle:
        for _ in range(2):
            assert_close(Measured(model, loss), plain)
    assert "1.0.mlp.mlp" in handle.plan.tiles


@pytest.mark.parametrize("name", NAMES)
def test_gradients_arrive_in_plain_trainings_order(name):
    model, own = family(name)
    loss, order = torch.autocast("cpu", enabled="lora" in name)(own), []
    for path, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda _, path=path: order.append(path))
    loss().backward()
    with tiled(model) as handle:
        loss().backward()
    assert handle.plan.tiles and order[: len(order) // 2] == order[len(order) // 2 :]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("length", [128, 1024])
def test_the_minimum_works_whether_the_head_or_a_layer_sets_it(length, tied):
    config = DECODER | {"vocab_size": 4000, "tie_word_embeddings": tied, "use_cache": False}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    ids, held = torch.randint(4000, (1, length)), []

    def loss():
        held.append(model(ids, labels=ids))
        return held[0].loss

    least = refusal(model, loss, exact=False).minimum_bytes
    with attach(model, activation_budget=least, exact=False):
        for _ in range(2):
            held.clear()
            assert 0.85 * least < Measured(model, loss).peak <= least


def test_the_smallest_budget_does_not_depend_on_how_many_hooks_came_before():
    """FSDP gives every module hooks, whose numbers are no sizes for a trial to avoid."""

    def least(hooks):
        model, loss = family("llama")
        for module in model.modules():
            for _ in range(hooks):
                module.register_state_dict_pre_hook(print)
        return refusal(model, loss, exact=False).minimum_bytes

    assert least(40) == least(0)
