"""Start real gloo processes on loopback. One launch runs all of an engine's selected cases."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# A rank that hangs outside a collective never meets the process group's own timeout.
START_SECONDS, CASE_SECONDS = 120, 20


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(request, tmp_path_factory, ranks, cases, always=()):
    """A function that gives the folder that an engine's ranks wrote to."""
    tests = [item.name for item in request.session.items]
    paths = [str(HERE.parents[1]), str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": os.pathsep.join(paths)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]

    @functools.cache
    def launch(engine):
        folder = tmp_path_factory.mktemp("ranks")
        names = [case for case in cases if any(f"[{engine}-{case}]" in test for test in tests)]
        names = dict.fromkeys([*names, *always])
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [*torchrun, *address, HERE / "hosts_ranks.py", folder, engine, *names]
        with open(folder / "output.txt", "w") as output:
            started = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            try:
                started.wait(START_SECONDS + CASE_SECONDS * len(names))
            except subprocess.TimeoutExpired:
                for process in psutil.Process(started.pid).children(recursive=True):
                    process.kill()
                started.kill()
                output.write("The launch timed out.")
        return folder

    return launch


def assert_passed(folder, case, ranks):
    for rank in range(ranks):
        result = folder / f"{case}.{rank}.json"
        assert result.exists(), (folder / "output.txt").read_text()[-4000:]
        if failure := json.loads(result.read_text()):
            pytest.fail(f"On rank {rank}:\n{failure}", pytrace=False)
