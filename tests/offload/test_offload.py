"""Offload to a folder: a lower peak, the same bits, and clear errors."""

import multiprocessing
import os
import resource
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from disks import disk_of
from engines import assert_ran, attach
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GPT, Measured, checkpointed, count_in_step, tokens
from torch import nn

from recomp_plugin import BudgetError, ConfigError, Options
from recomp_plugin.offload.space import Space

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
HERE = Path(__file__).parent
SCRIPT = [sys.executable, HERE / "resident_size.py"]
PATHS = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2]))}
OFFLOADED = "recompute/offloaded_mib"


def thin(layers=24, shape=(4, 128)):
    model, batch = GPT(layers, width=32, heads=2, fused=True, dropout=0), tokens(*shape)
    return model, lambda: model(batch, batch)


def test_a_thin_model_fits_far_below_full_checkpointing(engine, tmp_path):
    model, loss = thin(64)
    with checkpointed(model.blocks):
        full = Measured(model, loss)
    budget = int(0.4 * full.peak)
    with attach(model, activation_budget=budget, offload=tmp_path) as handle:
        for _ in range(3):
            step = Measured(model, loss)
            assert step.equals(full) and step.peak <= budget
    assert_ran(handle.plan)
    plan = handle.plan.to_dict()
    spans = sum(span["bytes"] for span in plan["spans"] if span["decision"] == "offload")
    assert spans == plan["offloaded_bytes"] == handle.metrics[OFFLOADED] * 2**20 > full.peak / 2
    assert plan["activation_peak_bytes"] == pytest.approx(step.peak, rel=0.05)


@pytest.mark.slow
def test_the_process_itself_is_smaller(tmp_path):
    def growth(*arguments):
        command = [*SCRIPT, *map(str, arguments)]
        return int(subprocess.check_output(command, text=True, env=PATHS).split()[-1])

    # The budget counts tensors, so it comes from the allocator: resident size includes gaps.
    model, loss = thin(64, (128, 64))
    with checkpointed(model.blocks):
        budget = int(0.4 * Measured(model, loss).peak)
    assert growth(budget, tmp_path) < 0.4 * growth()


def test_the_link_is_used_before_matmuls_and_not_at_all_with_room(tmp_path):
    model, batch = GPT(layers=8, width=256, heads=4, fused=True, dropout=0), tokens(2, 128)

    def loss():
        return model(batch, batch)

    plain, products = Measured(model, loss), count_in_step(loss, "mm")
    counts = {}
    for share, folder in ((0.5, None), (0.5, tmp_path), (1.1, tmp_path)):
        budget = int(share * plain.peak)
        with attach(model, activation_budget=budget, offload=folder, cost="flops") as handle:
            assert Measured(model, loss).equals(plain)
            counts[share, folder] = count_in_step(loss, "mm"), handle.metrics.get(OFFLOADED)
    assert counts[0.5, None][0] > products and counts[0.5, None][1] is None
    assert counts[0.5, tmp_path][0] == products and counts[0.5, tmp_path][1] > 0
    assert counts[1.1, tmp_path] == (products, 0)


def test_a_slow_disk_is_left_alone_where_recomputation_fits(tmp_path):
    model, loss = thin(4)
    plain, moved = Measured(model, loss), {}
    budget = int(0.6 * plain.peak)
    for speed in (1e3, 1e12):
        with disk_of(speed), attach(model, activation_budget=budget, offload=tmp_path) as handle:
            for _ in range(3):
                step = Measured(model, loss)
                assert step.equals(plain) and step.peak <= budget
        moved[speed] = handle.metrics[OFFLOADED]
    assert moved[1e3] == 0 < moved[1e12]


class Scribbling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(2) * gradient


