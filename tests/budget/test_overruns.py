"""Steps that hold more than their shapes show: a budget holds, or it is said that it did not."""

import gc
import threading
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engines import attach
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from marks import slow
from support import GPT, MIB, Measured, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, RecomputeWarning

pytestmark = pytest.mark.usefixtures("engine")
ROWS = 2048


class Course(NamedTuple):
    """All that a step does which the shape of its input does not show."""

    rows: int = ROWS
    depth: int = 6
    # Rows of a forward without gradients, between the loss and backward.
    targets: int = 0
    backward: str = "once"
    # Bytes that are held from the last layer to the end of backward, made by no operator.
    hidden: int = 0


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x, rows):
        picked = torch.arange(len(x)) < rows
        return x.index_put((picked,), self.mlp(x[picked]), accumulate=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Routed() for _ in range(6))
        self.x = torch.randn(2 * ROWS, 64)

    def forward(self, x, rows, depth):
        for layer in self.layers[:depth]:
            x = layer(x, rows)
        return x

    def loss(self, course):
        x = self.x[:ROWS].requires_grad_()
        loss = self(x, course.rows, course.depth).square().mean()
        if course.targets:
            with torch.no_grad():
                loss += self(self.x[: course.targets], course.targets, 2).mean()
        if course.hidden:
            held = [torch.empty(0).untyped_storage().resize_(course.hidden)]
            x.register_hook(lambda _: held.clear())
        if course.backward == "with a penalty":
            return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        if course.backward == "twice":
            loss.backward(retain_graph=True)
        return loss


class Step(NamedTuple):
    peak: int
    warnings: list
    metrics: dict


def run(courses, budget):
    """Each step until a refusal, and that refusal. Every step is compared with a plain one."""
    model, steps = Net(), []
    plain = {each: Measured(model, lambda c=each: model.loss(c)) for each in set(courses)}
    with attach(model, activation_budget=budget, cost="flops") as handle:
        for course in courses:
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always", RecomputeWarning)
                try:
                    step = Measured(model, lambda c=course: model.loss(c))
                except BudgetError as error:
                    return steps, error
            assert step.equals(plain[course])
            steps.append(Step(step.peak, [str(each.message) for each in said], handle.metrics))
    return steps, None


def test_layers_go_lean_as_soon_as_a_mask_picks_more_rows():
    few, many = Course(rows=400), Course()
    steps, refusal = run([few, few, many, few, few, many, many, many], 17 * MIB)
    assert refusal is None
    assert max(step.peak for step in steps) <= 17 * MIB
    assert not any(step.warnings for step in steps)
    assert steps[1].metrics["recompute/freed_mib"] == 0
    assert steps[-1].peak > 0.8 * 17 * MIB


# Libraries that convert a model often write the table of children themselves.
@pytest.mark.parametrize("replace", [setattr, lambda m, name, new: m._modules.update({name: new})])
def test_a_model_is_learnt_again_once_its_parts_have_been_replaced(replace):
    model = Net()

    def peak():
        return Measured(model, lambda: model.loss(Course())).peak

    with attach(model, activation_budget=22 * MIB, cost="flops") as handle:
        assert [peak() for _ in range(2)][-1] > 19 * MIB
        for layer in model.layers:
            replace(layer.mlp, "0", nn.Linear(64, 384))
            replace(layer.mlp, "2", nn.Linear(384, 64))
        first, second = peak(), peak()
    assert first < 0.8 * second <= second <= handle.plan.activation_peak_bytes <= 22 * MIB


@pytest.mark.parametrize("course", [Course(targets=2 * ROWS), Course(hidden=6 * MIB)], ids=str)
def test_what_every_step_holds_out_of_sight_is_planned_for(course):
    steps, refusal = run([course] * 5, 22 * MIB)
    assert refusal is None
    assert 0.8 * 22 * MIB < steps[-1].peak <= max(step.peak for step in steps) <= 22 * MIB
    assert not any(step.warnings for step in steps)


