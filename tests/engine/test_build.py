"""Building the native engine, in real processes. A script stands in for the compiler's minute."""

import graphlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from recomp_plugin.engines import build

ROOT = Path(__file__).parents[2]

# Waits for the file `go`, then gives the library that the real compiler made.
COMPILER = """#!/bin/sh
case "$*" in *counter.cpp*) while [ "$1" != -o ]; do shift; done; exec cp "{counter}" "$2";; esac
echo $$ >> "{folder}/runs"
while [ "$1" != -o ]; do shift; done
head -c 1000 "{library}" > "$2"
while [ ! -e "{folder}/go" ]; do sleep 0.05; done
cp "{library}" "$2"
"""

TRAIN = """
import json, pathlib, warnings
from support import GPT, Measured, tokens
from recomp_plugin import RecomputeWarning, attach

model, batch = GPT(layers=2, width=16), tokens(2, 32)
plain, engines = Measured(model, lambda: model(batch, batch)), []
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", RecomputeWarning)
    handle = attach(model)
    while len(engines) < 4 or not (said or engines[-2] == "native"):
        step = Measured(model, lambda: model(batch, batch))
        assert step.equals(plain) and step.peak < plain.peak
        engines.append(handle.plan.engine)
        if len(engines) == 3:
            pathlib.Path("go").touch()
print(json.dumps([engines, [str(warning.message) for warning in said]]))
"""


@pytest.fixture
def start(tmp_path):
    """Start Python with an empty cache and the stand-in compiler."""
    compiler = tmp_path / "compiler"
    libraries = {"library": build.ENGINE.path, "counter": build.COUNTER.path}
    compiler.write_text(COMPILER.format(folder=tmp_path, **libraries))
    compiler.chmod(0o755)
    defaults = {
        "CXX": str(compiler),
        "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }
    started = []

    def start(*arguments, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = os.environ | defaults | variables
        command = [sys.executable, *(arguments or ("-m", "recomp_plugin", "build"))]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def output_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return output


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_training_starts_at_once_and_changes_over_with_the_same_bits(start):
    output = output_of(start("-c", TRAIN))
    engines, said = json.loads(output.splitlines()[-1])
    assert engines[:3] == ["python"] * 3 and engines[-1] == "native"
    assert said == []
    assert output.count("The native engine has been built") == 1


@pytest.mark.slow
def test_a_first_run_of_train_py_ends_on_the_native_engine(start, tmp_path):
    small = "model.layers=2", "model.hidden=16", "model.seq_len=64", "trainer.max_steps=4"
    process = start("-u", ROOT / "train.py", "trainer=cpu", *small)
    assert any("Waiting for the native engine" in line for line in process.stdout)
    (tmp_path / "go").touch()
    assert ["Engine", "native"] in map(str.split, output_of(process).splitlines())


def test_with_no_compiler_there_is_one_notice_and_training_goes_on(start):
    engines, said = json.loads(output_of(start("-c", TRAIN, CXX="nothing++")).splitlines()[-1])
    assert set(engines) == {"python"}
    assert len(said) == 1
    assert all(part in said[0] for part in ("nothing++", "Install g++", "engine='python'"))
    assert "Memory is not measured" in said[0]


BUDGET = """
import json, warnings
from support import GPT, Measured, tokens
from recomp_plugin import attach

model, batch = GPT(), tokens()
plain = Measured(model, lambda: model(batch, batch))
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    handle = attach(model, activation_budget=plain.peak // 2, engine="python")
    steps = [Measured(model, lambda: model(batch, batch)) for _ in range(3)]
assert all(step.equals(plain) and step.peak <= plain.peak // 2 for step in steps)
print(json.dumps([str(w.message) for w in said if "Recompute" in w.category.__name__]))
"""


def test_a_budget_waits_for_the_counter_and_holds_by_a_margin_with_no_compiler(start, tmp_path):
    (said,) = json.loads(output_of(start("-c", BUDGET, CXX="nothing++")).splitlines()[-1])
    assert "nothing++" in said and "margin of 10%" in said
    assert output_of(start("-c", BUDGET)).endswith("[]\n")
    assert [path.name for path in tmp_path.glob("cache/*/*/*.so")] == ["recomp_counter.so"]


def test_no_header_includes_itself_by_any_route():
    folder = build.ENGINE.source.parent
    includes = {p.name: re.findall(r'#include "(.+)"', p.read_text()) for p in folder.iterdir()}
    assert set(graphlib.TopologicalSorter(includes).static_order()) == set(includes)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CXX": "false"}, ["the compiler failed", "build.log"]),
        ({"TORCH_EXTENSIONS_DIR": "compiler/cache"}, ["cannot be written", "TORCH_EXTENSIONS_DIR"]),
    ],
)
def test_a_failed_build_names_the_cause_and_the_remedy(start, variables, words):
    process = start(**variables)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 2
    assert all(word in errors for word in words) and "Traceback" not in errors