class Residual(nn.Module):
    """Saves its own output, as a ResNet's block does, and so does the next one."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return (x + self.second(Scribbling.apply(self.first(x).tanh() * 1))).relu()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Residual() for _ in range(24))

    def forward(self, x, held):
        for index, block in enumerate(self.blocks):
            x = block(x)
            held += [x] * (index % 8 == 0)
        return x.sum() + sum(each.mean() for each in held)


@pytest.mark.parametrize("use", ["once", "twice", "abandoned"])
def test_held_outputs_and_custom_functions(engine, tmp_path, use):
    model, x, held = Stack(), torch.randn(256, 64), []

    def loss():
        if use == "abandoned":
            model(x, [])
        held.clear()
        value = model(x, held)
        if use == "twice":
            value.backward(retain_graph=True)
        return value

    plain, outputs = Measured(model, loss), [each.detach() for each in held]
    budget = int((1.05 if use == "twice" else 0.25) * plain.peak)
    is_named = pytest.warns(UserWarning, match="not known to be pure: test_offload.Scribbling")
    with is_named, attach(model, activation_budget=budget, offload=tmp_path):
        for _ in range(3):
            step = Measured(model, loss)
            assert step.equals(plain) and step.peak <= budget
            assert all(map(torch.equal, held, outputs))


def test_backward_can_come_after_remove(engine, tmp_path):
    model, loss = thin(4)
    plain = Measured(model, loss)

    def removed():
        with attach(model, policy="full", offload=tmp_path):
            return loss()

    assert Measured(model, removed).equals(plain)


def files_in(folder):
    links = Path("/proc/self/fd").iterdir()
    return [link for link in links if link.exists() and os.readlink(link).startswith(str(folder))]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_private_has_no_name_and_keeps_to_its_limit(tmp_path):
    model, loss = thin()
    with attach(model, offload=tmp_path, offload_limit="500KiB") as handle:
        loss().backward()
        (file,) = files_in(tmp_path)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600 and file.stat().st_nlink == 0
        assert 400 * 1024 < file.stat().st_size <= 500 * 1024
        assert not os.listdir(tmp_path)
    assert not files_in(tmp_path) and handle.metrics[OFFLOADED] > 0.4


@pytest.mark.slow
def test_a_killed_process_leaves_nothing(tmp_path):
    command = [*SCRIPT, "1GB", tmp_path, "kill"]
    assert subprocess.run(command, check=False, env=PATHS).returncode == -signal.SIGKILL
    assert not os.listdir(tmp_path)


def test_a_limit_that_is_too_small_is_named(tmp_path):
    model, loss = thin()
    options = {"activation_budget": "1.5MiB", "offload": tmp_path}
    with attach(model, **options):
        loss().backward()
    with attach(model, offload_limit="64KiB", **options), pytest.raises(BudgetError) as refusal:
        loss().backward()
    assert "With a higher offload_limit it is" in str(refusal.value)


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_folder_that_fills_up_loses_nothing(engine, tmp_path, capsys):
    model, loss = thin(8)
    plain = Measured(model, loss)
    model.zero_grad()
    with attach(model, offload=tmp_path):
        with files_of_at_most(200_000), pytest.raises(ConfigError, match="has free space") as error:
            loss().backward()
        assert str(tmp_path) in str(error.value)
        assert all(map(torch.equal, (p.grad for p in model.parameters()), plain.state))
        assert Measured(model, loss).equals(plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "no/such/folder"}, "no/such/folder': No such file"),
        ({"offload": __file__}, "Not a directory"),
        ({"offload": "/proc"}, "can be written"),
        ({"offload": ".", "offload_limit": "900TB"}, "has only .* free. Lower it"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused_at_once(options, message):
    model, _ = thin(2)
    with pytest.raises(ConfigError, match=message):
        attach(model, **options)
    assert "forward" not in vars(model)


def test_host_is_refused_for_a_model_on_the_cpu():
    model, loss = thin(2)
    with pytest.raises(ConfigError, match="Give a folder instead"), attach(model, offload="host"):
        loss()


@pytest.mark.parametrize(
    "options",
    [
        {"offload": True},
        {"offload": ""},
        {"offload_limit": "1GB"},
        {"offload": "host", "offload_limit": 12},
        {"offload": "host", "policy": "sqrt"},
        {"exact": "no"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ConfigError, match=list(options)[-1]):
        Options(**options)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("steps_before", [0, 2])
def test_forked_processes_each_offload_by_themselves(engine, tmp_path, steps_before):
    model, _ = thin(12)
    losses = [lambda b=b: model(b, b) for b in (tokens(4, 128).roll(n, 1) for n in range(3))]
    plains = [Measured(model, loss) for loss in losses]

    def train(index):
        for _ in range(4):
            assert Measured(model, losses[index]).equals(plains[index])
        assert handle.metrics[OFFLOADED] > 0

    with attach(model, activation_budget=plains[0].peak // 8, offload=tmp_path) as handle:
        for _ in range(steps_before):
            losses[0]().backward()
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=train, args=(n,), daemon=True) for n in (1, 2)]
        for child in children:
            child.start()
        train(0)
        for child in children:
            child.join(120)
    assert [child.exitcode for child in children] == [0, 0]


def test_no_thread_is_left(tmp_path):
    model, loss = thin(2)
    with attach(model, offload=tmp_path) as handle:
        loss().backward()
        thread = handle._session._controller._link._thread._threads.copy().pop()
    thread.join(5)
    assert not thread.is_alive()


@settings(derandomize=True, max_examples=50, database=None)
@given(st.lists(st.integers(-5, 40), max_size=40))
def test_space_never_overlaps_and_loses_no_byte(requests):
    space, taken = Space(100), []
    for size in requests:
        if size > 0:
            extents = space.take(size)
            assert (extents is None) == (size > 100 - sum(len(e) for each in taken for e in each))
            taken += [extents] if extents else []
        elif taken:
            space.give_back(taken.pop(size % len(taken)))
        used = [byte for each in taken for extent in each for byte in extent]
        assert len(set(used)) == len(used) and set(used) <= set(range(100))
