"""``recomp estimate`` as a user runs it, and the plots behind ``--plot``."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from recomp_plugin.cli import main
from recomp_plugin.offline.closed_forms import Transformer
from recomp_plugin.offline.estimate import Estimate
from recomp_plugin.policies import POLICIES
from recomp_plugin.report import plots

ROOT = Path(__file__).parents[2]
SMALL = "--layers 12 --hidden 768 --heads 12 --seq 2048 --batch 1"
MEDIUM = "--layers 24 --hidden 1024 --heads 16 --seq 1024 --batch 8"
SEVEN_B = "--layers 32 --hidden 4096 --heads 32 --seq 512 --vocab 32000"
MT_NLG = "--layers 105 --hidden 20480 --heads 128 --seq 2048"


@pytest.fixture
def text(capsys):
    def run(arguments):
        assert main(["estimate", *shlex.split(arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def report(text):
    return lambda arguments: json.loads(text(f"{arguments} --json"))


def test_twelve_layer_example(report):
    found = report(f"{SMALL} --score-mask-bytes 2")
    assert found["policies"]["none"]["kept_bytes"] == approx(4.27e9, abs=0.005e9)
    assert round(found["layer"]["quadratic_pct"]) == 85
    assert found["attention_span"]["rho"] == 22.5
    assert round(found["policies"]["attention"]["overhead_flops_pct"], 1) == 5.4


def test_twenty_four_layer_example(report):
    found = report(f"{MEDIUM} --dtype torch.float16 --tflops 50 --bandwidth 25")
    policies = found["policies"]
    assert set(policies) == set(POLICIES)
    assert policies["none"]["kept_bytes"] == approx(22.9e9, rel=0.003)
    assert round(policies["attention"]["kept_bytes"] / 1e9, 1) == 6.8
    assert round(policies["full"]["peak_bytes"] / 1e9, 1) == 1.4
    assert round(policies["full"]["overhead_flops_pct"]) == 33
    assert found["offload"]["layer"] == approx({"recompute_ms": 4.81, "offload_ms": 76.5}, abs=0.01)
    assert found["offload"]["break_even_rho"] == 4000
    assert found["sqrt"]["segments"] == 5


@pytest.mark.parametrize(("flag", "linear"), [("", 10 + 24 / 8), ("--sequence-parallel", 34 / 8)])
def test_tensor_parallel_kept_bytes_leave_the_loss_head_aside(report, flag, linear):
    policies = report(f"{MT_NLG} --tensor-parallel 8 --vocab 51200 {flag}")["policies"]
    unit = 105 * 2048 * 20480
    assert policies["none"]["kept_bytes"] == unit * (linear + 64 / 8)
    assert policies["attention"]["kept_bytes"] == unit * linear
    assert policies["full"]["kept_bytes"] == unit * 2


def test_rows_add_up_to_the_totals(report):
    found = report(f"{MEDIUM} --memory 12GiB")
    layer, selective, spans = (
        found["layer"]["bytes"],
        found["policies"]["selective"],
        found["spans"],
    )
    assert sum(tensor["bytes"] for tensor in found["tensors"] if tensor["saved"]) == layer
    freed = sum(span["bytes"] * span["dropped_layers"] for span in spans)
    assert 24 * layer - freed == selective["kept_bytes"]
    assert sum(s["flops"] * s["dropped_layers"] for s in spans) == selective["extra_flops"]
    assert selective["total_bytes"] == selective["peak_bytes"] + found["static"]["total_bytes"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (MEDIUM, "Plain training peaks at 25.88 GiB; selective peaks at 8.99 GiB"),
        (f"{MEDIUM} --memory 80GB", "with no recomputation"),
        (f"{MEDIUM} --memory 12GiB", "fits in 12.00 GiB with recomputation: selective"),
        (f"{MEDIUM} --memory 5.6GiB", "with recomputation: sqrt"),
        (f"{MEDIUM} --memory 5GiB", "or fused attention (--flash)"),
        (f"{MEDIUM} --memory 6GiB --vocab 50257", "the loss head takes"),
        (f"{MEDIUM} --flash", "there is no attention tier"),
        (f"{MEDIUM} --tflops 0.1 --bandwidth 25", "Offloading a layer is"),
        (f"{MEDIUM} --tflops 50", "needs --bandwidth"),
        (SEVEN_B, "Static state dominates"),
        (f"{SEVEN_B} --memory 80GiB", "recomputation cannot help"),
        (f"{MT_NLG} --tensor-parallel 8 --sequence-parallel --memory 1.1TB", "one of 8 devices"),
        ("--layers 1 --hidden 1 --heads 1 --seq 1", "one layer a segment"),
        ("--layers 1000 --hidden 65536 --heads 512 --seq 1048576 --memory 4000TiB", "It fits"),
    ],
)
def test_text_gives_the_answer_in_80_ascii_columns(text, arguments, phrase):
    out = text(arguments)
    assert phrase in " ".join(out.split())
    assert out.isascii()
    assert max(map(len, out.splitlines())) <= 80


def test_static_state_is_not_blamed_when_activations_dominate(text):
    assert "dominates" not in text(MEDIUM)


def test_the_least_memory_fits_when_typed_back(report):
    refused = report(f"{MEDIUM} --memory 5GiB")
    assert not any(policy["fits"] for policy in refused["policies"].values())

    def fits(memory):
        policies = report(f"{MEDIUM} --memory '{memory}'")["policies"]
        return any(policy["fits"] for policy in policies.values())

    assert fits(re.search(r"needs (\S+ GiB)", refused["verdict"])[1])
    assert fits(refused["minimum_bytes"])
    assert not fits(refused["minimum_bytes"] - 1)


@pytest.mark.parametrize("bandwidth", ["25", "25GB/s", "'25 gb'", "25e9", "200Gb/s"])
def test_bandwidth_spellings(report, bandwidth):
    assert report(f"{MEDIUM} --bandwidth {bandwidth}")["offload"]["bandwidth_bytes_per_s"] == 25e9


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--heads 15", "heads=15 does not divide hidden=1024. All heads have the same width"),
        ("--layers 0", "layers=0"),
        ("--batch -2", "batch=-2"),
        ("--hidden 1.5", "not a whole number"),
        (f"--seq {10**400}", "from 1 to"),
        ("--vocab 0", "vocab=0"),
        ("--dtype int8", "bfloat16"),
        ("--tensor-parallel 3", "does not divide heads=16"),
        ("--tensor-parallel 4 --sequence-parallel --seq 1023", "does not divide seq=1023"),
        ("--mask-bytes 0", "mask_bytes=0"),
        *((f"--memory={size}", "80GiB") for size in ("20", "0", "-1GB", "80%", "lots", "1e308TB")),
        *((f"--tflops={speed}", "TFLOPS") for speed in ("0", "-1", "nan", "inf")),
        *((f"--bandwidth={speed}", "GB/s") for speed in ("0", "-1", "nan", "inf", "fast", "5%")),
        ("--max-rho -1", "non-negative"),
        ("--plot picture.txt", ".png"),
        ("--plot ''", ".png"),
        ("--plot missing/picture.png", "Cannot write"),
        ("--colour", "unrecognized"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_gets_one_line(capsys, tmp_path, monkeypatch, arguments, phrase):
    monkeypatch.chdir(tmp_path)
    assert main(["estimate", *shlex.split(f"{MEDIUM} {arguments}")]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert len(err.splitlines()) == 1
    assert phrase in err


def python(*arguments, **options):
    options.setdefault("stdout", subprocess.PIPE)
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [("", "COMMAND"), ("guess", "estimate"), ("estimate --layers 2", "--hidden, --heads, --seq")],
)
def test_bad_usage_exits_with_one_line(arguments, phrase):
    done = python("-m", "recomp_plugin", *arguments.split())
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert phrase in done.stderr


def test_no_heavy_library_is_imported():
    done = python("-X", "importtime", "-m", "recomp_plugin", "estimate", *MEDIUM.split())
    assert done.returncode == 0
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "recomp_plugin" in imported
    assert not imported & {"torch", "numpy", "matplotlib", "networkx", "lightning", "hydra"}


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = python("-m", "recomp_plugin", "estimate", *MEDIUM.split(), stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


def test_plot_writes_a_file_and_leaves_json_clean(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report(f"{MEDIUM} --plot") == report(MEDIUM)
    assert (tmp_path / "recomp-estimate.png").read_bytes().startswith(b"\x89PNG")
    report("--layers 1 --hidden 8 --heads 1 --seq 1 --plot one.svg")
    assert "<svg" in (tmp_path / "one.svg").read_text(encoding="utf-8")


def test_plot_without_matplotlib_says_what_to_install(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["estimate", *MEDIUM.split(), "--plot", str(tmp_path / "a.png")]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


def drawn(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.get_lines()}


def test_the_picture_shows_the_reports_figures():
    estimate = Estimate(Transformer(24, 1024, 16, 1024, 8), memory_bytes=12 * 2**30)
    frontier, timeline = map(drawn, plots.draw(estimate.frontier(), estimate.timeline()).axes)
    policies = estimate.to_dict()["policies"]
    for name, policy in policies.items():
        assert frontier[name] == [[policy["total_bytes"] / 2**30, policy["overhead_flops_pct"]]]
    assert {"elementwise tier", "attention tier", "matmul tier"} <= set(frontier)
    assert frontier["budget, 12.00 GiB"][0][0] == timeline["budget, 12.00 GiB"][0][1] == 12
    after = timeline["selective, peak 11.49 GiB"]
    assert max(size for _, size in after) == policies["selective"]["total_bytes"] / 2**30


def test_a_panel_can_be_drawn_alone_from_plain_numbers():
    points = [plots.Point(900, 0), plots.Point(400, 5, "convolution")]
    (axes,) = plots.draw(plots.Frontier(points, budget_bytes=2**30)).axes
    assert drawn(axes) == {
        "convolution tier": [[900, 0], [400, 5]],
        "budget, 1.00 GiB (off scale)": [],
    }
    assert axes.get_xlim()[1] < 1000


def test_the_manual_shows_what_the_command_prints(text):
    manual = (ROOT / "docs" / "estimate.md").read_text(encoding="utf-8")
    arguments, shown = re.search(r"\$ recomp estimate (.*?)\n(.*?)```", manual, re.S).groups()
    assert text(arguments) == shown
