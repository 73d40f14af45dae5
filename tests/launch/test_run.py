"""Unedited scripts under ``recomp run``, against the same scripts alone."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from hosts_launch import LOOPBACK, free_port

TESTS = Path(__file__).parents[1]
SCRIPTS = Path(__file__).with_name("launch_scripts.py")


def launch(command, *options):
    """Each script's results, and by name what was said during it, and the whole output."""
    paths = os.pathsep.join(map(str, [TESTS.parent, TESTS, TESTS / "hosts"]))
    run = [sys.executable, "-m", "recomp_plugin", "run", *options, "--"] * bool(options)
    environment = os.environ | LOOPBACK | {"PYTHONPATH": paths}
    done = subprocess.run(
        [*run, *command], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "found no model" not in done.stderr and "RecomputeWarning" not in done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"name')]
    parts, said = re.split(r"=== (\w+)\n", done.stderr), defaultdict(str)
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        said[name] += text
    return results, said, done.stdout


def check_half_of_plain(command, attached, then=()):
    """``attached`` gives the models' names for each script."""
    plain = launch([*command, *attached])[0]
    budget = min(result["peak"] for result in plain) // 2
    results, said, output = launch([*command, *attached, *then], f"--memory-budget={budget}")
    digests = {result["name"]: result["digest"] for result in plain}
    compared = [result for result in results if result["name"] in attached]
    assert len(compared) == len(plain)
    for result in compared:
        assert result["digest"] == digests[result["name"]], result
        assert result["peak"] <= budget, result
    for name, models in attached.items():
        assert re.findall(r"attached to (.*)\.", said[name]) == models, name
    return said, output


def test_loops_hold_half_of_their_peak_and_end_with_the_same_weights():
    attached = {"by_hand": ["GPT"], "distillation": ["GPT"], "gan": ["GPT and Critic"]}
    then = ["own_attach"]
    said, output = check_half_of_plain([sys.executable, SCRIPTS], attached, then)
    assert "by itself" in said["own_attach"] and "attached to" not in said["own_attach"]
    assert output.count("Peak now") == 1 and "policy=attention\n" in output


@pytest.mark.slow
def test_hosts_do():
    attached = {"accelerate": ["GPT"], "lightning": ["Module"], "trainer": ["Scored"]}
    then = ["own_lightning_callback", "own_trainer_callback"]
    said, output = check_half_of_plain([sys.executable, SCRIPTS], attached, then)
    assert "by itself" in said[then[0]] and not any("attached to" in said[name] for name in then)
    assert output.count("policy=attention\n") == 2


@pytest.mark.slow
def test_two_ranks_do():
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    # The ranks have the same batch and seed, so their mean gradient is that of one alone.
    (plain,) = launch([sys.executable, SCRIPTS, "loop"])[0]
    budget = plain["peak"] // 2
    ranks, said, _ = launch([*torchrun, SCRIPTS, "ddp"], f"--memory-budget={budget}")
    assert [rank["digest"] for rank in ranks] == [plain["digest"]] * 2
    assert all(rank["peak"] <= budget for rank in ranks)
    assert said["ddp"].count("attached to GPT.") == 1
