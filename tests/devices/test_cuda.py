"""The promises on a GPU, under deterministic algorithms. Run `pytest -m cuda`."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from engines import attach
from support import GPT, MIB, Measured, checkpointed, count_in_step, tokens
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from recomp_plugin import RecomputeWarning

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.usefixtures("engine"),
]
# Read when cuBLAS first runs, which is after tests are collected.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def setup(dtype=None, vocabulary=512, **settings):
    """A model, its loss, and a plain step. Tensors are large beside the allocator's blocks."""
    model = GPT(layers=6, width=512, heads=8, vocabulary=vocabulary, **settings).cuda()
    batch = tokens(8, 1024, vocabulary).cuda()

    def loss():
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            return model(batch, batch)

    Measured(model, loss)  # cuBLAS allocates its workspace once.
    return model, loss, Measured(model, loss)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("policy", ["selective", "attention", "full", "sqrt"])
def test_exact_with_dropout_and_leaner(policy, dtype):
    model, loss, plain = setup(dtype)
    with attach(model, policy=policy):
        for _ in range(3):
            step = Measured(model, loss)
            assert step.equals(plain)
            assert step.peak < 0.6 * plain.peak


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_fused_attention_is_skipped(backend):
    with sdpa_kernel(backend):
        model, loss, plain = setup(torch.bfloat16, fused=True)
        with attach(model) as handle:
            assert all(Measured(model, loss).equals(plain) for _ in range(2))
            assert count_in_step(loss, "_attention") == len(model.blocks)
            assert "Attention is skipped in 6 of 6 layers" in str(handle.plan)


@pytest.mark.parametrize("fused", [False, True])
def test_every_budget_holds(fused):
    model, loss, plain = setup(torch.bfloat16, fused=fused)
    with checkpointed(model.blocks):
        least = 1.1 * Measured(model, loss).peak
    for share in (0, 0.3, 0.7):
        budget = int(least + share * (plain.peak - least))
        with attach(model, activation_budget=budget) as handle:
            steps = [Measured(model, loss) for _ in range(3)]
            assert all(step.equals(plain) and step.peak <= budget for step in steps)
            assert handle.plan.activation_peak_bytes == pytest.approx(steps[-1].peak, rel=0.05)


def test_the_loss_head_goes_below_full_checkpointing():
    model, loss, plain = setup(vocabulary=50_257, fused=True)
    with checkpointed(model.blocks):
        budget = int(0.75 * Measured(model, loss).peak)
    with attach(model, activation_budget=budget):
        steps = [Measured(model, loss) for _ in range(2)]
    assert all(step.equals(plain) and step.peak <= budget for step in steps)


@pytest.mark.parametrize("vocabulary", [50_257, 151_936])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("route", ["cross_entropy", "log_softmax", "logsumexp"])
def test_the_logits_are_held_once_with_the_same_bits(route, dtype, vocabulary):
    model = GPT(layers=2, width=256, heads=4, vocabulary=vocabulary, fused=True).cuda()
    batch = tokens(4, 4099, vocabulary).cuda()

    def loss():
        with handle.step(), torch.autocast("cuda", dtype, enabled=dtype is not None):
            logits, labels = (torch.tanh(model(batch) / 30) * 30)[:, :-1], batch[:, 1:, None]
            if route == "cross_entropy":
                return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
            if route == "log_softmax":
                return logits.log_softmax(-1).gather(-1, labels).mean()
            return (logits.gather(-1, labels).squeeze(-1) - logits.logsumexp(-1)).mean()

    with attach(model, policy="none") as handle:
        plain = [Measured(model, loss) for _ in range(2)][-1]
    with attach(model, activation_budget=int(0.45 * plain.peak)) as handle:
        steps = [Measured(model, loss) for _ in range(2)]
    assert all(step.equals(plain) and step.peak <= 0.45 * plain.peak for step in steps)


def test_logits_that_are_never_made():
    model, loss, plain = setup(vocabulary=128_256, fused=True)
    with attach(model, activation_budget=int(0.2 * plain.peak), exact=False):
        for step in (Measured(model, loss) for _ in range(2)):
            assert step.peak <= 0.2 * plain.peak
            for ours, theirs in zip(step.state[:-2], plain.state[:-2], strict=True):
                assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize("place", ["host", "folder"])
