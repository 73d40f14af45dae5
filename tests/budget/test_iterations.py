"""``memory_budget`` covers whole iterations, whatever runs in them."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engines import attach
from iterations import UNEVEN, Block, Iteration, Run, check_random_iterations
from marks import slow
from support import GPT, MIB, Measured, tokens
from torch import nn

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, RecomputeWarning
from recomp_plugin.budget import limits
from recomp_plugin.devices import Memory
from recomp_plugin.devices.cpu import Cpu

pytestmark = pytest.mark.usefixtures("engine")
BUDGET = 14 * MIB
CAUSES = {
    "a teacher": Iteration(teacher="last"),
    "a teacher in a block": Iteration(teacher="last", in_block=True),
    "a second loss": Iteration(second_loss="added"),
    "a second backward": Iteration(second_loss="apart"),
}


def overruns(outcomes, budget=BUDGET):
    over = [index for index, each in enumerate(outcomes) if max(each.peak, each.logged) > budget]
    assert over == [index for index, each in enumerate(outcomes) if each.warnings]
    return over


@pytest.mark.parametrize("cause", CAUSES)
def test_what_every_iteration_does_never_exceeds_the_budget(cause):
    outcomes, refusal = Run().train([CAUSES[cause]] * 4, memory_budget=BUDGET)
    assert refusal is None and overruns(outcomes) == []
    assert outcomes[-1].peak > 0.9 * BUDGET


@pytest.mark.parametrize("cause", [*CAUSES, "a thread", "a skipped batch"])
def test_what_starts_late_exceeds_it_once_at_any_length(cause):
    others = {"a thread": {"teacher": "in a thread"}, "a skipped batch": {"skips_a_batch": True}}
    late = CAUSES.get(cause) or Iteration(**others[cause])
    usual = Iteration(in_block=late.in_block)
    order = [usual._replace(rows=896), usual, usual, late, usual, usual, late._replace(rows=896)]
    outcomes, refusal = Run().train([*order, usual, late], memory_budget=16 * MIB)
    assert refusal is None and overruns(outcomes, 16 * MIB) == [3]
    # A graph that is kept does its harm in the layers, so plans wait until a trace has seen one.
    assert outcomes[-2].kept > 1.3 * outcomes[0].kept or cause == "a second backward"


@pytest.mark.parametrize("outside", [{"teacher": "first", "rows": 2048}, {"evaluates": True}])
def test_what_no_plan_can_change_is_warned_of_and_then_refused(outside):
    iterations, budget = [Iteration(**outside)] * 4, 13.2 * MIB
    outcomes, refusal = Run().train(iterations, memory_budget=budget)
    assert "no plan changes" in outcomes[0].warnings[0] and len(outcomes) <= 2
    assert "outside the model's forward and backward" in str(refusal)
    again, second = Run().train(iterations, memory_budget=refusal.minimum_bytes)
    assert second is None and overruns(again, refusal.minimum_bytes) == []
    assert again[-1].peak > 0.95 * refusal.minimum_bytes


def test_what_a_block_runs_before_the_model_counts_against_activations():
    model, x = nn.Sequential(*(Block() for _ in range(6))), torch.randn(1024, 64)

    def loss():
        with handle.step():
            target = torch.ones(MIB)
            return model(x).mean() * target[0]

    with attach(model, activation_budget=BUDGET, cost="flops") as handle:
        peaks = [Measured(model, loss).peak for _ in range(3)]
    assert 0.9 * BUDGET < peaks[-1] <= max(peaks) <= BUDGET
    with pytest.raises(BudgetError), attach(model, activation_budget=8 * MIB) as handle:
        Measured(model, loss)


class Hungry(torch.optim.SGD):
    def step(self):
        torch.ones(4 * MIB)


def test_an_optimizer_that_exceeds_the_budget_is_refused_before_its_next_step():
    run = Run()
    run.optimizer = Hungry(run.model.parameters())
    (first,), refusal = run.train([Iteration()] * 3, memory_budget=BUDGET)
    assert "optimizer's step" in first.warnings[0] and first.logged == pytest.approx(first.peak)
    outcomes, second = run.train([Iteration()] * 3, memory_budget=refusal.minimum_bytes)
    assert second is None and overruns(outcomes, refusal.minimum_bytes) == []


@pytest.mark.parametrize("budget", [None, 18 * MIB])
@pytest.mark.parametrize("model", UNEVEN)
def test_the_logged_peak_is_the_allocators_at_every_step(model, budget):
    outcomes, _ = Run(model=UNEVEN[model]()).train([Iteration()] * 8, memory_budget=budget)
    assert len({each.peak for each in outcomes}) > 2
    assert [each.logged for each in outcomes] == pytest.approx([o.peak for o in outcomes], rel=0.01)


@pytest.mark.parametrize("seed", [*range(4), *slow(*range(4, 14))])
def test_no_iteration_exceeds_the_budget_unwarned_and_no_cause_does_so_twice(seed):
    check_random_iterations(seed)


class Classifier(nn.Sequential):
    def __init__(self, loss):
        super().__init__(nn.Sequential(Block(), Block()), nn.Linear(64, 2048))
        self.loss = loss

    def forward(self, x):
        return self.loss(super().forward(x), torch.arange(len(x)))


def with_retained_gradient(logits, labels):
    logits = logits.clamp(-30, 30)
    logits.retain_grad()
    return F.cross_entropy(logits, labels)


class Tiled(torch.autograd.Function):
    """Runs a backward of its own for each tile."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return sum(tile.logsumexp(-1).sum() for tile in x.chunk(2))

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            for tile in x.chunk(2):
                tile.logsumexp(-1).sum().backward(gradient)
        return x.grad