def test_python_never_compiles_and_native_fails_with_the_reason(start):
    script = (
        "import os, pytest; from support import GPT\n"
        "from recomp_plugin import ConfigError, attach\n"
        "from recomp_plugin.engines.build import COUNTER, ENGINE\n"
        "attach(GPT(), engine='python'); ENGINE.if_any(); COUNTER.if_any()\n"
        "assert not os.path.exists('cache'); model = GPT()\n"
        "with pytest.raises(ConfigError, match='the compiler failed'):\n"
        "    attach(model, engine='native')\n"
        "assert 'forward' not in vars(model); print('done')"
    )
    assert output_of(start("-c", script, CXX="false")).endswith("done\n")


@pytest.mark.slow
def test_processes_that_start_together_build_once(start, tmp_path):
    script = (
        "from recomp_plugin.engines.build import ENGINE\n"
        "built = ENGINE.start(); print('started', flush=True); built.result(); print('is ready')"
    )
    processes = [start("-c", script) for _ in range(3)]
    # One that came late would just find the library, with or without a lock.
    assert all(process.stdout.readline() == "started\n" for process in processes)
    wait_until((tmp_path / "runs").exists)
    (tmp_path / "go").touch()
    assert all("is ready" in output_of(process) for process in processes)
    assert len((tmp_path / "runs").read_text().split()) == 1


@pytest.mark.slow
def test_a_killed_build_leaves_no_orphan_and_blocks_nothing(start, tmp_path):
    process = start()
    wait_until((tmp_path / "runs").exists)
    children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    assert int((tmp_path / "runs").read_text()) in children
    wait_until(lambda: list(tmp_path.glob("cache/*/*/partial")))
    process.kill()
    wait_until(lambda: not any(map(is_running, children)))
    (tmp_path / "go").touch()
    assert "is ready" in output_of(start())


DAMAGES = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "with no checksum": lambda data: data,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_built_again(start, tmp_path, damage):
    own = build.ENGINE.path
    damaged = tmp_path / "cache" / own.relative_to(own.parents[2])
    shutil.copytree(own.parent, damaged.parent)
    damaged.write_bytes(DAMAGES[damage](own.read_bytes()))
    if damage == "with no checksum":
        damaged.with_name("sha256").unlink()
    (tmp_path / "go").touch()
    assert "is ready" in output_of(start())
    assert damaged.read_bytes() == own.read_bytes() and (tmp_path / "runs").exists()


def test_headers_are_found_in_a_conda_environment(tmp_path, monkeypatch):
    home, commands = tmp_path / "lib" / "python3" / "site-packages" / "torch", []
    (tmp_path / "conda-meta").mkdir()
    monkeypatch.setattr(build.torch, "__file__", str(home / "__init__.py"))
    monkeypatch.setattr(build, "_run_tethered", lambda command, _: commands.append(command))
    (tmp_path / "partial").touch()
    build.ENGINE.compile(tmp_path / "library", ["sh"])
    assert {str(tmp_path / "include"), f"-L{tmp_path / 'lib'}"} <= set(commands[0])


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a compiler")
@pytest.mark.parametrize("library", ["ENGINE", "COUNTER"])
def test_it_compiles_without_warnings(library, tmp_path):
    getattr(build, library).compile(tmp_path / "library", ["c++"], ["-Wall", "-Wextra"])
    assert (tmp_path / "build.log").read_text() == ""
