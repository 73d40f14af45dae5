"""Offload, and models that use streams of their own. A fixture fails any test that has a race."""

import pytest
import torch
from cuda_kit import ON_A_GPU, gpt, needs_the_simulator, plain_step, run_fresh, simgpu
from engines import attach
from support import MIB, Measured, checkpointed
from torch import nn

from recomp_plugin.devices.streams import CopyStream

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("engine")]
OFFLOADED = "recompute/offloaded_mib"
THIN = {"layers": 32, "width": 16, "heads": 2, "fused": True}


def offloading(options):
    """Steps that only fit with offload, beside one under checkpointing."""
    model, loss, _ = gpt((2, 64), **THIN)

    def late():
        torch.cuda._sleep(1 << 28)  # Every copy is then queued before its tensor has been written.
        return loss()

    with checkpointed(model.blocks):
        full = plain_step(model, late)
    with attach(model, activation_budget=int(0.75 * full.peak), **options) as handle:
        return [Measured(model, late) for _ in range(3)], full, handle.metrics


@pytest.mark.parametrize("place", ["host", "folder"])
def test_offload_keeps_the_bits_while_the_host_runs_ahead(place, tmp_path):
    steps, full, metrics = offloading({"offload": "host" if place == "host" else tmp_path})
    assert all(step.equals(full) and step.peak <= 0.75 * full.peak for step in steps)
    assert metrics[OFFLOADED] > full.peak / MIB / 5


@needs_the_simulator("see a race that does no harm this time")
@pytest.mark.parametrize("wait", ["follow_main", "hold_main"])
def test_the_simulator_finds_a_wait_that_is_left_out(wait, monkeypatch, capfd):
    monkeypatch.setattr(CopyStream, wait, lambda *_: None)
    offloading({"offload": "host"})
    assert any("aten::copy_" in race for race in simgpu.races())
    torch.cuda.synchronize()


def test_a_step_on_a_side_stream():
    model, loss, plain = gpt((1, 192), layers=6, width=32, heads=2)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with attach(model), torch.cuda.stream(stream):
        steps = [Measured(model, loss) for _ in range(3)]
    stream.synchronize()
    assert all(step.equals(plain) for step in steps) and steps[-1].peak < 0.6 * plain.peak


class Block(nn.Module):
    def __init__(self, aside):
        super().__init__()
        self.up, self.down, self.aside = nn.Linear(16, 64), nn.Linear(64, 16), aside

    def forward(self, x):
        hidden = self.up(x).tanh()
        self.aside(hidden, "within")
        return x + self.down(hidden.sin())


class Watched(nn.Module):
    """Takes statistics on a side stream, of tensors that autograd holds until backward."""

    def __init__(self, where):
        super().__init__()
        self.where, self.side, self.means = where, torch.cuda.Stream(), []
        self.blocks = nn.ModuleList(Block(self.aside) for _ in range(8))

    def aside(self, tensor, where):
        if where == self.where:
            self.side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.side), torch.no_grad():
                self.means.append(tensor.mean())

    def forward(self, x):
        main, self.means = torch.cuda.current_stream(), []
        for index, block in enumerate(self.blocks):
            self.aside(x, "between")
            if self.where == "whole layers" and index % 3 == 1:
                self.side.wait_stream(main)
                x.record_stream(self.side)
                with torch.cuda.stream(self.side):
                    x = block(x)
                main.wait_stream(self.side)
                x.record_stream(main)
            else:
                x = block(x)
        main.wait_stream(self.side)
        return x.square().mean()


@pytest.mark.parametrize("offload", [None, "host"])
@pytest.mark.parametrize("where", ["within", "between", "whole layers"])
def test_what_a_side_stream_uses_stays_for_as_long_as_in_plain_training(where, offload):
    model, x = Watched(where).cuda(), torch.randn(256, 16, device="cuda")
    plain, means = plain_step(model, lambda: model(x)), model.means
    assert not (simgpu and simgpu.races())
    share = 0.75 if where == "within" else 0.5
    with attach(model, activation_budget=int(share * plain.peak), offload=offload):
        for _ in range(3):
            step = Measured(model, lambda: model(x))
            assert step.equals(plain) and step.peak <= share * plain.peak
            assert all(map(torch.equal, model.means, means))


def test_a_side_stream_that_starts_after_the_traced_steps():
    model, x = Watched("nowhere").cuda(), torch.randn(256, 16, device="cuda")
    plain = plain_step(model, lambda: model(x))
    with attach(model, policy="full"):
        for model.where in ("nowhere", "nowhere", "within", "within"):
            assert Measured(model, lambda: model(x)).equals(plain)


ON_THE_SECOND_GPU = """
import simgpu, torch
from support import GPT, tokens
from recomp_plugin import attach

torch.cuda.set_device(1)
model, batch = GPT(width=16, heads=2).cuda(), tokens().cuda()
before = simgpu.contexts()
with attach(model, offload=sys.argv[1], engine="python") as handle:
    model(batch, batch).backward()
assert handle.metrics["recompute/offloaded_mib"] > 0
assert before == simgpu.contexts() == [1], (before, simgpu.contexts())
"""


@needs_the_simulator("list a process's contexts")
def test_a_folders_thread_opens_no_context_on_another_gpu(tmp_path):
    run_fresh(ON_THE_SECOND_GPU, tmp_path, SIM_DEVICES="2")
