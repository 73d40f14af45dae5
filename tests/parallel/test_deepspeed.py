"""Real DeepSpeed on two gloo processes. One launch runs an engine's selected cases."""

import subprocess
import sys
from importlib.util import find_spec

import hosts_deepspeed_cases
import pytest
from hosts_launch import assert_passed, launcher

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed"),
]

CASES = [f"hosts_deepspeed_cases.{name}" for name in hosts_deepspeed_cases.CASES]
# The engines differ only in how they let go of gathered weights.
ON_PYTHON = "zero_3 zero_3_with_torchs_own_linear zero_3_with_backward_after_remove"
SELECTED = [
    pytest.param(engine, case, marks=pytest.mark.xdist_group(f"deepspeed_{engine}_ranks"))
    for engine in ("native", "python")
    for case in CASES
    if engine == "native" or case.partition(".")[2] in ON_PYTHON.split()
]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    return launcher(request, tmp_path_factory, 2, CASES)


@pytest.mark.parametrize(("engine_name", "case"), SELECTED)
def test_on_both_ranks(launch, engine_name, case):
    assert_passed(launch(engine_name), case, 2)


def test_training_does_not_import_it():
    script = (
        "import sys, torch, recomp_plugin\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())\n"
        "with recomp_plugin.attach(model, memory_budget='1GiB', engine='python'):\n"
        "    model(torch.ones(2, 4)).sum().backward()\n"
        "assert 'deepspeed' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
