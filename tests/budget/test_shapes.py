"""Each batch gets a plan for its own size."""

import gc
import random
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from engines import attach
from marks import slow
from support import GPT, Measured, count_in_step, tokens

from benchmarks.families import build_family
from recomp_plugin import BudgetError
from recomp_plugin.tracing.tracer import Tracer

pytestmark = pytest.mark.usefixtures("engine")


def is_learning(handle):
    """A learning step runs leaner than the plan that it arrives at."""
    return handle.metrics["recompute/kept_mib"] * 2**20 != handle.plan.to_dict()["kept_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_one_budget_holds_over_random_shapes(fused):
    reference, model = (
        GPT(layers=3, width=32, fused=fused, dropout=0.1 * (not fused)) for _ in range(2)
    )
    largest = tokens(6, 120)
    budget = int(0.5 * Measured(reference, lambda: reference(largest, largest)).peak)
    draw, learning, roomy = random.Random(0), 0, 0
    with attach(model, activation_budget=budget, cost="flops") as handle:
        for index in range(60):
            batch = tokens(draw.randint(1, 6), draw.randint(12, 120))
            plain = Measured(reference, lambda batch=batch: reference(batch, batch))
            step = Measured(model, lambda batch=batch: model(batch, batch))
            assert step.peak <= budget
            assert step.equals(plain)
            if index >= 20:
                learning += is_learning(handle)
                assert handle.plan.activation_peak_bytes == pytest.approx(step.peak, rel=0.1)
                if plain.peak < 0.9 * budget:
                    roomy += 1
                    assert handle.metrics["recompute/freed_mib"] == 0
                    assert handle.metrics["recompute/overhead_flops_pct"] == 0
                    # A shape's first step may be traced, which takes the loss in blocks.
                    again = Measured(model, lambda batch=batch: model(batch, batch))
                    assert again.peak >= plain.peak
    assert learning < 4
    assert roomy > 10


@pytest.mark.parametrize("fused", [False, True])
def test_changing_lengths_take_few_traced_steps(fused, monkeypatch):
    traces, finish = [], Tracer.finish
    monkeypatch.setattr(Tracer, "finish", lambda self: traces.append(1) or finish(self))
    model, largest = GPT(layers=3, fused=fused), tokens(2, 160)
    budget = int(0.6 * Measured(model, lambda: model(largest, largest)).peak)
    with attach(model, activation_budget=budget, cost="flops"):
        for length in [160, *random.Random(0).choices(range(24, 160), k=12)]:
            batch = tokens(2, length)
            assert Measured(model, lambda batch=batch: model(batch, batch)).peak <= budget
    assert len(traces) <= 3


def test_a_short_batch_recomputes_nothing_and_a_sudden_long_one_fits():
    model, usual, short, long = GPT(), tokens(2, 96), tokens(2, 24), tokens(2, 128)
    matmuls = count_in_step(lambda: model(short, short), "mm")
    budget = int(0.6 * Measured(model, lambda: model(usual, usual)).peak)
    with attach(model, activation_budget=budget):
        model(usual, usual).backward()
        assert count_in_step(lambda: model(short, short), "mm") == matmuls
        for _ in range(2):
            assert Measured(model, lambda: model(long, long)).peak <= budget


@pytest.mark.parametrize("family", ["Llama", *slow("T5", "Mixtral, looped")])
def test_padding_and_routing_change_the_tape_but_not_the_promise(family):
    reference, workload = build_family(family), build_family(family)
    budget = int(0.6 * Measured(reference.model, reference.loss).peak)
    draw = random.Random(1)
    with attach(workload.model, activation_budget=budget):
        for _ in range(16):
            length = draw.choice([96, 96, draw.randint(10, 96)])
            ids = torch.randint(3, 128, (2, length))
            mask = torch.arange(length) < torch.tensor([[length], [draw.choice([length, 7])]])
            labels = ids[:, : draw.randint(8, 80)].contiguous() if family == "T5" else ids
            batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
            workload.batch = reference.batch = batch
            step = Measured(workload.model, workload.loss)
            assert step.peak <= budget
            assert step.equals(Measured(reference.model, reference.loss))


@pytest.mark.slow
def test_bookkeeping_stays_flat_over_ever_new_shapes():
    model = GPT(layers=2, width=8, heads=1, dropout=0.0)
    shapes = [(batch, length) for batch in range(2, 12) for length in range(8, 58)]
    random.Random(0).shuffle(shapes)

    def held_after(some):
        for shape in some:
            batch = tokens(*shape)
            model(batch, batch).backward()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with attach(model, activation_budget="900kB"):
        held_after(shapes[:340])
        tracemalloc.start()
        try:
            earlier, later = held_after(shapes[340:420]), held_after(shapes[420:])
        finally:
            tracemalloc.stop()
    assert later - earlier < 100_000


def test_padded_batches_of_new_sizes_stay_on_their_plan():
    workload, draw = build_family("Llama"), random.Random(2)
    budget = int(0.7 * Measured(workload.model, workload.loss).peak)
    with attach(workload.model, activation_budget=budget) as handle:
        for index in range(20):
            length = draw.randint(10, 96 if index < 8 else 40)
            ids, mask = tokens(2, length), torch.arange(length) < torch.tensor([[length], [7]])
            workload.batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids}
            assert Measured(workload.model, workload.loss).peak <= budget
            assert index < 8 or handle.metrics["recompute/overhead_flops_pct"] == 0


def test_a_loss_head_that_picks_more_rows_than_before_still_fits():
    model, batch = GPT(), tokens()
    head = torch.nn.Linear(64, 1500)

    def loss(count):
        picked = (torch.arange(96) < count).expand(2, -1)
        return F.cross_entropy(head(model(batch)[picked]), batch[picked])

    budget = int(0.9 * Measured(model, lambda: loss(10)).peak)
    with attach(model, activation_budget=budget) as handle:
        for count in (10, 10, 90, 10, 96):
            assert Measured(model, handle.step()(lambda count=count: loss(count))).peak <= budget


def test_a_second_forward_that_jumps_within_one_step_block_still_fits():
    model, first, longest = GPT(), tokens(2, 64), tokens(2, 110)
    with attach(model, activation_budget="1MB") as handle, pytest.raises(BudgetError) as refusal:
        handle.step()(lambda: model(first, first) + model(longest, longest))().backward()
    budget = refusal.value.minimum_bytes
    with attach(model, activation_budget=budget, cost="flops") as handle:
        for length in (20, 16, 20, 110):
            second = tokens(2, length)
            loss = handle.step()(lambda second=second: model(first, first) + model(second, second))
            assert Measured(model, loss).peak <= budget
