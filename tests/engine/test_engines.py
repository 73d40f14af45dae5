"""What the native engine costs in Python, and how it shares a model with the Python engine."""

import gc
import sys

import pytest
import torch
from hazard_kit import Stack, assert_same, train
from support import GPT, tokens
from torch import nn

from benchmarks.workloads import build
from recomp_plugin import ConfigError, attach
from recomp_plugin.tape.recorder import can_overwrite
from recomp_plugin.tape.tape import Tape


def python_calls(step):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
    try:
        step()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("name", ["host-bound", "host-bound-autocast"])
@pytest.mark.parametrize("options", [{"max_rho": 8}, {"policy": "full"}, {"policy": "sqrt"}])
def test_a_planned_step_adds_at_most_forty_python_calls_a_layer(name, options):
    gc.collect()  # A handle that an earlier test has forgotten would be told of every backward.
    workload = build(name)
    workload.step()
    plain = python_calls(workload.step)
    with attach(workload.model, engine="native", **options) as handle:
        for _ in range(3):
            workload.step()
        added = python_calls(workload.step) - plain
        assert len(handle.plan.to_dict()["native_layers"]) == len(workload.layers)
    assert 0 < added <= 40 * len(workload.layers)


def test_a_scalar_on_another_device_is_never_overwritten_by_a_rebuild():
    assert can_overwrite(torch.ones(()), torch.ones(()))
    assert not can_overwrite(torch.ones(()), torch.ones((), device="meta"))


def test_an_unknown_engine_is_refused():
    with pytest.raises(ConfigError, match=r"engine='fast' is unknown.*auto, native, python"):
        attach(GPT(layers=2), engine="fast")


@pytest.mark.parametrize("since", [0, 2])
@pytest.mark.parametrize("writer", [1, 2])
def test_a_write_under_one_engine_reaches_the_others_anchors(writer, since):
    def make():
        def odd(block, hidden):
            if block is model.blocks[1]:
                hidden = hidden + torch.sparse.mm(block.scale.to_sparse(), hidden[0].T).mean() / 9
            if block is model.blocks[writer] and block.step >= since:
                model.blocks[writer - 1].scale.add_(0.25)
            return hidden + block.scale

        model = Stack(odd)
        return model

    plain, run = train(make), train(make, {"policy": "full", "engine": "native"})
    assert_same(run, plain)
    assert run.held < plain.held / 2
    assert run.plan.to_dict()["native_layers"] == ["blocks.0", "blocks.2"]
    assert "The Python engine runs blocks.1: it uses sparse" in str(run.plan)


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.links = 2

    def forward(self, x):
        constant = self.weight.detach() * 2
        for _ in range(self.links):
            constant = constant * 1.0
        return x * self.weight * constant


def test_a_long_chain_of_recipes_is_rebuilt_and_freed_without_recursion():
    model, x = nn.Sequential(Chain(), Chain()), torch.ones(4)
    with attach(model, policy="full", engine="native") as handle:
        model(x).sum().backward()
        model[0].links = 100_000
        model(x)
        model.zero_grad()
        model(x).sum().backward()
        assert handle.plan.to_dict()["native_layers"] == ["0", "1"]
    assert model[1].weight.grad.tolist() == [4] * 4


def test_a_profiler_sees_all_that_it_would_and_the_replays():
    model, batch = GPT(layers=2), tokens()

    def counts():
        with torch.profiler.profile() as profile:
            model(batch, batch).backward()
        return {event.key: event.count for event in profile.key_averages()}

    plain = counts()
    with attach(model, policy="full", engine="native"):
        counts()
        seen = counts()
    assert seen["aten::gelu"] == 2 * plain["aten::gelu"]
    # These three only ever run inside other operators.
    assert all(seen[name] > plain[name] for name in ("aten::resolve_conj", "aten::copy_"))
    assert seen["aten::as_strided"] >= plain["aten::as_strided"]


def test_recording_counts_as_overhead(engine):
    model, batch = GPT(layers=2), tokens()
    with attach(model, engine=engine) as handle:
        for _ in range(3):
            # This gradient needs nothing from the layers, so nothing is rebuilt.
            torch.autograd.grad(model(batch, batch), model.head.weight)
        assert handle.metrics["recompute/overhead_time_pct"] > 0


def test_autocast_always_calls_an_operator_again():
    """The native engine waits for that second call, which a fallthrough would never make."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    for key in (torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA):
        cast = [n for n in names if torch._C._dispatch_has_kernel_for_dispatch_key(n, key)]
        assert len(cast) > 50
        assert not any(
            torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(n, key) for n in cast
        )


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("shift", torch.ones(4))
        self.writes = False

    def forward(self, x):
        result = (x * self.weight + self.shift).sin()
        if self.writes:
            self.shift.add_(1)
        return result


def test_a_failure_to_copy_an_anchor_is_raised_in_forward(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    model, x = nn.Sequential(Overwriting(), Overwriting()), torch.ones(4)
    with attach(model, policy="full", engine="native"):
        model(x).sum().backward()
        outstanding, model[0].writes = model(x), True
        monkeypatch.setattr(Tape, "protect_anchors", exhausted)
        with pytest.raises(MemoryError), torch.no_grad():
            model(outstanding)