CAUSES = {
    "a deeper exit": (Course(depth=3), Course(), 17),
    "a pass without gradients": (Course(), Course(targets=2 * ROWS), 22),
    "a second backward": (Course(), Course(backward="twice"), 22),
    "memory that no operator shows": (Course(), Course(hidden=6 * MIB), 22),
}


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("period", [3, *slow(1)])
def test_a_new_cause_exceeds_the_budget_once_and_says_so(cause, period):
    usual, unusual, mib = CAUSES[cause]
    steps, refusal = run([usual] * 2 + [unusual, *[usual] * (period - 1)] * 4, mib * MIB)
    assert refusal is None
    assert [i for i, step in enumerate(steps) if step.peak > mib * MIB] == [2]
    assert [i for i, step in enumerate(steps) if step.warnings] == [2]
    assert f"over the activation_budget of {mib}.0 MiB" in steps[2].warnings[0]
    # Plans do not stay at the leanest once the cause is known.
    assert steps[-1].metrics["recompute/kept_mib"] > steps[0].metrics["recompute/kept_mib"]


@pytest.mark.parametrize("period", [1, 3])
def test_a_cause_that_no_plan_fits_is_refused_when_it_comes_again(period):
    cycle = [Course(backward="with a penalty"), *[Course()] * (period - 1)]
    steps, refusal = run([Course()] * 2 + cycle * 3, 16 * MIB)
    assert [i for i, step in enumerate(steps) if step.warnings] == [2]
    assert len(steps) == 2 + period
    again, second_refusal = run(cycle[:1] * 3, refusal.minimum_bytes)
    assert second_refusal is None
    assert 0.85 * refusal.minimum_bytes < max(step.peak for step in again) <= refusal.minimum_bytes


def peaks_and_warnings(model, step, count, **options):
    with (
        attach(model, cost="flops", **options) as handle,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always", RecomputeWarning)
        peaks = [allocator_peak(lambda index=index: step(index)) for index in range(count)]
    return peaks, len(said), handle


def warm(model):
    Measured(model, lambda: model.loss(Course()))
    return model


def test_a_teacher_that_is_not_attached_is_planned_for():
    model, teacher = warm(Net()), nn.Sequential(nn.Linear(64, 640), nn.GELU(), nn.Linear(640, 64))

    def step(_):
        output = model(model.x[:ROWS], ROWS, 6)
        with torch.no_grad():
            target = teacher(model.x[:ROWS])
        F.mse_loss(output, target).backward()

    peaks, said, _ = peaks_and_warnings(model, step, 4, activation_budget=22 * MIB)
    assert 0.8 * 22 * MIB < peaks[-1] <= max(peaks) <= 22 * MIB
    assert not said


def test_a_skipped_batch_exceeds_the_budget_once_and_plans_come_back():
    model, losses = warm(Net()), []

    def step(index):
        if index in (2, 20):
            losses[:] = [model.loss(Course())]
        losses[:] = [model.loss(Course())]
        losses.pop().backward()

    peaks, said, _ = peaks_and_warnings(model, step, 26, activation_budget=28 * MIB)
    assert [index for index, peak in enumerate(peaks) if peak > 28 * MIB] == [2]
    assert said == 1
    assert peaks[-1] > 1.5 * peaks[0]


def test_a_gradient_that_weighs_the_loss_belongs_to_the_step():
    model = warm(Net())

    def step(_):
        loss = model.loss(Course())
        last = model.layers[-1].mlp[2].weight
        (loss / torch.autograd.grad(loss, last, retain_graph=True)[0].norm()).backward()

    peaks, said, handle = peaks_and_warnings(model, step, 3, activation_budget=22 * MIB)
    assert max(peaks) <= 22 * MIB and not said
    assert handle.plan.activation_peak_bytes == pytest.approx(peaks[-1], rel=0.05)


def test_another_threads_arrays_are_not_taken_for_tensors():
    model, stop = warm(Net()), threading.Event()

    def prefetch():
        while not stop.wait(0.005):
            batch = np.random.default_rng(0).random(3 * MIB, np.float32)
            stop.wait(0.02)
            del batch

    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        peaks, said, _ = peaks_and_warnings(
            model, lambda _: model.loss(Course()).backward(), 8, activation_budget=20 * MIB
        )
    finally:
        stop.set()
        thread.join()
    assert 0.8 * 20 * MIB < peaks[-1] <= max(peaks) <= 20 * MIB
    assert not said


def test_memory_that_outlasts_the_step_counts_too():
    model, batch, ballast = GPT(width=128), tokens(4, 128), []
    model.head.register_forward_hook(lambda *_: ballast.append(torch.ones(size)))

    def loss():
        value = model(batch, batch)
        held = ballast.pop()
        value.register_hook(lambda _, held=held: None)
        return value

    size, budget = 1, 30 * MIB
    with attach(model, activation_budget=budget):
        for _ in range(2):
            assert Measured(model, loss).peak <= budget
        size = 2 * MIB
        with pytest.warns(RecomputeWarning, match="tightened") as warned:
            peaks = [Measured(model, loss).peak for _ in range(6)]
    assert len(warned) == 1
    assert peaks[0] > budget >= max(peaks[1:])
    assert peaks[-1] > 0.85 * budget


@pytest.mark.slow
def test_what_a_compiled_helper_allocates_is_counted():
    model, helper = Net(), torch.compile(lambda h: F.gelu(h) * h.sigmoid())
    for layer in model.layers:
        layer.mlp[1].forward = helper
    Measured(model, lambda: model.loss(Course()))
    with attach(model, policy="full") as handle:
        for _ in range(3):
            peak = Measured(model, lambda: model.loss(Course())).peak
            assert peak <= handle.plan.activation_peak_bytes <= 1.05 * peak


def chunked(hidden, head):
    parts = (
        checkpoint(lambda h: head(h).logsumexp(-1).sum(), h, use_reentrant=False) for h in hidden
    )
    return sum(parts)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [None, "60MB"])
