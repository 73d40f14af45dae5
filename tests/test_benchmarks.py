"""The benchmark's instruments, arithmetic and command, at toy sizes. Nothing asserts a time."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import long_sequences, peers, results, table
from benchmarks.cli import main
from benchmarks.measure import measure
from benchmarks.memory import allocator_held, allocator_peak
from benchmarks.results import Result, Row
from benchmarks.suites import Case
from benchmarks.workloads import build

CPU = torch.device("cpu")
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.cuda,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
        ],
    ),
]
TINY = ["--layers", "3", "--sequence", "64", "--rounds", "1"]


@pytest.mark.parametrize("device", DEVICES)
def test_allocator_figures_can_be_counted_by_hand(device):
    def work():
        first = torch.ones(1024, device=device)
        return torch.cat([first, first])

    assert allocator_peak(work, device) == 4096 + 8192
    assert allocator_held(work, device) == 8192


def test_a_failure_leaves_no_profiler_running():
    with pytest.raises(ZeroDivisionError):
        allocator_peak(lambda: 1 / 0)
    assert allocator_peak(lambda: torch.empty(10)) == 40


def test_only_what_the_call_allocated_counts_when_freed():
    """The allocator keeps a measured block's size by its address, even once it is freed."""
    kept = []
    allocator_held(lambda: kept.extend(torch.empty(1000) for _ in range(200)))
    del kept[1:]
    kept.extend(torch.empty(1000) for _ in range(200))

    def work():
        kept.clear()
        return torch.empty(10)

    assert allocator_held(work) == 40


@pytest.mark.parametrize("name", ["gpt2-eager", "llama-flash", "bert", "large-vocab", "host-bound"])
def test_workloads_are_seeded_and_resizable(name):
    def run():
        workload = build(name, layers=2, sequence=12, batch=3)
        assert len(workload.layers) == 2
        assert workload.batch["input_ids"].shape == (3, 12)
        assert workload.model.training
        return workload.step()

    assert torch.equal(run(), run())


def test_bad_workloads_are_refused():
    with pytest.raises(ValueError, match=r"Unknown workload 'gpt3'.*gpt2-eager"):
        build("gpt3")
    with pytest.raises(ValueError, match="layers must be at least 1"):
        build("bert", layers=0)


def test_a_twin_shares_memory_but_not_modules():
    base = build("host-bound", layers=1)
    base.zero_gradients()
    twin = base.twin()
    assert twin.layers[0] is twin.model.model.layers[0] is not base.layers[0]
    twin.step()
    for ours, theirs in zip(base.model.parameters(), twin.model.parameters(), strict=True):
        assert ours.data_ptr() == theirs.data_ptr()
        assert ours.grad.any()


def test_peers_keep_what_their_recipes_say():
    base = build("llama-flash", layers=2, sequence=32, batch=1)
    held = {"plain": allocator_held(base.loss)}
    for name, install in peers.EAGER.items():
        twin = base.twin()
        install(twin)
        held[name] = allocator_held(twin.loss)
    assert held["full"] < held["every-2"] < held["plain"]
    assert held["full"] < held["sac-attention"] < held["sac-half"] < held["sac-matmul"]
    # q, v, gate and down, against k, o and up: the widths of what each recipe adds.
    token = 2 * 32 * 4
    assert held["sac-half"] - held["sac-attention"] == token * (256 + 128 + 704 + 256)
    assert held["sac-matmul"] - held["sac-half"] == token * (128 + 256 + 704)


@pytest.mark.parametrize("device", DEVICES)
def test_the_plugin_is_run_at_a_peers_peak(device):
    case = Case("toy", "main", "gpt2-eager", ("every-2",), layers=2, sequence=128, idle=True)
    rows = {row.name: row for row in measure(case, torch.device(device), rounds=1)}
    names = ["plain", "every-2", "plugin", "plugin, nothing to drop", "plugin at every-2"]
    assert list(rows) == names
    assert all(row.exact is not False and row.seconds for row in rows.values())
    matched = rows["plugin at every-2"]
    assert matched.budget_bytes == int(1.02 * rows["every-2"].peak_bytes)
    assert matched.highest_peak_bytes <= matched.budget_bytes < rows["plain"].peak_bytes


def test_the_exactness_check_can_fail(monkeypatch):
    def nudge(workload):
        weight = workload.model.lm_head.weight
        weight.register_hook(lambda gradient: torch.nextafter(gradient, 2 * gradient))

    monkeypatch.setitem(peers.PEERS, "full", nudge)
    rows = measure(Case("toy", "main", "host-bound", ("full",), layers=2), CPU, rounds=1)
    assert [row.exact for row in rows] == [True, False, True]


