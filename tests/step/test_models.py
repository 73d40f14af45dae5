"""Two models whose forwards share a backward, as a GAN's do."""

import pytest
import torch
from engines import attach
from torch import nn

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, ConfigError

pytestmark = pytest.mark.usefixtures("engine")


def network(channels):
    blocks = (
        nn.Sequential(nn.Conv2d(width, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU())
        for width in (channels, 32, 32, 32, 32)
    )
    return nn.Sequential(*blocks, nn.Conv2d(32, 3, 1))


def train(prepare):
    """The peak of four updates, the gradients, and whatever ``prepare`` returned."""
    torch.manual_seed(0)
    maker, critic = network(8), network(3)
    noise, real = torch.randn(8, 8, 32, 32), torch.randn(8, 3, 32, 32)
    parameters = [*maker.parameters(), *critic.parameters()]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    handles = prepare(maker, critic)

    def update():
        fake = maker(noise)
        (critic(fake.detach()).mean() - critic(real).mean()).backward()
        critic(fake).mean().backward()

    peaks = [allocator_peak(update) for _ in range(4)]
    return peaks, [parameter.grad for parameter in parameters], handles


def together(**options):
    return lambda *models: attach(list(models), **options)


def apart(**options):
    return lambda *models: [attach(model, **options) for model in models]


@pytest.mark.slow
@pytest.mark.parametrize("how", [together, apart])
@pytest.mark.parametrize("factor", [1.3, 3])
def test_one_budget_holds_for_both(how, factor):
    plain, gradients, _ = train(lambda *_: None)
    budget = int(factor * max(train(how(policy="full"))[0]))
    peaks, found, _ = train(how(activation_budget=budget))
    assert all(map(torch.equal, found, gradients))
    assert 0.7 * min(budget, max(plain)) < peaks[-1] <= max(peaks) <= budget


@pytest.mark.parametrize("how", [together, apart])
def test_the_minimum_is_far_below_plain_trainings_peak(how):
    with pytest.raises(BudgetError) as refusal:
        train(how(activation_budget="1MiB"))
    assert refusal.value.minimum_bytes <= 1.1 * max(train(how(policy="full"))[0])


def test_the_plan_names_each_models_layers_and_removing_leaves_both_as_they_were():
    first, second, head = network(3), network(3), nn.Conv2d(3, 3, 1)
    with attach((first, second, head, first)) as handle:
        head(second(first(torch.randn(1, 3, 8, 8)))).sum().backward()
        assert handle.plan.to_dict()["layers"]
    assert not any("forward" in vars(m) for model in (first, second) for m in model.modules())


def test_layers_are_found_in_each_model():
    with attach([network(3), network(3), nn.Conv2d(3, 3, 1)]) as handle:
        names = handle.plan.to_dict()["layers"]
    assert names == [f"{m}.{i}" for m in ("Sequential", "Sequential_2") for i in range(5)] + [
        "Conv2d"
    ]


@pytest.mark.parametrize(("models", "words"), [([], "empty list"), ([network(3), 3], "not int")])
def test_a_bad_list_is_refused(models, words):
    with pytest.raises(ConfigError, match=words):
        attach(models)
