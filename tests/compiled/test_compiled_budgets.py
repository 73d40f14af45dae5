"""Budgets for compiled models: memory by the allocator, and results against the plain compile."""

import sys
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from compiled_kit import Counting, each_layer, gpt, in_place, llama, train, whole
from hosts_loops import reset_accelerate
from marks import slow
from support import GPT, Measured, tokens
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, RecomputeWarning, SelectiveRecomputeCallback, attach
from recomp_plugin._torch import patches

pytestmark = pytest.mark.filterwarnings("error:.*over the [a-z]*_budget")


@cache
def plain(make, *args):
    return train(make(*args), each_layer, warm_up=1)


def minimum(make, compile_, **options):
    with pytest.raises(BudgetError) as refusal:
        train(make(), compile_, activation_budget="100kB", **options)
    return refusal.value.minimum_bytes


def test_a_budget_is_used_and_what_is_logged_is_true():
    expected = plain(gpt, 8)
    run = train(gpt(8), each_layer, activation_budget=(budget := int(0.6 * expected.peak)))
    assert 0.95 * budget < run.peak <= budget and run.last.equals(expected.last)
    assert run.graphs <= 5
    assert run.plan["activation_peak_bytes"] == pytest.approx(run.last.peak, rel=0.03)
    metrics = run.handle.metrics
    assert metrics["recompute/peak_mib"] == pytest.approx(
        metrics["recompute/predicted_peak_mib"], rel=0.03
    )
    assert metrics["recompute/overhead_flops_pct"] > 0 < metrics["recompute/overhead_time_pct"]


@pytest.mark.slow
def test_the_minimum_of_a_whole_model_holds_and_the_better_way_is_named():
    with pytest.warns(RecomputeWarning, match=r"for layer in model\.blocks: layer\.compile"):
        least = minimum(partial(gpt, 2), whole)
    assert 0.97 * least < train(gpt(2), whole, activation_budget=least).peak <= least


def test_the_loss_head_and_offload_lower_the_floor_around_compiled_layers(tmp_path):
    make, expected = partial(llama, 8, 2000), plain(llama, 8, 2000)
    least = minimum(make, each_layer, offload=tmp_path)
    run = train(make(), each_layer, warm_up=1, activation_budget=least, offload=tmp_path)
    # Logits, their softmax and its gradient are half of the plain peak.
    assert run.peak <= least < 0.2 * expected.peak and run.last.equals(expected.last)
    assert run.plan["offloaded_bytes"] > 0 and run.plan["engine"] == "compiler"


@pytest.mark.slow
def test_layers_that_only_fit_in_tiles_run_in_them():
    def strictly(model, backend):
        for layer in model.model.layers:
            layer.compile(backend=backend, fullgraph=True)
        return model

    budget = int(0.3 * plain(llama).peak)
    with pytest.warns(RecomputeWarning, match="run uncompiled"):
        run = train(llama(), strictly, activation_budget=budget, exact=False)
    assert run.peak <= budget and run.plan["tiles"]
    torch.testing.assert_close(run.last.state, plain(llama).last.state)


class Checkpointing(GPT):
    def forward(self, batch, labels):
        x = self.embed(batch)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    ("make", "expected", "compile_"),
    [
        (partial(llama, 2, checkpointing=True), (llama, 2), each_layer),
        pytest.param(
            partial(llama, 2, checkpointing=True), (llama, 2), in_place, marks=pytest.mark.slow
        ),
        pytest.param(partial(gpt, 2, Checkpointing), (gpt, 2), whole, marks=pytest.mark.slow),
    ],
)
def test_the_models_checkpointing_is_taken_over(make, expected, compile_):
    def products(made, **options):
        model = compile_(made[0], Counting())
        with attach(model, **options):
            steps = [Measured(model, lambda: made[1](model)) for _ in range(2)]
            with torch.profiler.profile() as profile:
                made[1](model).backward()
        return sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()), steps

    unchecked = expected[0](*expected[1:])
    with torch.profiler.profile() as profile:
        unchecked[1](unchecked[0]).backward()
    count, steps = products(make(), activation_budget="1GiB")
    assert count == sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())
    assert all(step.equals(plain(*expected).last) for step in steps)


@pytest.mark.parametrize("compile_", [each_layer, *slow(in_place)])
def test_a_layer_that_breaks_the_graph_still_drops(compile_):
    def broken():
        model, loss = gpt()
        for block in model.blocks:
            block.up.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        return model, loss

    expected = train(broken(), compile_, warm_up=1)
    run = train(broken(), compile_, warm_up=1, policy="full")
    assert run.peak < 0.6 * expected.peak and run.last.equals(expected.last)


@pytest.mark.slow
def test_a_compiled_function_around_the_model_holds_a_budget_within_a_step():
    (model, loss), expected = gpt(2), plain(gpt, 2)
    function = torch.compile(lambda: loss(model), backend=Counting(), fullgraph=True)
    with attach(model, activation_budget=(budget := int(1.2 * expected.peak))) as handle:

        def step():
            with handle.step(tokens()):
                return function()

        steps = [Measured(model, step) for _ in range(3)]
    assert steps[0].peak < steps[-1].peak <= budget
    assert all(each.equals(expected.last) for each in steps)


