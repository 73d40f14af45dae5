"""The promises on a GPU, under deterministic algorithms. Run `pytest -m cuda`."""

import os

import pytest
import torch
from engines import attach
from support import GPT, MIB, Measured, checkpointed, count_in_step, tokens
from torch.nn.attention import SDPBackend, sdpa_kernel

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
