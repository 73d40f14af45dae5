"""Budgets on a GPU, against its allocator. Tensors are large beside the allocator's blocks."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from cuda_kit import ON_A_GPU, gpt, needs_the_simulator, run_fresh
from engines import attach
from prices import fix_a_fast_host
from support import GPT, MIB, Measured, checkpointed, tokens

from benchmarks.budgets import sweep, worst_step_up
from benchmarks.memory import allocator_peak
from benchmarks.peers import EAGER
from benchmarks.workloads import build
from recomp_plugin import RecomputeWarning

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("engine", "real_sizes")]


def setup(dtype=None, vocabulary=512, **settings):
    return gpt((8, 1024), dtype, layers=6, width=512, heads=8, vocabulary=vocabulary, **settings)


@pytest.mark.parametrize("fused", [False, True])
def test_every_budget_holds(fused):
    model, loss, plain = setup(torch.bfloat16, fused=fused)
    with checkpointed(model.blocks):
        least = 1.1 * Measured(model, loss).peak
    for share in (0, 0.3, 0.7):
        budget = int(least + share * (plain.peak - least))
        with attach(model, activation_budget=budget) as handle:
            steps = [Measured(model, loss) for _ in range(3)]
            assert all(step.peak <= budget for step in steps)
            assert handle.plan.activation_peak_bytes == pytest.approx(steps[-1].peak, rel=0.05)


@pytest.mark.parametrize("name", ["bert-base", "vit-large", "gpt2-medium", "resnet50-224"])
@pytest.mark.parametrize("peer", ["full", "sac-matmul"])
def test_a_peers_peak_is_never_refused(name, peer):
    torch.use_deterministic_algorithms(False)
    workload = build(name, layers=4, device="cuda")
    workload.zero_gradients()
    theirs = workload.twin()
    EAGER[peer](theirs)
    budget = int(1.02 * [allocator_peak(theirs.step, "cuda") for _ in range(2)][-1])
    with attach(workload.model, activation_budget=budget):
        assert all(allocator_peak(workload.step, "cuda") <= budget for _ in range(3))


@needs_the_simulator("time the device apart from the host")
@pytest.mark.parametrize("offload", [None, "host"])
def test_a_larger_budget_is_never_slower(offload, monkeypatch):
    fix_a_fast_host(monkeypatch.setattr)
    torch.use_deterministic_algorithms(False)
    workload = build("llama-1b", layers=10, device="cuda")
    rows = list(sweep(workload, 6, offload))
    assert len(rows) == 6 and all(row.peak <= row.budget for row in rows)
    assert worst_step_up(rows) <= 0.02 < rows[0].seconds / rows[-1].seconds - 1


def test_the_loss_head_goes_below_full_checkpointing():
    model, loss, _ = setup(vocabulary=50_257, fused=True)
    with checkpointed(model.blocks):
        budget = int(0.75 * Measured(model, loss).peak)
    with attach(model, activation_budget=budget):
        assert all(Measured(model, loss).peak <= budget for _ in range(2))


def test_logits_that_are_never_made():
    model, loss, plain = setup(vocabulary=128_256, fused=True)
    with attach(model, activation_budget=int(0.2 * plain.peak), exact=False):
        assert all(Measured(model, loss).peak <= 0.2 * plain.peak for _ in range(2))


def test_offload_goes_below_full_checkpointing():
    model, loss, _ = gpt((16, 1024), layers=64, width=256, heads=4, fused=True)
    with checkpointed(model.blocks):
        full = Measured(model, loss)
    with attach(model, activation_budget=int(0.5 * full.peak), offload="host") as handle:
        assert all(Measured(model, loss).peak <= 0.5 * full.peak for _ in range(3))
    assert handle.metrics["recompute/offloaded_mib"] > full.peak / MIB / 2


def test_offload_takes_tensors_that_need_several_layers_to_leave():
    """No tensor of this model crosses the link within one layer's forward."""
    torch.use_deterministic_algorithms(False)
    workload, flops = build("vit-large", layers=12, device="cuda"), []
    workload.zero_gradients()
    budget = [allocator_peak(workload.step, "cuda") for _ in range(2)][-1] // 4
    for offload in (None, "host"):
        with attach(
            workload.model, activation_budget=budget, offload=offload, cost="flops"
        ) as handle:
            assert all(allocator_peak(workload.step, "cuda") <= budget for _ in range(3))
        flops.append(handle.plan.to_dict()["replayed_flops"])
    trips = list(itertools.chain(*handle.plan.prediction.offloads))
    assert max(trip.leaves for trip in trips) > 1 and flops[1] < flops[0]
    assert handle.metrics["recompute/offloaded_mib"] > 400


def test_planned_steps_never_wait_for_the_device():
    model, loss, _ = setup(torch.bfloat16)
    with attach(model) as handle:
        loss().backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                loss().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert handle.metrics["recompute/step_ms"] > 0
        assert handle.metrics["recompute/overhead_time_pct"] > 0


