"""``recomp run`` as a way to start a command: what passes through, and what is refused."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from recomp_plugin import Options

RUN = [sys.executable, "-m", "recomp_plugin", "run"]
PYTHON = ["--", sys.executable, "-c"]
NOTHING = "found no model in training"
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs exec and signals")


@pytest.fixture
def start(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()

    def start(*words):
        paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
        environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(temporary)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*RUN, *words], env=environment, cwd=tmp_path, text=True, **pipes)

    yield start
    assert not list(temporary.iterdir())


def test_arguments_input_and_status_pass_through(start):
    words = ["a b", "", "$HOME; *", "--", "--policy", "-h"]
    script = "import json, sys; print(json.dumps([sys.argv[1:], input()])); sys.exit(7)"
    process = start("--no-exact", *PYTHON, script, *words)
    output, errors = process.communicate("typed\n", timeout=60)
    assert json.loads(output) == [words, "typed"] and process.returncode == 7
    assert errors.count(NOTHING) == 1 and len(errors.splitlines()) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_command_is_the_process_that_was_started(start, number):
    process = start(*PYTHON, "import os; print(os.getpid(), flush=True); input()")
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(number)
    assert process.wait(60) == -number
    assert NOTHING in process.communicate(timeout=60)[1]


def test_a_command_that_is_not_python_keeps_its_signals_and_is_reported(start):
    process = start("--", "sh", "-c", "kill -PIPE $$")
    assert "PYTHONPATH of its own" in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGPIPE


def test_the_users_sitecustomize_runs_and_nothing_of_the_plugin_does(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); MINE = True")
    script = (
        "import sys, sitecustomize; assert sitecustomize.MINE;"
        "print([name for name in [*sys.modules, *sys.path[2:]] if 'recomp_plugin' in name"
        " and ('launch' in name or name == 'recomp_plugin')])"
    )
    assert start(*PYTHON, script).communicate(timeout=60)[0].split() == ["mine", "mine", "[]"]


def test_every_option_is_a_flag(start, tmp_path):
    given = {
        "policy": "full",
        "memory_budget": "auto",
        "activation_budget": "1 GiB",
        "max_rho": 7.0,
        "cost": "flops",
        "layers": "a.*",
        "engine": "python",
        "offload": ".",
        "offload_limit": "10%",
        "replayable": "mine",
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    script = "import json, recomp_plugin.launch.command as c; print(json.dumps(c.given_options()))"
    seen = json.loads(start(*flags, "--no-exact", *PYTHON, script).communicate(timeout=60)[0])
    lists = {"layers": ["a.*"], "replayable": ["mine"]}
    assert seen == given | lists | {"exact": False, "offload": str(tmp_path.resolve())}
    assert set(seen) == {field.name for field in fields(Options)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "No command"),
        (["--memory-budget", "1GiB", "--"], "No command"),
        (["--", "no-such-program"], "'no-such-program' was not found"),
        (["--", "echo started"], "No shell"),
        (["--", "./train.py"], "interpreter"),
        (["--memory-budget", "20", "--", "echo", "started"], "without a unit"),
        (["--memory-budget", "20", "GiB", "--", "echo", "started"], "unrecognized arguments: GiB"),
        (["--budget=1GiB", "--", "echo", "started"], "--budget"),
        (["--offload", "nowhere", "--", "echo", "started"], "'nowhere'"),
    ],
)
def test_bad_input_gets_one_line_before_anything_starts(start, tmp_path, words, message):
    (tmp_path / "train.py").write_text("print('started')")
    process = start(*words)
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output, len(errors.splitlines())) == (2, "", 1)
    assert message in errors
