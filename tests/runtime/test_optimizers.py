"""An optimizer's memory is known before its first step, or else it is not guessed at."""

import pytest
import torch
from engines import attach
from torch import nn
from transformers import Adafactor

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError
from recomp_plugin.devices.cpu import Cpu

pytestmark = pytest.mark.usefixtures("engine")


class Adam(torch.optim.Optimizer):
    """It has the name of torch's, as bitsandbytes' does, and a byte of state for each weight."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("m", torch.zeros_like(parameter, dtype=torch.uint8))
            parameter.grad.add(1).mul(2).add(parameter.grad.sign())


def train(kind, **options):
    """The peak of a run in which weights, gradients and state outweigh all else."""

    def run():
        layers = (nn.Sequential(nn.Linear(512, 512, bias=False), nn.GELU()) for _ in range(4))
        model = nn.Sequential(*layers)
        optimizer = kind(model.parameters())
        handle = options and attach(model, optimizer=optimizer, **options)
        for _ in range(7):  # RAdam changes its course at the sixth.
            model(torch.ones(8, 512)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        handle and handle.remove()

    return allocator_peak(run)


def smallest_budget(kind):
    budget, is_lower_bound = 1024, True
    while is_lower_bound:
        try:
            train(kind, memory_budget=budget)
            break
        except BudgetError as error:
            assert error.minimum_bytes > budget
            budget, is_lower_bound = error.minimum_bytes, error.lower_bound
    return budget


NAMES = "SGD Adam AdamW Adamax NAdam RAdam ASGD Adadelta Adagrad RMSprop Adafactor"
KINDS = {name: getattr(torch.optim, name) for name in NAMES.split()}


@pytest.mark.parametrize("name", KINDS)
def test_the_minimum_works_and_is_plain_trainings_peak(name):
    minimum = smallest_budget(KINDS[name])
    assert minimum == pytest.approx(train(KINDS[name]), rel=0.02)
    assert train(KINDS[name], memory_budget=minimum) <= 1.001 * minimum


@pytest.mark.parametrize("kind", [Adam, Adafactor])
def test_another_packages_optimizer_is_not_refused_on_a_guess(kind):
    budget = int(1.12 * train(kind))
    assert train(kind, memory_budget=budget) <= budget


def test_a_refusal_says_when_the_optimizers_state_is_still_unknown():
    with pytest.raises(BudgetError, match="not one of torch's") as refusal:
        train(Adam, memory_budget=8 * 2**20 + 1024)
    assert refusal.value.lower_bound


def test_adafactor_takes_one_tensor_at_a_time_where_others_take_all(monkeypatch):
    monkeypatch.setattr(Cpu, "prefers_foreach", True)
    kind = torch.optim.Adafactor
    assert smallest_budget(kind) == pytest.approx(train(kind), rel=0.02)


def test_a_model_that_gains_nothing_is_given_its_plain_peak():
    """Rebuilding its only layer would take as much as keeping it."""
    model, x = nn.Sequential(nn.Sequential(nn.Linear(64, 512), nn.Tanh())), torch.ones(1024, 64)

    def step():
        model(x).sum().backward()

    step()
    plain = allocator_peak(step)
    with pytest.raises(BudgetError) as refusal, attach(model, activation_budget="1MB", layers="0"):
        step()
    assert refusal.value.minimum_bytes <= plain
    with attach(model, activation_budget=plain, layers="0"):
        step()  # Its fingerprints take another kilobyte.
        assert allocator_peak(step) <= plain
