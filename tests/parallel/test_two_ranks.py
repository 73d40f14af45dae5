"""Two real gloo processes on loopback. One launch runs every selected case."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import hosts_host_cases
import hosts_torch_cases
import pytest
from hosts_lightning import Module, fit
from hosts_models import assert_same

from recomp_plugin import SelectiveRecompute

HERE = Path(__file__).parents[1] / "hosts"
CASES = [
    f"{module.__name__}.{name}"
    for module in (hosts_torch_cases, hosts_host_cases)
    for name in module.CASES
]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Under xdist's --dist loadgroup, one worker takes them all and so launches once.
pytestmark = pytest.mark.xdist_group("two_ranks")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    """The folder that the ranks wrote to."""
    folder = tmp_path_factory.mktemp("ranks")
    tests = {item.name for item in request.session.items}
    names = [case for case in CASES if any(f"[{case}]" in test for test in tests)]
    names = dict.fromkeys([*names, "hosts_host_cases.lightning_ddp"])
    paths = [str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = LOOPBACK | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with open(folder / "output.txt", "w") as output:
        subprocess.run(
            [*torchrun, *address, HERE / "hosts_ranks.py", folder, *names],
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    return folder


@pytest.mark.parametrize("case", CASES)
def test_on_both_ranks(launch, case):
    for rank in range(2):
        result = launch / f"{case}.{rank}.json"
        assert result.exists(), (launch / "output.txt").read_text()[-4000:]
        if failure := json.loads(result.read_text()):
            pytest.fail(f"On rank {rank}:\n{failure}", pytrace=False)


class Reporting(Module):
    def on_train_epoch_end(self):
        freed = self.trainer.callback_metrics["recompute/freed_mib"]
        Path(self.trainer.default_root_dir, f"freed.{self.global_rank}").write_text(f"{freed:f}")


def test_ddp_spawn_ends_where_plain_ddp_does(launch, tmp_path, monkeypatch):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    for name, value in (LOOPBACK | address).items():
        monkeypatch.setenv(name, value)
    weights = fit(
        Reporting,
        [SelectiveRecompute(memory_budget="2MiB")],
        strategy="ddp_spawn",
        devices=2,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
    )
    assert_same(weights, pickle.loads((launch / "plain_ddp.pickle").read_bytes()))
    assert all(float((tmp_path / f"freed.{rank}").read_text()) > 0.5 for rank in range(2))
