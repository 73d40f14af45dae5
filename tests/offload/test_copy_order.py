"""The order of stream calls, on a CPU whose second stream takes every liberty that it is left.

A copy runs when the main stream waits for it, and no sooner. Memory is spoilt once it is let go.
And a copy that has not waited for the main stream overtakes it: it reads bytes that are not yet
written, or has its own overwritten by the memory's last user.
"""

import mmap
import weakref
from types import SimpleNamespace

import pytest
import torch
from engines import attach
from support import GPT, Measured, tokens

from recomp_plugin import ConfigError, RebuildError
from recomp_plugin._torch.modes import kernels_only
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.tape.storage import geometry_of, view_storage

WAITS = ["send", "release", "fetch", "use"]
SPOILT = 0x55


class LateStream:
    def __init__(self, without=None, pinnable=1 << 40):
        self.without, self.pinnable = without, pinnable
        self.host, self.queue, self.calls = set(), [], set()
        self.has_followed = False

    def pinned(self, size):
        self.pinnable -= size
        if self.pinnable < 0:
            raise RuntimeError("CUDA error: out of memory")
        # Not from the heap, which stands for the device's.
        chunk = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        self.host.add(id(chunk.untyped_storage()))
        return chunk

    def follow_main(self):
        self.has_followed = True

    def seconds_to_copy(self, target, source):
        return 1e-9

    def copy(self, pairs):
        is_send = id(pairs[0][0].untyped_storage()) in self.host
        kind = "send" if is_send else "fetch"
        overtakes, self.has_followed = not self.has_followed or kind == self.without, False
        self.calls.add(kind)
        # The stream holds no memory alive.
        places = [
            [(weakref.ref(t.untyped_storage()), geometry_of(t)) for t in pair] for pair in pairs
        ]
        for target, _ in pairs:
            target.fill_(SPOILT)
        event = SimpleNamespace(wait="release" if is_send else "use")
        self.queue.append((event, places, overtakes))
        return event

    def hold_main(self, event):
        self.calls.add(event.wait)
        while event.wait != self.without and any(entry[0] is event for entry in self.queue):
            _, places, overtakes = self.queue.pop(0)
            for pair in places:
                if not overtakes and all(storage() is not None for storage, _ in pair):
                    with kernels_only():
                        target, source = (view_storage(storage(), at) for storage, at in pair)
                        target.copy_(source)


@pytest.fixture
def with_stream(monkeypatch):
    return lambda stream: monkeypatch.setattr(Cpu, "copy_stream", lambda _: stream)


def setup():
    model, batch = GPT(layers=12, width=32, heads=2, fused=True, dropout=0), tokens(4, 128)

    def loss():
        return model(batch, batch)

    return model, loss, Measured(model, loss)


@pytest.mark.filterwarnings("ignore::recomp_plugin.RecomputeWarning")
@pytest.mark.parametrize("without", [None, *WAITS])
def test_every_wait_is_needed_and_together_they_suffice(engine, with_stream, without):
    model, loss, plain = setup()
    with_stream(stream := LateStream())
    budget = plain.peak // 4
    with attach(model, activation_budget=budget, offload="host", offload_limit="16MiB") as handle:
        assert Measured(model, loss).equals(plain)
        stream.without = without
        step = Measured(model, loss)
    assert step.equals(plain) == (without is None)
    assert step.peak <= budget and handle.metrics["recompute/offloaded_mib"] > 1
    assert stream.calls == set(WAITS)


def test_a_learning_step_notices_a_spoilt_copy(with_stream):
    model, loss, _ = setup()
    with_stream(LateStream("release"))
    with attach(model, offload="host", offload_limit="16MiB"), pytest.raises(RebuildError):
        loss().backward()


def test_pinned_memory_that_runs_out_loses_nothing(with_stream):
    model, loss, plain = setup()
    with_stream(LateStream(pinnable=0))
    model.zero_grad()
    with attach(model, offload="host"), pytest.raises(ConfigError, match="lower offload_limit"):
        loss().backward()
    assert all(map(torch.equal, (p.grad for p in model.parameters()), plain.state))


class Staging(LateStream):
    """For a folder, whose thread waits for each of its own copies."""

    def copy(self, pairs):
        self.has_followed = True
        event = super().copy(pairs)
        event.synchronize = lambda: self.hold_main(event)
        return event


def test_a_folder_is_reached_through_pinned_memory(with_stream, tmp_path):
    model, loss, plain = setup()
    with_stream(stream := Staging())
    with attach(model, offload=tmp_path):
        assert Measured(model, loss).equals(plain)
    assert stream.calls == set(WAITS)
