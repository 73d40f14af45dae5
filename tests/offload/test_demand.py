"""A place that is too small for what must be offloaded is named before it is filled."""

import re
import shutil

import psutil
import pytest
from engines import attach
from support import GPT, Measured, tokens
from test_copy_order import LateStream

from recomp_plugin import BudgetError, ConfigError
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.offload import links

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
LAYERS, BATCH = 24, tokens(4, 128)
# A layer's input, which is all that it keeps in a learning step.
KEPT = 4 * BATCH.numel() * 32
SENT, TIGHT = (LAYERS - 1) * KEPT, 24 * KEPT


@pytest.fixture
def model():
    return GPT(LAYERS, width=32, heads=2, fused=True, dropout=0)


@pytest.fixture
def disk_with(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)
    return lambda free: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=free)
    )


def figures(error):
    return [int(size) for size in re.findall(r"(\d+) bytes", str(error.value))]


def test_the_host_is_refused_before_anything_is_pinned(model, monkeypatch):
    stream, memory = LateStream(), psutil.virtual_memory()
    monkeypatch.setattr(Cpu, "copy_stream", lambda _: stream)
    monkeypatch.setattr(links, "host_memory", lambda: links.Memory(memory.total, 8 * KEPT))
    is_refused = pytest.raises(ConfigError, match="free some host memory, offload to a folder")
    with attach(model, activation_budget=TIGHT, offload="host"), is_refused as error:
        model(BATCH, BATCH)
    least, available, most = figures(error)
    assert available == 4 * KEPT < least <= most == SENT and not stream.host


def test_the_limit_that_a_refusal_names_works(model, disk_with, tmp_path):
    plain, options = Measured(model, lambda: model(BATCH, BATCH)), {"offload": tmp_path}
    disk_with(SENT + KEPT)
    is_refused = pytest.raises(ConfigError, match=f"Set offload_limit={SENT},")
    with attach(model, activation_budget=TIGHT, **options), is_refused:
        model(BATCH, BATCH)
    with attach(model, activation_budget=TIGHT, offload_limit=SENT, **options):
        assert Measured(model, lambda: model(BATCH, BATCH)).equals(plain)


def test_a_disk_that_has_filled_since_setup_is_noticed(model, disk_with, tmp_path):
    with attach(model, activation_budget=TIGHT, offload=tmp_path):
        disk_with(4 * KEPT)
        with pytest.raises(ConfigError, match="use a larger disk"):
            model(BATCH, BATCH)


@pytest.mark.parametrize("exact", [True, False])
def test_the_smallest_budget_that_a_small_disk_allows_is_not_refused(
    model, disk_with, tmp_path, exact
):
    options = {"offload": tmp_path, "exact": exact}
    disk_with(18 * KEPT)
    is_refused = pytest.raises(BudgetError, match=f"the layers have {SENT} bytes")
    limits = {"activation_budget": KEPT, "offload_limit": 9 * KEPT}
    with attach(model, **limits, **options), is_refused as error:
        model(BATCH, BATCH).backward()
    with attach(model, activation_budget=error.value.minimum_bytes, **options) as handle:
        model(BATCH, BATCH).backward()
    assert 0 < handle.metrics["recompute/offloaded_mib"] * 2**20 < SENT / 2


def test_layers_that_shrink_their_input_are_not_refused(model, disk_with, tmp_path):
    for block in model.blocks:
        block.register_forward_hook(lambda _, __, x: x[:, : x.shape[1] * 3 // 4 + 1].clone())
    disk_with(17 * KEPT)
    with attach(model, activation_budget=TIGHT, offload=tmp_path):
        model(BATCH).sum().backward()
