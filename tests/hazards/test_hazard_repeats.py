"""Kernels and generators that would not give a replay the bits of the forward."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from engines import attach
from torch import nn

from recomp_plugin import RebuildError, devices
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.devices.cuda import Cuda
from recomp_plugin.planning.cache import PlanCache


class Scaled(nn.Module):
    """Its output is linear in a weight of ones, so that weight's gradient must equal it."""

    def __init__(self, make):
        super().__init__()
        self.weight, self.make = nn.Parameter(torch.ones(1, 4, 16, 16)), make

    def forward(self, x):
        return self.weight * self.make(x)


class Parallel(nn.ModuleList):
    def __init__(self, make):
        super().__init__(Scaled(make) for _ in range(3))

    def forward(self, x):
        return [layer(x) for layer in self]

    def backward_sees_the_forwards_bits(self, x=None):
        self.zero_grad()
        outputs = self(torch.ones(1, 4, 16, 16) if x is None else x)
        sum(output.sum() for output in outputs).backward()
        return all(torch.equal(m.weight.grad, y) for m, y in zip(self, outputs, strict=True))


def reasons(plan):
    return " ".join(span["reason"] for span in plan.to_dict()["spans"])


@contextmanager
def unrepeatable_convolutions():
    """In place of cuDNN with atomics: a kernel whose last digits differ from call to call."""
    calls = iter(range(10**9))

    def kernel(x, weight, *_):
        return x + 1e-3 * next(calls)

    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", kernel, "CPU")
    try:
        yield
    finally:
        library._destroy()


def test_a_kernel_that_does_not_repeat_is_kept():
    filters = torch.ones(4, 4, 1, 1)
    model = Parallel(lambda x: F.conv2d(x, filters).sin())
    with unrepeatable_convolutions(), attach(model, policy="full") as handle:
        assert all(model.backward_sees_the_forwards_bits() for _ in range(3))
        # Away from the traced path too.
        for layer in model:
            layer.make = lambda x: F.conv2d(F.conv2d(x.cos(), filters), filters)
        assert all(model.backward_sees_the_forwards_bits() for _ in range(4))
        assert "other bits" in reasons(handle.plan)


class WithCudnnRules(Cpu):
    kernel_flags, why_unrepeatable = Cuda.kernel_flags, Cuda.why_unrepeatable


@pytest.mark.parametrize(
    ("flags", "transposed", "reason"),
    [
        ({}, False, None),
        ({}, True, "transposed convolution"),
        ({"deterministic": True}, True, None),
        ({"benchmark": True}, False, "cudnn.benchmark"),
        ({"benchmark": True, "deterministic": True}, False, "cudnn.benchmark"),
    ],
)
def test_convolutions_are_kept_where_cudnn_may_not_repeat(flags, transposed, reason, monkeypatch):
    monkeypatch.setitem(devices.DEVICES, "cpu", WithCudnnRules)
    devices.device_for.cache_clear()
    convolve, filters = F.conv_transpose2d if transposed else F.conv2d, torch.randn(4, 4, 1, 1)
    model = Parallel(lambda x: convolve(x, filters))
    try:
        with attach(model, policy="full") as handle:
            assert model.backward_sees_the_forwards_bits()
            with torch.backends.cudnn.flags(enabled=True, **flags):
                assert all(model.backward_sees_the_forwards_bits() for _ in range(2))
    finally:
        devices.device_for.cache_clear()
    assert (handle.plan.to_dict()["freed_bytes"] == 0) == bool(reason)
    assert reason is None or reason in reasons(handle.plan)


@contextmanager
def drawing_thread():
    """As augmentation in a loader's thread does. Gives the first number of each of its draws."""
    stop, drawn, interval = threading.Event(), [], sys.getswitchinterval()

    def draw():
        while not stop.is_set():
            drawn.append(torch.rand(256, dtype=torch.float64)[0].item())
            time.sleep(1e-4)

    thread = threading.Thread(target=draw)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield drawn
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def wait_for_more(drawn):
    """Two more, since the first may have been made already."""
    wanted, deadline = len(drawn) + 2, time.monotonic() + 60
    while len(drawn) < wanted:
        assert time.monotonic() < deadline, "the thread has stopped"
        time.sleep(1e-4)


DRAWS = {"dropout": lambda x: F.dropout(x, 0.5), "noise": torch.randn_like}


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("starts_late", [False, True])
def test_another_thread_may_draw_from_the_generator(draw, starts_late):
    model = Parallel(DRAWS[draw])
    with attach(model, policy="full") as handle:
        for _ in range(3 * starts_late):
            assert model.backward_sees_the_forwards_bits()
        with drawing_thread() as drawn:
            # The scheduler could keep the thread out of every stretch that is watched.
            hook = model[0].weight.register_hook(lambda _: wait_for_more(drawn))
            assert model.backward_sees_the_forwards_bits()
            hook.remove()
            assert all(model.backward_sees_the_forwards_bits() for _ in range(60))
        assert "another thread" in reasons(handle.plan)
    assert len(set(drawn)) == len(drawn), "a replay rewound the other thread's draws"


@pytest.mark.parametrize("draw", DRAWS)
def test_a_thread_that_draws_only_during_planning_is_noticed(draw, monkeypatch):
    model, learn = Parallel(DRAWS[draw]), PlanCache.learn
    with ThreadPoolExecutor(1) as loader:
        loader.submit(int).result()

        def learn_beside_a_draw(*args):
            loader.submit(torch.rand, 1).result()
            return learn(*args)

        monkeypatch.setattr(PlanCache, "learn", learn_beside_a_draw)
        with attach(model, policy="full") as handle:
            assert all(model.backward_sees_the_forwards_bits() for _ in range(3))
    assert "another thread" in reasons(handle.plan)


def test_an_idle_thread_changes_no_plan():
    plans, stop = [], threading.Event()
    for thread in (None, threading.Thread(target=stop.wait)):
        model = Parallel(DRAWS["dropout"])
        thread and thread.start()
        with attach(model, policy="full", cost="flops") as handle:
            assert all(model.backward_sees_the_forwards_bits() for _ in range(3))
        plans.append(handle.plan.to_dict())
    stop.set()
    thread.join()
    assert plans[0] == plans[1]


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_draw_that_slips_in_unforeseen_is_never_silent():
    """The generator moves between the reading of its state and the kernel, in a planned step."""
    model, original = (
        Parallel(DRAWS["dropout"]),
        torch.library.get_kernel("aten::bernoulli_.float", "CPU"),
    )
    intruders = []

    def kernel(keys, *args, **kwargs):
        if intruders and kwargs.get("generator") is None:
            torch.rand(1)
        return original.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    library.impl("bernoulli_.float", kernel, "CPU", with_keyset=True)
    try:
        with attach(model, policy="full"):
            assert all(model.backward_sees_the_forwards_bits() for _ in range(2))
            intruders.append(1)
            with pytest.raises(RebuildError, match="another thread"):
                model.backward_sees_the_forwards_bits()
    finally:
        library._destroy()
