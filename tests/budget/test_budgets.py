"""Budgets hold against the allocator, or are refused with one that does."""

import pickle
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from engines import assert_ran, attach
from marks import slow
from support import GPT, MIB, Measured, checkpointed, count_in_step, tokens

from benchmarks.memory import allocator_peak
from benchmarks.workloads import MAIN, build
from recomp_plugin import BudgetError, RecomputeWarning

pytestmark = pytest.mark.usefixtures("engine")


def sweep(model, layers, loss, shares, most_over=1.05):
    plain = Measured(model, loss)
    with checkpointed(layers):
        lowest = 1.1 * Measured(model, loss).peak
    used = []
    for share in shares:
        budget = int(lowest + share * (plain.peak - lowest))
        with attach(model, activation_budget=budget) as handle:
            for _ in range(2):
                step = Measured(model, loss)
                assert step.peak <= budget
                assert step.equals(plain)
            assert step.peak <= handle.plan.activation_peak_bytes <= most_over * step.peak
            if share < 1:
                assert_ran(handle.plan)
        used.append(step.peak / budget)
    assert statistics.median(used) >= 0.9


@pytest.mark.parametrize("fused", [False, True])
def test_every_budget_holds(fused):
    model, batch = GPT(fused=fused, dropout=0.0 if fused else 0.1), tokens()
    sweep(model, model.blocks, lambda: model(batch, batch), (0, 0.1, 0.3, 0.5, 0.8, 1))


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("engine", ["native"], indirect=True)
def test_every_budget_holds_on_the_main_workloads(name):
    workload = build(name)
    sweep(workload.model, workload.layers, workload.loss, (0, 0.05, 0.15, 0.3, 0.5, 0.75, 1))


@pytest.mark.parametrize(
    "head",
    [
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        lambda logits, labels: F.cross_entropy(
            logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        ),
        lambda logits, labels: (
            (logits.logsumexp(-1) ** 2).mean() + (logits.tanh() * 2).pow(2).mean()
        ),
    ],
)
def test_a_loss_outside_the_model_counts(head):
    model, batch = GPT(vocabulary=1500), tokens()
    sweep(model, model.blocks, lambda: head(model(batch), batch), (0, 0.5))


def test_outstanding_forwards_share_one_budget():
    model, first, second = GPT(), tokens(), tokens(2, 64)
    sweep(model, model.blocks, lambda: model(first, first) + model(second, second), (0, 0.5))


@pytest.mark.slow
def test_outstanding_forwards_of_changing_size_share_one_budget():
    model, largest = GPT(), tokens()
    budget = int(0.8 * Measured(model, lambda: model(largest, largest)).peak)
    with attach(model, activation_budget=budget):
        for lengths in [(80, 20), (72, 24), (72, 96), (80, 96), (96, 30), (96, 96), (96, 96)]:
            batches = [tokens(2, length) for length in lengths]
            step = Measured(model, lambda batches=batches: sum(model(b, b) for b in batches))
            assert step.peak <= budget


def test_outstanding_forwards_with_a_backward_each():
    model, short, long = GPT(), tokens(2, 64), tokens()

    def loss():
        first, second = model(short, short), model(long, long)
        first.backward()
        return second

    budget = int(0.6 * Measured(model, loss).peak)
    with attach(model, activation_budget=budget):
        assert max(Measured(model, loss).peak for _ in range(3)) <= budget


def test_a_forward_that_is_never_used_does_not_shape_the_plan():
    model, batch = GPT(), tokens()
    budget = int(0.6 * Measured(model, lambda: model(batch, batch)).peak)
    with attach(model, activation_budget=budget):
        unused = model(batch, batch)
        peaks = [Measured(model, lambda: model(batch, batch)).peak for _ in range(5)]
    assert unused.requires_grad
    assert 0.9 * budget <= peaks[-1] <= max(peaks) <= budget


def test_backward_inside_a_step_block():
    model, batch = GPT(), tokens()
    with attach(model) as handle:

        def step():
            with handle.step():
                F.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()

        step()
        assert handle.plan.activation_peak_bytes == pytest.approx(allocator_peak(step), rel=0.02)


def test_a_budget_that_plain_training_fits_recomputes_nothing():
    model, batch = GPT(), tokens()
    plain = Measured(model, lambda: model(batch, batch))
    operators = count_in_step(lambda: model(batch, batch), "")
    with attach(model, activation_budget=int(1.01 * plain.peak)):
        model(batch, batch).backward()
        assert count_in_step(lambda: model(batch, batch), "") == operators


def test_fused_attention_is_the_last_resort():
    model, batch = GPT(fused=True, dropout=0.0, layers=6), tokens()
    with attach(model, policy="full"):
        lowest = Measured(model, lambda: model(batch, batch)).peak
    replays = []
    for factor in (1.02, 1.35):
        with attach(model, activation_budget=int(factor * lowest), cost="flops"):
            model(batch, batch).backward()
            replays.append(count_in_step(lambda: model(batch, batch), "flash") - 6)
    assert replays[0] > 0
    assert replays[1] == 0


def test_flops_give_the_same_plan_on_every_run():
    model, batch, plans = GPT(), tokens(), []
    for _ in range(2):
        with attach(model, activation_budget="4MB", cost="flops") as handle:
            model(batch, batch).backward()
            plans.append(handle.plan.to_dict())
    assert plans[0] == plans[1]
    assert plans[0]["freed_bytes"] > 0


