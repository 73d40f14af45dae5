"""What the tests on a GPU share. They run on a real card, and under `tools/simgpu/run`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import GPT, Measured, tokens

IS_SIMULATED = "SIM_BUILD" in os.environ
simgpu = __import__("simgpu") if IS_SIMULATED else None
ON_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def needs_a_card(reason):
    return pytest.mark.skipif(IS_SIMULATED, reason=f"the simulator has no {reason}")


def needs_the_simulator(reason):
    return pytest.mark.skipif(not IS_SIMULATED, reason=f"only the simulator can {reason}")


def gpt(shape, dtype=None, **settings):
    """A model, its loss, and a plain step."""
    model = GPT(**settings).cuda()
    batch = tokens(*shape, model.head.out_features).cuda()

    def loss():
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            return model(batch, batch)

    return model, loss, plain_step(model, loss)


def plain_step(model, loss):
    Measured(model, loss)  # cuBLAS allocates its workspace once.
    return Measured(model, loss)


def run_fresh(script, *arguments, **variables):
    """For what a process cannot take back, such as an allocator's settings. Returns its output."""
    tests = Path(__file__).parents[1]
    environment = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    environment |= {name: value for name, value in variables.items() if value is not None}
    start = f"import sys; sys.path[:0] = {[str(tests), str(tests / 'cuda'), str(tests.parent)]}\n"
    command = [sys.executable, "-c", start + script, *map(str, arguments)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0 and "simgpu:" not in run.stderr, run.stderr
    return run.stdout + run.stderr
