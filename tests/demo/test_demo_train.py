"""train.py from end to end."""

import csv
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir

import train
from recomp_plugin.demo.summary import trade_rows
from recomp_plugin.policies import POLICIES

ROOT = Path(__file__).resolve().parents[2]
TINY = (
    "trainer=cpu",
    "model.layers=4",
    "model.hidden=16",
    "model.heads=2",
    "model.seq_len=96",
    "optimizer.lr=0.01",
    "trainer.max_steps=4",
)


def read_metrics(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def losses(rows):
    # The logger writes every digit of a float, so equal strings are equal bits.
    return [row["train/loss"] for row in rows]


def command_line(*arguments, cwd):
    command = [sys.executable, ROOT / "train.py", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    """Run train.py in this process, and undo what Lightning sets for the whole process."""

    def run(*overrides):
        folder = tmp_path_factory.mktemp("run")
        with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
            cfg = compose("config", [*TINY, *overrides])
        cfg.output_dir = str(folder)
        train.main(cfg)
        return read_metrics(folder)

    environment = dict(os.environ)
    deterministic = torch.are_deterministic_algorithms_enabled()
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    with warnings.catch_warnings():
        yield run
    torch.use_deterministic_algorithms(deterministic)
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(f"{namespace}.utilities.rank_zero").setLevel(logging.NOTSET)
    os.environ.clear()
    os.environ.update(environment)


def test_both_engines_give_the_same_loss_to_the_bit_and_say_which_ran(run, capsys):
    seen = {}
    for option, engine in (("auto", "native"), ("python", "python")):
        seen[engine] = losses(run("recompute=selective", f"recompute.engine={option}"))
        assert ["Engine", engine] in map(str.split, capsys.readouterr().out.splitlines())
    assert seen["native"] == seen["python"]


@pytest.mark.slow
def test_a_sweep_gives_every_policy_the_plain_loss_to_the_bit(run, tmp_path):
    sweep = f"recompute={','.join(POLICIES)}"
    done = command_line("--multirun", sweep, *TINY, "hydra.sweep.dir=sweep", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Memory saved") == done.stdout.count("Time paid") == len(POLICIES)
    assert "4/4" in done.stdout, "no progress bar"
    table = done.stdout.partition(f"Sweep of {len(POLICIES)} runs\n")[2].splitlines()
    assert [row.split()[0] for row in table[2:]] == [f"recompute={name}" for name in POLICIES]

    plain = losses(run("~recompute"))
    assert float(plain[-1]) < float(plain[0]) - 0.2
    freed = {}
    for job, policy in enumerate(POLICIES):
        rows = read_metrics(tmp_path / "sweep" / str(job))
        assert losses(rows) == plain, policy
        freed[policy] = float(rows[-1]["recompute/freed_mib"])
    assert 0 == freed["none"] < freed["attention"] < min(freed["selective"], freed["full"])


@pytest.mark.parametrize(
    "variation",
    ["model.attention=fused", "trainer.precision=bf16-mixed", "trainer.accumulate_grad_batches=2"],
)
def test_variations_keep_the_plain_loss(run, variation):
    rows = run(variation)
    assert losses(rows) == losses(run(variation, "~recompute"))
    assert len(rows) == 4
    assert float(rows[-1]["recompute/freed_mib"]) > 0


def test_the_seed_decides_the_run(run):
    assert losses(run("~recompute", "seed=1")) != losses(run("~recompute", "seed=2"))


def test_a_windows_file_trains_like_clean_text(run, tmp_path):
    text = "".join(f"Line {number} of the café's book.\n" for number in range(50))
    (tmp_path / "clean.txt").write_bytes(text.encode())
    (tmp_path / "windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    clean = losses(run("~recompute", f"data.path='{tmp_path / 'clean.txt'}'"))
    windows = "~recompute", f"data.path='{tmp_path / 'windows.txt'}'"
    with pytest.raises(SystemExit, match=r"not utf-8 text.*data\.encoding=utf-16"):
        run(*windows)
    assert losses(run(*windows, "data.encoding=utf-16")) == clean
    assert losses(run("~recompute")) != clean


@pytest.mark.parametrize(("interval", "steps"), [(2, ["1", "3"]), (50, ["3"])])
def test_the_logging_interval(run, interval, steps):
    rows = run(f"trainer.log_every_n_steps={interval}")
    assert [row["step"] for row in rows] == steps
    assert all(float(row["recompute/peak_mib"]) > 0 for row in rows)


def test_a_budget_reaches_the_plugin(run):
    last = run("recompute.memory_budget=2GiB")[-1]
    assert float(last["recompute/budget_mib"]) == 2048
    assert float(last["recompute/freed_mib"]) == 0, "plain training fits"


def test_fused_attention_with_dropout_says_that_the_cpu_unfuses_it(run):
    with pytest.warns(UserWarning, match="runs attention with dropout unfused"):
        run("~recompute", "model.attention=fused", "model.attention_dropout=0.1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recompute.layers=[Nothing]", "layers.*Nothing"),
        ("recompute.activation_budget=2KiB", "activation_budget"),
        ("+trainer.max_step=3", r"trainer\.max_step'.*Did you mean trainer\.max_steps"),
        ("trainer.precision=fp7", "fp7.*bf16-mixed"),
        ("trainer.accelerator=abacus", "abacus.*cpu"),
    ],
)
def test_refusals_end_the_run_with_their_message(run, override, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        run(override)


@pytest.mark.slow
def test_a_refusal_on_the_command_line_is_one_line(tmp_path):
    done = command_line("data.path=nowhere.txt", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "error: data.path='nowhere.txt' does not exist. Give the path of a text file."
    ]


def test_the_summary_leaves_out_the_learning_step(run, capsys):
    run("trainer.max_steps=1")
    assert "Time paid     unknown" in capsys.readouterr().out
    second = run("trainer.max_steps=2")[1]
    assert f"{float(second['recompute/step_ms']):.0f} ms" in capsys.readouterr().out


def test_the_summary_takes_medians():
    base = {"freed_mib": 30, "kept_mib": 10, "overhead_flops_pct": 2, "step_ms": 100}
    rows = dict(trade_rows([{**base, "overhead_time_pct": t} for t in (4, 5, 90)], 64, 70))
    assert rows["Memory saved"] == "30.0 MiB of 40.0 MiB of activations (75%)"
    assert rows["Time paid"] == "5.0% more time, 2.0% more FLOPs"
    assert rows["Peak memory"].startswith("64.0 MiB sampled, 70.0 MiB predicted")


@pytest.mark.slow
def test_two_ranks_give_the_plain_loss(tmp_path):
    for name, choice in (("plain", "~recompute"), ("selective", "recompute=selective")):
        ddp = ("trainer=ddp", "trainer.accelerator=cpu", f"hydra.run.dir={name}")
        done = command_line(choice, *ddp, *TINY[1:], cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("Summary of 4 steps") == 1
    plain, selective = read_metrics(tmp_path / "plain"), read_metrics(tmp_path / "selective")
    assert losses(selective) == losses(plain)
    assert float(selective[-1]["recompute/freed_mib"]) > 0