@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("loss", ["inside", "outside", "in checkpointed chunks"])
def test_the_logged_peak_is_the_allocators(loss, clears, budget):
    model, batch = GPT(width=128, vocabulary=4000), tokens(4, 128)
    head = model.head
    if loss == "in checkpointed chunks":
        model.head, model.real_head = nn.Identity(), head

    def step():
        if loss == "inside":
            value = model(batch, batch)
        elif loss == "outside":
            value = F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
        else:
            value = chunked(model(batch).chunk(2), head)
        value.backward()

    step()
    weights = sum(p.nbytes for p in model.parameters())
    with attach(model, activation_budget=budget) as handle:
        for _ in range(3):
            model.zero_grad(set_to_none=clears)
            peak = allocator_peak(step) + weights * (1 if clears else 2)
            assert handle.metrics["recompute/peak_mib"] * MIB == pytest.approx(peak, rel=0.01)


COURSES = st.builds(
    Course,
    rows=st.sampled_from([256, 1024, ROWS]),
    depth=st.sampled_from([2, 4, 6]),
    targets=st.sampled_from([0, 0, 2 * ROWS]),
    backward=st.sampled_from(["once", "once", "twice", "with a penalty"]),
    hidden=st.sampled_from([0, 0, 4 * MIB]),
)


@pytest.mark.slow
@settings(
    max_examples=12,
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(COURSES, min_size=2, max_size=3, unique=True),
    st.lists(st.integers(0, 2), min_size=8, max_size=8),
    st.sampled_from([14, 20, 28]),
)
def test_no_program_exceeds_its_budget_in_silence_or_twice_for_one_cause(kinds, order, mib):
    gc.collect()
    courses = [kinds[0], *(kinds[index % len(kinds)] for index in order)]
    steps, _ = run(courses, mib * MIB)
    passed = []
    for course, step in zip(courses, steps, strict=False):
        if step.warnings:
            assert step.peak > mib * MIB
            passed.append(course)
        else:
            assert step.peak <= mib * MIB
    assert len(passed) == len(set(passed))


_LOADED = []


@torch.library.custom_op("overruns::while_a_loader_lets_go", mutates_args=())
def while_a_loader_lets_go(x: torch.Tensor) -> torch.Tensor:
    thread = threading.Thread(target=_LOADED.clear)
    thread.start()
    thread.join()
    return x.clone()


def test_what_another_thread_frees_during_an_operator_is_not_its_workspace():
    zero = torch.zeros(())

    def planned_peak(size):
        model, batch = GPT(layers=2, width=32, dropout=0), tokens()
        model.head.register_forward_hook(lambda *given: given[2] + while_a_loader_lets_go(zero))
        with attach(model, policy="full") as handle:
            _LOADED.append(torch.empty(size, dtype=torch.uint8))
            model(batch, batch).backward()
            return handle.plan.activation_peak_bytes

    assert planned_peak(8 * MIB) <= planned_peak(1)
