"""Options as people type them, and reports as they read them."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
from support import GPT, tokens

from recomp_plugin import ConfigError, Options, attach
from recomp_plugin.devices import host_memory
from recomp_plugin.report.text import printable
from recomp_plugin.sizes import parse_size

METRICS = (
    "peak_mib predicted_peak_mib budget_mib kept_mib freed_mib overhead_flops_pct "
    "overhead_time_pct step_ms"
)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("20GiB", 20 * 2**30),
        ("20 gb", 20 * 10**9),
        ("1.5G", 15 * 10**8),
        (" 512Mi ", 2**29),
        ("80%", 800),
        ("2e10", 2 * 10**10),
        (2e10, 2 * 10**10),
        ("2_000_000", 2 * 10**6),
        ("4096 bytes", 4096),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text, "memory_budget").resolve(1000) == size


@pytest.mark.parametrize(
    "text",
    [20, "20", 0, 0.8, "-1GB", "150%", "0%", "", "1,5GB", "lots", True, float("nan"), "inf", []],
)
def test_senseless_sizes_are_refused_with_the_accepted_forms(text):
    with pytest.raises(ConfigError, match=r"memory_budget=.*'20GiB'.*'80%'"):
        Options(memory_budget=text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "smart"}, "policy='smart'.*selective, attention, full, sqrt, none"),
        ({"max_rho": -1}, "max_rho=-1.*non-negative"),
        ({"max_rho": float("nan")}, "max_rho"),
        ({"cost": "money"}, "cost='money'.*time, flops"),
        ({"layers": []}, "layers takes"),
        ({"budget": "1GB"}, "Unknown option 'budget'.*memory_budget"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        attach(GPT(layers=2), **options)


def test_importing_the_package_loads_no_torch():
    script = "import recomp_plugin, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_container_limits_are_read(tmp_path):
    files = {
        "membership": "4:memory:/old\n0::/outer/inner",
        "outer/memory.max": "1000",
        "outer/memory.current": "700",
        "outer/memory.stat": "anon 500\ninactive_file 200",
        "outer/inner/memory.max": "max",
        "outer/inner/memory.current": "10",
        "memory/old/memory.limit_in_bytes": "900",
        "memory/old/memory.usage_in_bytes": "100",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(host_memory.container_limits(tmp_path, tmp_path / "membership")) == [
        (900, 800),
        (1000, 500),
    ]


def test_setup_and_the_first_step_are_reported(capsys):
    model, batch = GPT(), tokens()
    with attach(model) as handle:
        setup = capsys.readouterr().out
        for words in ("4 layers of Block (blocks.0-3)", "Static state", "Device limit"):
            assert words in setup
        assert len(setup.splitlines()) <= 6 and "Provisional" not in setup
        assert "Provisional" in str(handle.plan)
        assert handle.metrics == {}
        model(batch, batch).backward()
        assert "attention scores" in capsys.readouterr().out
        model(batch, batch).backward()
        assert capsys.readouterr().out == ""
        assert list(handle.metrics) == [f"recompute/{name}" for name in METRICS.split()]
        assert all(value > 0 for value in handle.metrics.values())


def test_a_report_does_not_land_inside_a_progress_bar(capsys):
    from tqdm import tqdm

    model, batch = GPT(layers=2), tokens(1, 8)
    with attach(model), tqdm(total=2, file=sys.stdout, bar_format="BAR"):
        model(batch, batch).backward()
    before, _, after = capsys.readouterr().out.partition("Peak now")
    assert before.endswith("\r") and "BAR" in before and "BAR" in after


def test_reports_print_to_a_stream_that_knows_no_greek():
    model, batch, stream = GPT(layers=2), tokens(1, 8), io.TextIOWrapper(io.BytesIO(), "ascii")
    with redirect_stdout(stream), attach(model) as handle:
        model(batch, batch).backward()
        print(printable(str(handle.plan)), flush=True)
    assert b"rho" in stream.buffer.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"policy": "attention"},
        {"policy": "full"},
        {"policy": "sqrt"},
        {"activation_budget": "4MB"},
    ],
)
def test_rows_add_up_to_the_totals(options):
    model, batch = GPT(), tokens()
    with attach(model, **options) as handle:
        model(batch, batch).backward()
    plan = json.loads(json.dumps(handle.plan.to_dict()))
    kept = [span for span in plan["spans"] if span["decision"] == "keep"]
    dropped = [span for span in plan["spans"] if span["decision"] != "keep"]
    assert sum(span["bytes"] for span in kept) == plan["kept_bytes"]
    assert sum(span["bytes"] for span in dropped) == plan["freed_bytes"]
    assert sum(span["flops"] for span in dropped) == plan["replayed_flops"]
    assert sum(tier["freed_bytes"] for tier in plan["tiers"]) == plan["freed_bytes"]
    # What no layer owns is a small remainder, not a place where errors hide.
    assert sum(abs(s["bytes"]) for s in dropped if not s["layers"]) < 0.03 * plan["freed_bytes"]
    assert all(span["reason"] and span["bytes"] >= 0 for span in plan["spans"])
    assert {"qkv", "up"} <= {name for span in plan["spans"] for name in span["modules"]}
    text = str(handle.plan)
    assert max(map(len, text.splitlines())) <= 80
    assert "blocks.0-3, each:" in text or "activation_budget" in options


def test_a_matmuls_rho_is_twice_its_depth_over_its_element_size():
    model, batch = GPT(width=128, fused=True, dropout=0.0), tokens()
    with attach(model) as handle:
        model(batch, batch).backward()
    spans = handle.plan.to_dict()["spans"]
    assert {round(s["rho"]) for s in spans if s["operators"] == ["addmm"]} == {2 * 128 // 4}
