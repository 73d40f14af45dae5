"""Deterministic algorithms, real sizes, and no race between streams in any test."""

import gc
import os
from contextlib import nullcontext

import pytest
import torch
from cuda_kit import simgpu

# Read when cuBLAS first runs, which is after tests are collected.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def on_a_clean_card():
    gc.collect()
    torch.cuda.empty_cache()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert not (simgpu and simgpu.races())


@pytest.fixture
def real_sizes():
    """For tests of memory. The simulator then leaves values out, so they say nothing of bits."""
    with simgpu.sizes_only() if simgpu else nullcontext():
        yield