def example(name="toy", ours=1.1):
    rows = [
        Row("plain", "plain", peak_bytes=1000, seconds=1.0),
        Row("full", "peer", peak_bytes=200, seconds=1.5),
        Row("every-2", "peer", peak_bytes=500, seconds=1.3),
        Row("compile-0.5", "compiled", peak_bytes=400, seconds=0.9),
        Row("plugin at full", "plugin", "full", 204, 200, 200, seconds=1.3),
        Row("plugin at every-2", "plugin", "every-2", 510, 500, 500, seconds=ours),
        Row("plugin at compile-0.5", "plugin", "compile-0.5", 408, 400, 409, seconds=1.2),
        Row("sac-half", "peer", error="OutOfMemoryError: no room"),
    ]
    return Result(name, "main", {"layers": 2}, "a processor", 9, "python -m benchmarks", rows)


def test_overhead_share_sums_over_eager_peers():
    assert results.overhead_share([example()]) == pytest.approx((0.3 + 0.1) / (0.5 + 0.3))
    assert results.overhead_share([example(), example(ours=1.3)]) == pytest.approx(1.0 / 1.6)
    assert results.overhead_share([]) is None


def test_the_table_owns_up():
    text = table.section(example())
    assert "compile-0.5 is faster: 0.90× against 1.20×" in text
    assert "full is faster" not in text
    assert "plugin at compile-0.5 passed its budget" in text
    assert "sac-half did not run. OutOfMemoryError" in text


def test_results_merge_by_name_and_can_be_redrawn(tmp_path):
    path = tmp_path / "benchmark-results.json"
    for result in (example("first"), example("second"), example("first", ours=1.2)):
        results.merge(path, result)
    assert results.load(path) == {"first": example("first", 1.2), "second": example("second")}
    assert main(["--report-only", "--out", str(tmp_path)]) == 0
    text = path.with_suffix(".md").read_text(encoding="utf-8")
    assert "### first" in text and "### second" in text and "(benchmark-main.png)" in text
    assert (tmp_path / "benchmark-main.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--workloads", "gpt3"], "gpt2-eager"),
        (["--rounds", "0"], "1 or more"),
        (["--suites", "gpu", "--device", "cpu"], "needs CUDA"),
        (["--report-only"], "no results"),
    ],
)
def test_bad_arguments_are_refused(argv, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as refusal:
        main([*argv, "--out", str(tmp_path)])
    assert refusal.value.code == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_broken_results_file_is_refused_before_measuring(tmp_path, capsys):
    (tmp_path / "benchmark-results.json").write_text('{"cut": ')
    with pytest.raises(SystemExit):
        main(["--out", str(tmp_path)])
    assert "Delete it" in capsys.readouterr().err


def run_command(folder, *argv):
    command = [sys.executable, "-m", "benchmarks", *TINY, *argv, "--out", str(folder)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [result] = json.loads((folder / "benchmark-results.json").read_text(encoding="utf-8"))
    assert str(folder) not in result["command"]
    return {row["name"]: row for row in result["rows"]}


@pytest.mark.slow
def test_the_command_runs(tmp_path):
    rows = run_command(tmp_path, "--workloads", "host-bound", "--peers", "every-2")
    assert rows["plugin, max_rho=8"]["peak_bytes"] < rows["plain"]["peak_bytes"]


@pytest.mark.slow
def test_each_compiled_peer_gets_its_own_budget(tmp_path):
    argv = ["--workloads", "llama-flash", "--peers", "compile-0.5", "compile-0.1"]
    rows = run_command(tmp_path, *argv, "--sequence", "512")
    peaks = [rows[name]["peak_bytes"] for name in ("compile-0.1", "compile-0.5", "plain")]
    assert peaks[0] < peaks[1] < peaks[2]


@pytest.mark.parametrize(
    ("name", "millions", "layers"),
    [
        ("llama-1b", 1236, 16),
        ("llama-8b-lora", 8072, 32),
        ("qwen-0.6b", 596, 28),
        ("qwen-moe", 2275, 12),
        ("gpt2-medium", 355, 24),
        ("bert-base", 109, 12),
        ("vit-large", 303, 24),
        ("resnet50-224", 24, 16),
    ],
)
def test_the_gpu_workloads_have_their_real_sizes(name, millions, layers):
    workload = build(name, device="meta")
    assert round(sum(p.numel() for p in workload.model.parameters()) / 1e6) == millions
    assert len(workload.layers) == layers


@pytest.mark.slow
def test_the_long_sequence_table_ranks_the_ways(tmp_path):
    workload = build("large-vocab", layers=3, sequence=256, batch=2)
    rows = long_sequences.measure(workload, str(tmp_path), rounds=1)
    sizes = {name: size for name, size, seconds in rows if seconds > 0}
    ways = ["checkpointing", "plugin", "plugin, `exact=False`", "plugin, both"]
    assert all(sizes[more] > sizes[less] for more, less in itertools.pairwise(ways))