def test_the_users_high_water_mark_is_read_and_never_reset():
    model, loss, _ = setup()
    with attach(model) as handle:
        Measured(model, loss)
        torch.cuda.reset_peak_memory_stats()
        loss().backward()
        assert handle.metrics["recompute/peak_mib"] * MIB == torch.cuda.max_memory_allocated()
        torch.empty(torch.cuda.max_memory_allocated(), dtype=torch.uint8, device="cuda")
        mark = torch.cuda.max_memory_allocated()
        loss().backward()
        assert torch.cuda.max_memory_allocated() == mark


def whole_steps(model, batch, optimizer, handle):
    """The predicted and the real peak of the last of four updates, whose logits are held."""
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        with handle.step():
            logits = model(batch)
            loss = F.cross_entropy(logits.flatten(0, 1), batch.flatten())
        loss.backward()
        real = torch.cuda.max_memory_allocated()
        optimizer.step()
        optimizer.zero_grad()
    return handle.metrics["recompute/predicted_peak_mib"] * MIB, real


@pytest.mark.parametrize(
    ("size", "shape", "has_state"),
    [
        pytest.param((4, 256, 4, 32000), (8, 512), False, id="held logits"),
        pytest.param((6, 1024, 4, 64), (2, 128), True, id="state from before attach"),
        pytest.param((12, 600, 4, 64), (2, 256), False, id="many mid-sized tensors"),
    ],
)
def test_every_tensor_counts_once(size, shape, has_state):
    model, batch = GPT(*size, 0.0, True).cuda(), tokens(*shape, size[-1]).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if has_state:
        model(batch, batch).backward()
        optimizer.step()
    with attach(model, memory_budget="90%") as handle:
        predicted, real = whole_steps(model, batch, optimizer, handle)
    assert real <= predicted <= 1.1 * real


def test_tensors_made_later_leave_an_activation_budget_alone():
    model, loss, plain = setup(torch.bfloat16)
    with attach(model, activation_budget=plain.peak // 2), warnings.catch_warnings():
        warnings.simplefilter("error", RecomputeWarning)
        before = [Measured(model, loss).peak for _ in range(2)][-1]
        later = torch.empty(plain.peak, dtype=torch.uint8, device="cuda")
        assert [Measured(model, loss).peak for _ in range(3)] == [pytest.approx(before, 0.02)] * 3
    del later


DEVICE_IS_THE_LIMIT = """
import pytest, torch
from cuda_kit import gpt
from recomp_plugin import attach

model, loss, plain = gpt((8, 1024), layers=6, width=512, heads=8, vocabulary=512, fused=True)
torch.cuda.empty_cache()
limit = torch.cuda.memory_reserved() + 0.45 * plain.peak
torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
with attach(model, engine=sys.argv[1]):
    for _ in range(3):
        loss().backward()
with pytest.raises(torch.OutOfMemoryError):
    loss().backward()
"""


def test_the_device_is_the_default_limit(engine):
    run_fresh(DEVICE_IS_THE_LIMIT, engine, SIM_VALUES="small")


AUTO = """
import pytest, torch
from cuda_kit import gpt
from recomp_plugin import attach

model, loss, plain = gpt((8, 1024), layers=6, width=512, heads=8, vocabulary=512, fused=True)

def extra_flops():
    with attach(model, memory_budget="auto") as handle:
        for _ in range(3):
            loss().backward()
        return handle.metrics["recompute/overhead_flops_pct"]

assert extra_flops() == 0
torch.cuda.empty_cache()
limit = torch.cuda.memory_reserved() + 0.45 * plain.peak
torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
assert extra_flops() > 0
with pytest.raises(torch.OutOfMemoryError):
    loss().backward()
"""


def test_auto_recomputes_only_on_a_card_that_is_too_small():
    run_fresh(AUTO, SIM_VALUES="small")


FIRST_STEP = """
import torch
from benchmarks.workloads import build
from recomp_plugin import attach

workload = build("llama-8b-lora", layers=3, sequence=24_000, device="cuda")
limit = torch.cuda.memory_reserved() + 24_000 * 315e3
torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
with attach(workload.model, offload="host", exact=False, engine=sys.argv[1]):
    for _ in range(2):
        workload.step()
"""


def test_the_first_step_fits_where_later_ones_do(engine):
    assert "expandable_segments:True" in run_fresh(FIRST_STEP, engine, SIM_VALUES="small")


CHANGING_LENGTHS = """
import random, torch
from support import GPT, tokens
from recomp_plugin import attach

capacity = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(6 * 2**30 / capacity)
model = GPT(16, 1024, 16, 8000, 0.0, True).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
attach(model, optimizer=optimizer, max_rho=0, engine=sys.argv[1])
for length in [3072, *random.Random(0).choices(range(256, 3072), k=20)]:
    batch = tokens(2, length, 8000).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(batch, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("allocator", [None, "garbage_collection_threshold:0.9"])
def test_changing_lengths_finish_on_a_full_card(engine, allocator):
    said = run_fresh(
        CHANGING_LENGTHS, engine, PYTORCH_CUDA_ALLOC_CONF=allocator, SIM_VALUES="small"
    )
    assert ("expandable_segments:True" in said) == (allocator is None)
