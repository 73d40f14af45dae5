"""Whole iterations on a GPU, against its allocator's own peak."""

import pytest
import torch
from cuda_kit import ON_A_GPU, run_fresh
from iterations import UNEVEN, Iteration, Run, check_random_iterations
from support import MIB

from recomp_plugin.devices import device_for
from recomp_plugin.devices.counter import open_counter
from recomp_plugin.engines.build import COUNTER

pytestmark = ON_A_GPU


def test_the_count_has_the_allocators_blocks_and_leaves_its_statistics_alone():
    counter = open_counter(device_for(torch.device("cuda", 0)), COUNTER.if_any())
    torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    highest = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    counter.read()
    # What is left of its segment is too small to be split off.
    block = torch.empty(11 * MIB + 1, dtype=torch.uint8, device="cuda")
    level = torch.cuda.memory_allocated()
    del block
    assert counter.read() == (level - 12 * MIB, level)
    assert torch.cuda.max_memory_allocated() == highest


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.parametrize("model", UNEVEN)
def test_the_logged_peak_is_the_allocators_at_every_step(model, budget):
    run = Run("cuda", 2, UNEVEN[model]())
    outcomes, _ = run.train([Iteration()] * 6, memory_budget=budget)
    assert len({each.peak for each in outcomes}) > 2
    assert [each.logged for each in outcomes] == pytest.approx([o.peak for o in outcomes], abs=4096)


@pytest.mark.usefixtures("engine", "real_sizes")
@pytest.mark.parametrize("seed", range(12))
def test_no_iteration_exceeds_the_budget_unwarned_and_no_cause_does_so_twice(seed):
    check_random_iterations(seed, "cuda", 32)


WITHOUT_A_COUNTER = """
import warnings, torch
from cuda_kit import gpt
from support import Measured
from recomp_plugin import attach
model, loss, plain = gpt((4, 128))
with attach(model, activation_budget=plain.peak // 2, engine="python"):
    assert all(Measured(model, loss).peak <= plain.peak // 2 for _ in range(3))
"""


def test_with_no_compiler_a_budget_holds_by_torchs_statistics(tmp_path):
    said = run_fresh(WITHOUT_A_COUNTER, CXX="nothing++", TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert "a peak between two readings is missed" in said
