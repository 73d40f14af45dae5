"""Real DeepSpeed on two gloo processes. One launch runs the selected cases."""

import subprocess
import sys
from importlib.util import find_spec

import hosts_deepspeed_cases
import pytest
from hosts_launch import assert_passed, launcher

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("deepspeed_ranks"),
    pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed"),
]

CASES = [f"hosts_deepspeed_cases.{name}" for name in hosts_deepspeed_cases.CASES]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    return launcher(request, tmp_path_factory, 2, CASES)


@pytest.mark.parametrize(("engine_name", "case"), [("native", case) for case in CASES])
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