def test_offload_keeps_the_bits_while_the_host_runs_ahead(place, tmp_path):
    model = GPT(layers=64, width=256, heads=4, fused=True).cuda()
    batch = tokens(16, 1024).cuda()

    def loss():
        torch.cuda._sleep(1 << 28)  # Every copy is then queued before its tensor has been written.
        return model(batch, batch)

    with checkpointed(model.blocks):
        full = [Measured(model, loss) for _ in range(2)][-1]
    options = {"offload": "host" if place == "host" else tmp_path}
    with attach(model, activation_budget=int(0.5 * full.peak), **options) as handle:
        steps = [Measured(model, loss) for _ in range(3)]
    assert all(step.equals(full) and step.peak <= 0.5 * full.peak for step in steps)
    assert handle.metrics["recompute/offloaded_mib"] > full.peak / MIB / 2


@pytest.mark.filterwarnings("ignore:.*fragmentation")
def test_the_device_is_the_default_limit():
    model, loss, plain = setup(fused=True)
    torch.cuda.empty_cache()
    capacity = torch.cuda.get_device_properties(0).total_memory
    limit = torch.cuda.memory_reserved() + 0.45 * plain.peak
    torch.cuda.set_per_process_memory_fraction(limit / capacity)
    try:
        with attach(model):
            for _ in range(3):
                loss().backward()
        with pytest.raises(torch.OutOfMemoryError):
            loss().backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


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


def test_a_step_on_a_side_stream():
    model, loss, plain = setup()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with attach(model), torch.cuda.stream(stream):
        steps = [Measured(model, loss) for _ in range(2)]
    stream.synchronize()
    assert all(step.equals(plain) and step.peak < 0.6 * plain.peak for step in steps)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(nn.Conv2d, {"benchmark": True, "deterministic": True}), (nn.ConvTranspose2d, {})],
)
@pytest.mark.parametrize(("width", "side"), [(16, 16), (64, 28), (256, 7), (512, 7)])
def test_convolutions_that_cudnn_may_not_repeat_still_train(kind, flags, width, side):
    torch.use_deterministic_algorithms(False)
    blocks = (nn.Sequential(kind(width, width, 3, 1, 1), nn.GELU(), nn.Tanh()) for _ in range(3))
    model, x = nn.Sequential(*blocks).cuda(), torch.randn(8, width, side, side, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, **flags):
        plain = [Measured(model, lambda: model(x).square().mean()) for _ in range(3)]
        with attach(model, policy="full"):
            steps = [Measured(model, lambda: model(x).square().mean()) for _ in range(3)]
    for step in steps:
        torch.testing.assert_close(step.state, plain[-1].state, rtol=1e-3, atol=1e-5)
        assert step.equals(plain[-1]) or not flags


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


def run_fresh(script, engine, allocator=None):
    """An allocator's settings cannot be taken back, so these have a process each."""
    tests = Path(__file__).parents[1]
    environment = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    environment |= {"PYTORCH_CUDA_ALLOC_CONF": allocator} if allocator else {}
    start = f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}\n"
    command = [sys.executable, "-c", start + script, engine]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr
    return run.stderr


CHANGING_LENGTHS = """
import random, torch
from support import GPT, tokens
from recomp_plugin import attach

capacity = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(6 * 2**30 / capacity)
model = GPT(16, 1024, 16, 8000, 0.0, True).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
attach(model, optimizer=optimizer, max_rho=0, engine=sys.argv[1])
for length in [3072, *random.Random(0).choices(range(256, 3072), k=40)]:
    batch = tokens(2, length, 8000).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(batch, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("allocator", [None, "garbage_collection_threshold:0.9"])
def test_changing_lengths_finish_on_a_full_card(engine, allocator):
    said = run_fresh(CHANGING_LENGTHS, engine, allocator)
    assert ("expandable_segments:True" in said) == (allocator is None)


CONVOLUTIONS = """
import torch
from torch import nn
from support import Measured
from recomp_plugin import attach

blocks = (nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), nn.GELU()) for _ in range(8))
model, x = nn.Sequential(*blocks).cuda(), torch.randn(32, 64, 96, 96, device="cuda")
with attach(model, policy="full", engine=sys.argv[1]) as handle:
    real = [Measured(model, lambda: model(x).square().mean()).peak for _ in range(2)][-1]
assert real <= handle.plan.activation_peak_bytes, (real, handle.plan.activation_peak_bytes)
"""


def test_workspace_counts_under_cuda_malloc_async(engine):
    assert "Traceback" not in run_fresh(CONVOLUTIONS, engine, "backend:cudaMallocAsync")