WEIGHT = torch.linspace(0.5, 1, 2048)
LOSSES = {
    "smoothed": lambda z, y: F.cross_entropy(z, y, WEIGHT, label_smoothing=0.1),
    "clamped": lambda z, y: F.cross_entropy(z.clamp(-9, 9), y, WEIGHT, label_smoothing=0.1),
    "retained": with_retained_gradient,
    "tiled": lambda z, y: Tiled.apply(z),
    "in half precision": lambda z, y: F.cross_entropy(z.bfloat16().float(), y),
}


@pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
@pytest.mark.parametrize("option", ["memory_budget", "activation_budget"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_minimum_works_in_a_fresh_run(loss, option):
    def train(budget):
        model, x = Classifier(LOSSES[loss]), torch.randn(256, 64)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        static = 2 * sum(p.nbytes for p in model.parameters()) * (option == "memory_budget")
        with attach(model, **{option: budget}):
            return [static + allocator_peak(lambda: model(x).backward()) for _ in range(4)]

    with pytest.raises(BudgetError) as refusal:
        train(2 * MIB)
    minimum = refusal.value.minimum_bytes
    assert 0.9 * minimum < max(train(minimum)) <= minimum


@pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
def test_an_earlier_forward_gives_up_its_logits_and_gets_them_back():
    model, batch = GPT(width=32, vocabulary=8000, fused=True, dropout=0), tokens(4, 128)
    plain = Measured(model, lambda: model(batch, batch) + model(batch, batch))
    with attach(model, activation_budget=1.4 * 512 * 8000 * 4):
        for _ in range(3):
            step = Measured(model, lambda: model(batch, batch) + model(batch, batch))
            assert step.equals(plain) and step.peak < 1.4 * 512 * 8000 * 4


@pytest.mark.parametrize("taken_by", ["a tensor", "an array"])
def test_the_devices_limit_follows_what_the_process_takes(taken_by, monkeypatch):
    model, batch, taken = GPT(8, 128, fused=True, dropout=0.0), tokens(4, 256), []
    monkeypatch.setattr(limits, "_READING_SPACING", 0)
    monkeypatch.setattr(
        Cpu, "memory", lambda _: Memory(100 * MIB, 100 * MIB - sum(t.nbytes for t in taken))
    )
    with attach(model, max_rho=0):
        before = [Measured(model, lambda: model(batch, batch)).peak for _ in range(2)][-1]
        taken.append(np.empty(64 * MIB, np.uint8))
        if taken_by == "a tensor":
            taken[0] = torch.empty(64 * MIB, dtype=torch.uint8)
        assert Measured(model, lambda: model(batch, batch)).peak < 36 * MIB < before


def test_a_thread_that_holds_a_tensor_is_planned_around():
    run, held = Run(), []
    thread = threading.Thread(target=lambda: held.append(torch.ones(MIB)))
    with attach(run.model, memory_budget=BUDGET, cost="flops") as handle:
        before = [run.measure(Iteration(), handle) for _ in range(2)][-1]
        thread.start()
        thread.join()
        assert run.measure(Iteration(), handle) + 4 * MIB <= BUDGET < before + 4 * MIB


def test_work_after_the_last_step_is_warned_of_too():
    run = Run()
    handle = attach(run.model, memory_budget=BUDGET)
    run.iterate(Iteration(), handle)
    torch.ones(4 * MIB)
    with pytest.warns(RecomputeWarning, match="after the last step"):
        handle.remove()


@pytest.mark.parametrize("grows", [False, True])
def test_tensors_that_leave_no_room_are_warned_of_and_refused_if_they_stay(grows):
    model, batch, held = GPT(layers=2), tokens(), []
    with attach(model, memory_budget="4MiB"):
        for _ in range(2):
            model(batch, batch).backward()
        for _ in range(1 + 2 * grows):
            held.append(torch.zeros(4 * MIB, dtype=torch.uint8))
            with pytest.warns(RecomputeWarning) as caught:
                model(batch, batch).backward()
            assert any("MiB more than at the step before" in str(each.message) for each in caught)
        with pytest.raises(BudgetError) as refusal:
            model(batch, batch).backward()
    assert refusal.value.minimum_bytes > len(held) * 4 * MIB
