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


def static_state(handle, model):
    """As the plugin has it, from a step in which activations take next to nothing."""
    model(torch.ones(1, 512)).sum().backward()
    return handle.metrics["recompute/peak_mib"]


def test_state_counts_whoever_adds_it():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512, bias=False)) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with attach(model, optimizer=optimizer) as handle:
        static_state(handle, model)
        optimizer.step()
        first = static_state(handle, model)
        for parameter, state in optimizer.state.items():  # As Lookahead does.
            state["slow"] = [parameter.detach().clone()]
        with_copies = static_state(handle, model)
        del state
        optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True)
        optimizer.step()
        replaced = static_state(handle, model)
    assert [with_copies - first, replaced - first] == pytest.approx([4, 8], abs=0.1)


def test_a_sparse_gradient_is_not_counted_as_dense():
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2))
    model = nn.Sequential(nn.Embedding(2**15, 64, sparse=True), *blocks)
    with attach(model, memory_budget="9MiB") as handle:
        for _ in range(2):
            model(torch.arange(16)).sum().backward()
    assert handle.metrics["recompute/peak_mib"] == pytest.approx(8.1, rel=0.02)
