"""Two real gloo processes on loopback. One launch runs an engine's selected cases."""

import functools
import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import hosts_host_cases
import hosts_torch_cases
import psutil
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

QUICK = (
    "ddp_with_tied_weights ddp_budget ddp_refuses_on_every_rank fsdp_by_layer fsdp_budget "
    "fsdp_mixed_precision tensor_parallel_layers lightning_ddp accelerate_ddp trainer_ddp"
)
# A rank that hangs outside a collective never meets the process group's own timeout.
START_SECONDS, CASE_SECONDS = 120, 20


def selection(engine, case):
    is_quick = engine == "native" and case.partition(".")[2] in QUICK.split()
    # Under xdist's --dist loadgroup, one worker takes all of a group and so launches once.
    marks = [pytest.mark.xdist_group(f"two_{engine}_ranks"), *[pytest.mark.slow] * (not is_quick)]
    return pytest.param(engine, case, marks=marks)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    """Gives the folder that an engine's ranks wrote to."""
    tests = [item.name for item in request.session.items]
    paths = [str(HERE.parents[1]), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(paths)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]

    @functools.cache
    def launch(engine):
        folder = tmp_path_factory.mktemp("ranks")
        names = [case for case in CASES if any(f"[{engine}-{case}]" in test for test in tests)]
        names = dict.fromkeys([*names, "hosts_host_cases.lightning_ddp"])
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [*torchrun, *address, HERE / "hosts_ranks.py", folder, engine, *names]
        with open(folder / "output.txt", "w") as output:
            ranks = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            try:
                ranks.wait(START_SECONDS + CASE_SECONDS * len(names))
            except subprocess.TimeoutExpired:
                for process in psutil.Process(ranks.pid).children(recursive=True):
                    process.kill()
                ranks.kill()
                output.write("The launch timed out.")
        return folder

    return launch


@pytest.mark.parametrize(
    ("engine_name", "case"), [selection(e, case) for e in ("native", "python") for case in CASES]
)
def test_on_both_ranks(launch, engine_name, case):
    folder = launch(engine_name)
    for rank in range(2):
        result = folder / f"{case}.{rank}.json"
        assert result.exists(), (folder / "output.txt").read_text()[-4000:]
        if failure := json.loads(result.read_text()):
            pytest.fail(f"On rank {rank}:\n{failure}", pytrace=False)


class Reporting(Module):
    def on_train_epoch_end(self):
        freed = self.trainer.callback_metrics["recompute/freed_mib"]
        Path(self.trainer.default_root_dir, f"freed.{self.global_rank}").write_text(f"{freed:f}")


@pytest.mark.slow
@pytest.mark.xdist_group("two_native_ranks")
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
    assert_same(weights, pickle.loads((launch("native") / "plain_ddp.pickle").read_bytes()))
    assert all(float((tmp_path / f"freed.{rank}").read_text()) > 0.5 for rank in range(2))