class Shifting(nn.Module):
    def __init__(self, writes):
        super().__init__()
        self.up, self.down, self.writes = nn.Linear(16, 64), nn.Linear(64, 16), writes
        self.register_buffer("shift", torch.ones(16))

    def forward(self, x):
        added = self.down(F.gelu(self.up(2 * x + self.shift)))
        if self.writes == "its buffer":
            self.shift.add_(1)
        return x.add_(added) if self.writes == "its input" else x + added


def shifting(writes=None, trains=True):
    torch.manual_seed(0)
    model, x = nn.Module(), torch.randn(256, 16)
    model.first, model.last = (nn.Linear(16, 16) for _ in range(2))
    model.blocks = nn.Sequential(*(Shifting(writes) for _ in range(3)))
    for part in (model.first, model.blocks):
        part.requires_grad_(trains)

    def loss(model):
        value = model.last(model.blocks(model.first(x).clone())).square().sum()
        for block in model.blocks if writes == "through data" else ():
            block.shift.data.add_(1)
        return value

    return model, loss


@pytest.mark.parametrize("writes", ["its buffer", "its input", "through data"])
def test_nothing_is_replayed_from_what_has_changed_since(writes):
    expected = train(shifting(writes), lambda model, _: model)
    run = train(shifting(writes), each_layer, policy="full")
    assert run.last.equals(expected.last) and run.peak < expected.peak


@pytest.mark.parametrize(("policy", "trains"), [("none", True), ("full", False)])
def test_compiled_layers_with_nothing_to_drop_leave_torch_as_it_was(policy, trains):
    expected = train(shifting(trains=trains), each_layer)
    assert train(shifting(trains=trains), each_layer, policy=policy).last.equals(expected.last)
    assert not torch._C._dispatch_tls_local_include_set().has(torch._C.DispatchKey.Python)


@torch._dynamo.config.patch(recompile_limit=1)
def test_layers_that_dynamo_gives_up_on_still_hold_a_budget():
    def make():
        model, loss = shifting()
        model.blocks = nn.Sequential(*(Shifting(f"unlike the others in {n}") for n in range(12)))
        return model, loss

    expected = train(make(), lambda model, _: model)
    with pytest.warns(RecomputeWarning, match="all layers of Shifting now run uncompiled"):
        run = train(make(), each_layer, activation_budget=(budget := int(0.5 * expected.peak)))
    assert run.peak <= budget and run.last.equals(expected.last)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_the_data_hold_a_budget():
    class Picking(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16))

        def forward(self, x):
            rows = (x[:, 0] > -1).nonzero()[:, 0]
            return x.index_add(0, rows, self.mlp(x[rows]))

    def make():
        model, loss = shifting()
        model.blocks = nn.Sequential(*(Picking() for _ in range(6)))
        return model, loss

    expected = train(make(), each_layer)
    run = train(make(), each_layer, activation_budget=(budget := int(0.8 * expected.peak)))
    assert run.peak <= budget and run.last.equals(expected.last)


@pytest.mark.slow
def test_without_the_hook_a_budget_is_held_coarsely_and_that_is_said_once(monkeypatch):
    expected = plain(gpt, 8)
    sites = [
        (path, "a_name_that_torch_lacks", build)
        for path, _, build in patches.PARTITIONER._patch.sites
    ]
    monkeypatch.setattr(patches.PARTITIONER._patch, "sites", sites)
    monkeypatch.setattr(patches.PARTITIONER._patch, "_built", [[] for _ in sites])
    with pytest.warns(RecomputeWarning, match="held coarsely") as caught:
        run = train(gpt(8), each_layer, activation_budget=(budget := int(0.7 * expected.peak)))
    assert sum(each.category is RecomputeWarning for each in caught) == 1
    assert run.peak <= budget and run.last.equals(expected.last)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Inductor needs a C++ compiler")
def test_inductors_kernels_agree_with_dropout_and_are_found_in_its_cache_again():
    expected = train(gpt(), each_layer, "inductor", warm_up=1)
    for is_again in (False, True):
        counters.clear()
        run = train(gpt(), each_layer, "inductor", warm_up=1, policy="full")
        assert run.peak < 0.5 * expected.peak
        torch.testing.assert_close(run.last.state, expected.last.state)
        assert not is_again or counters["inductor"]["fxgraph_cache_hit"] == 2


@pytest.mark.slow
def test_trainer_with_torch_compile(tmp_path):
    def fit(*callbacks):
        reset_accelerate()
        torch.compiler.reset()
        model, rows = llama(2)[0], tokens(12, 128)
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            torch_compile=True,
            torch_compile_backend="aot_eager",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, None, data, callbacks=list(callbacks))
        return allocator_peak(trainer.train), model.state_dict()

    with pytest.MonkeyPatch.context() as patch:  # The arguments switch compiling on for good.
        for name in ("BACKEND", "MODE"):
            patch.setenv(f"ACCELERATE_DYNAMO_{name}", "no" if name == "BACKEND" else "default")
        peak, weights = fit()
        callback = SelectiveRecomputeCallback(memory_budget=int(0.85 * peak))
        ours, our_weights = fit(callback)
    reset_accelerate()
    assert ours <= 0.85 * peak and callback.plan.engine == "compiler"
    torch.testing.assert_close(our_weights, weights, rtol=0, atol=0)
