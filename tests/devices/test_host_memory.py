"""The ranks that share a machine's memory, as each launcher announces them."""

import pytest
import torch

from recomp_plugin.devices import host_memory


@pytest.mark.parametrize(
    ("variables", "gpus", "ranks"),
    [
        ({}, 8, 1),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "16"}, 8, 4),
        ({"LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "16"}, 8, 1),
        ({"LOCAL_SIZE": "2", "WORLD_SIZE": "4"}, 8, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 1, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "3,4(x12)"}, 1, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "8"}, 8, 8),
        # Lightning's own launcher.
        ({"WORLD_SIZE": "4"}, 8, 4),
        ({"WORLD_SIZE": "16"}, 8, 8),
        ({"WORLD_SIZE": "2"}, 0, 2),
        ({"LOCAL_WORLD_SIZE": "many"}, 0, 1),
    ],
)
def test_ranks_on_this_machine(variables, gpus, ranks, monkeypatch):
    for name in (*host_memory._LOCAL_SIZES, "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    assert host_memory.ranks_on_this_machine() == ranks