def train(accumulate=1, optimizer_class=torch.optim.AdamW, width=64, late=False, **options):
    """The peak of a whole run, from before the weights exist. ``late`` clears as Lightning does."""
    handles = []

    def run():
        model, batch = GPT(width=width), tokens()
        optimizer = optimizer_class(model.parameters(), lr=1e-3)
        if options:
            handles.append(attach(model, optimizer=optimizer, **options))
        for step in range(3 * accumulate):
            logits = model(batch)
            if late and step % accumulate == 0:
                optimizer.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), batch.flatten()).backward()
            if (step + 1) % accumulate == 0:
                optimizer.step()
                if not late:
                    optimizer.zero_grad()

    return allocator_peak(run), handles


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("late", [False, True])
def test_memory_budget_holds_over_whole_steps(accumulate, late):
    plain, full = (
        train(accumulate, late=late, **options)[0] for options in ({}, {"policy": "full"})
    )
    for share in (0, 0.5):
        budget = int(1.1 * full + share * (plain - 1.1 * full))
        peak, (handle,) = train(accumulate, late=late, memory_budget=budget)
        assert 0.9 * budget <= peak <= budget
        assert handle.metrics["recompute/predicted_peak_mib"] * MIB == pytest.approx(peak, rel=0.05)
        assert handle.metrics["recompute/budget_mib"] * MIB == budget


@pytest.mark.parametrize(
    ("option", "too_low"), [("activation_budget", "100kB"), ("memory_budget", "4MB")]
)
@pytest.mark.parametrize("policy", ["selective", *slow("attention", "sqrt")])
def test_the_minimum_works_and_is_tight(option, too_low, policy):
    with pytest.raises(BudgetError) as refusal:
        train(2, policy=policy, cost="flops", **{option: too_low})
    error = pickle.loads(pickle.dumps(refusal.value))
    for word in ("weights", "gradients", "optimizer", "activations", "loss head", option):
        assert word in str(error)
    assert str(error.minimum_bytes) in str(error)
    peak, _ = train(2, policy=policy, cost="flops", **{option: error.minimum_bytes})
    if option == "activation_budget":
        model, batch = GPT(), tokens()

        def loss():
            return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())

        with attach(model, policy=policy, cost="flops", activation_budget=error.minimum_bytes):
            peak = max(Measured(model, loss).peak for _ in range(3))
    assert 0.95 * error.minimum_bytes <= peak <= error.minimum_bytes
    # The minimum allows for a learning step among held gradients, which a searched plan can beat.
    share = 0.91 if (policy, option) == ("selective", "memory_budget") else 0.93
    with pytest.raises(BudgetError):
        train(2, policy=policy, cost="flops", **{option: int(share * error.minimum_bytes)})


@pytest.mark.parametrize("name", ["SGD", "Adam", *slow("RMSprop", "Adagrad", "RAdam", "Adafactor")])
def test_optimizer_state_counts_before_it_exists(name):
    settings = {"optimizer_class": getattr(torch.optim, name), "width": 256}
    with pytest.raises(BudgetError, match="Recomputation cannot help") as refusal:
        train(memory_budget="1MB", **settings)
    assert refusal.value.lower_bound
    static = refusal.value.minimum_bytes
    with pytest.raises(BudgetError) as refusal:
        train(memory_budget=static, **settings)
    assert not refusal.value.lower_bound
    assert (
        train(memory_budget=refusal.value.minimum_bytes, **settings)[0]
        <= refusal.value.minimum_bytes
    )


def test_a_refusal_comes_before_the_optimizer_step_and_training_can_go_on():
    model, short, long = GPT(), tokens(2, 32), tokens(2, 192)
    plain = Measured(model, lambda: model(short, short))
    with attach(model, activation_budget="1.5MB"):
        model(short, short).backward()
        for _ in range(2):
            with pytest.raises(BudgetError):
                model(long, long).backward()
        step = Measured(model, lambda: model(short, short))
    assert step.equals(plain)
    assert step.peak <= 1.5e6 < plain.peak


def test_anchor_drift_warns():
    model, batch = GPT(), tokens()
    with attach(model, policy="attention"):
        for _ in range(2):
            model(batch, batch).backward()
        for block in model.blocks:
            block.attend = lambda q, k, v: (
                (q.repeat(1, 1, 1, 8) @ k.repeat(1, 1, 1, 8).mT).softmax(-1) @ v
            )
        with pytest.warns(RecomputeWarning, match="'blocks.0' runs other operators"):
            for _ in range(3):
                model(batch, batch).backward()


LIMITED = """
import resource, sys, psutil, torch
from support import GPT, tokens
import lightning.pytorch as pl
from recomp_plugin import SelectiveRecompute

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.gpt = GPT(layers=12, width=32, heads=8, dropout=0.0)
    def training_step(self, batch):
        return self.gpt(batch, batch)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

def fit(length, *callbacks):
    trainer = pl.Trainer(max_steps=2, accelerator="cpu", callbacks=list(callbacks), logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(tokens(2, length)))

fit(8)
limit = psutil.Process().memory_info().vms + 350 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
fit(1100, SelectiveRecompute(engine=sys.argv[1]))
print("finished with the callback", flush=True)
fit(1100)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_a_run_that_dies_under_a_limit_finishes_with_the_callback(engine):
    tests = Path(__file__).parents[1]
    script = f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}\n{LIMITED}"
    run = subprocess.run([sys.executable, "-c", script, engine], capture_output=True, text=True)
    assert "finished with the callback" in run.stdout, run.stderr
    assert "can't allocate memory" in run.stderr
