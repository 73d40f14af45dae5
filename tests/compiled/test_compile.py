"""Compiled models, against the same model compiled without the plugin."""

import gc
import itertools

import lightning
import pytest
import torch
import transformers
from support import GPT, Measured, tokens
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.utils import guard_failures

from recomp_plugin import BudgetError, RecomputeWarning, SelectiveRecompute, attach


class Counting:
    def __init__(self, backend="aot_eager"):
        torch.compiler.reset()
        self.backend, self.graphs = lookup_backend(backend), 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return self.backend(graph, inputs)


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def each_layer(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def each_layer_wrapped(model, backend):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend)
    return model


def three_steps(model, loss, backend):
    """The last step; no graph may be compiled after the first."""
    first, graphs = Measured(model, loss), backend.graphs
    steps = [Measured(model, loss) for _ in range(2)]
    assert backend.graphs == graphs > 0, list(guard_failures.values())
    steps[-1].peak = max(step.peak for step in (first, *steps))
    return steps[-1]


def gpt_steps(compile_, backend, early=False, **options):
    backend, model, batch = Counting(backend), GPT(layers=2, width=32), tokens()
    handle = attach(model, **options) if options and early else None
    model = compile_(model, backend)
    handle = attach(model, **options) if options and not early else handle
    step = three_steps(model, lambda: model(batch, batch), backend)
    if handle:
        assert handle.metrics["recompute/freed_mib"] > 0
        handle.remove()
    return step, backend.graphs


@pytest.mark.parametrize(
    ("compile_", "backend", "early"),
    [
        (whole, "eager", True),
        (whole, "aot_eager", False),
        (in_place, "eager", False),
        (each_layer, "aot_eager", True),
        (each_layer_wrapped, "eager", False),
    ],
)
def test_it_stays_compiled_and_frees_memory(compile_, backend, early):
    plain, plain_graphs = gpt_steps(compile_, backend)
    step, graphs = gpt_steps(compile_, backend, early, policy="selective")
    assert graphs == plain_graphs
    assert step.peak < 0.85 * plain.peak
    # Neither backend fuses kernels, so here even the bits agree.
    assert step.equals(plain)


def llama_steps(backend, **options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=32,
        intermediate_size=96,
        num_attention_heads=2,
        vocab_size=64,
    )
    backend, batch = Counting(backend), tokens(4, 128)
    model = whole(transformers.LlamaForCausalLM(config), backend)
    if options:
        attach(model, **options)
    return three_steps(model, lambda: model(batch, labels=batch).loss, backend), backend.graphs


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_llamas_peak_falls_with_its_budget(backend):
    plain, plain_graphs = llama_steps(backend)
    peaks = [plain.peak]
    for share in (0.85, 0.55):
        budget = int(share * plain.peak)
        step, graphs = llama_steps(backend, activation_budget=budget)
        assert graphs == plain_graphs
        assert step.peak <= budget
        torch.testing.assert_close(step.state, plain.state)
        peaks.append(step.peak)
    assert all(high > low for high, low in itertools.pairwise(peaks))


def test_other_models_handles_come_and_go_without_a_compile():
    # A slice builds a module during the forward, as transformers' models do.
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    backend, batch = Counting("eager"), torch.ones(4)
    compiled = torch.compile(lambda x: layers[:1](x), backend=backend, fullgraph=True)

    def graphs_after_a_call():
        compiled(batch)
        return backend.graphs

    attach(GPT(layers=2, width=32))
    assert graphs_after_a_call() == 1
    gc.collect()
    assert graphs_after_a_call() == 1
    with attach(GPT(layers=2, width=32)), attach(GPT(layers=2, width=32)):
        assert graphs_after_a_call() == 1
    assert graphs_after_a_call() == 1


@pytest.mark.slow
def test_the_minimum_of_a_refusal_holds():
    with pytest.raises(BudgetError) as refusal:
        gpt_steps(whole, "aot_eager", activation_budget="50kB")
    minimum = refusal.value.minimum_bytes
    assert gpt_steps(whole, "aot_eager", activation_budget=minimum)[0].peak <= minimum


@pytest.mark.slow
def test_changing_lengths_do_not_compile_again_and_again():
    backend, model = Counting("eager"), GPT(layers=2, width=32)
    model = whole(model, backend)
    with attach(model, activation_budget="3MB"):
        for length in (16, 24, 48, 96, 128, 32, 120, 64, 100):
            batch = tokens(2, length)
            assert Measured(model, lambda batch=batch: model(batch, batch)).peak <= 3e6
    # One for the first length, one for any length, and at most two rises of level.
    assert backend.graphs <= 4


def test_a_layer_that_breaks_the_graph_is_named_once():
    def run(**options):
        model, batch = GPT(layers=2, width=32), tokens()
        model.blocks[0].up.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        model = whole(model, Counting("eager"))
        if options:
            attach(model, **options)
        return [Measured(model, lambda: model(batch, batch)) for _ in range(2)][-1]

    with pytest.warns(RecomputeWarning, match="breaks the graph") as caught:
        step = run(policy="full")
    assert sum(warning.category is RecomputeWarning for warning in caught) == 1
    assert step.equals(run())


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = GPT(layers=2, width=32)

    def training_step(self, batch, _):
        return self.net(batch, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_a_compiled_lightning_module():
    def fit(*callbacks):
        backend, module = Counting(), Lit()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=list(callbacks),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(whole(module, backend), itertools.repeat(tokens(), 3))
        return module.state_dict(), backend.graphs

    callback = SelectiveRecompute()
    (weights, graphs), (plain, plain_graphs) = fit(callback), fit()
    assert graphs == plain_graphs > 0
    assert callback.metrics["recompute/freed_mib"] > 0
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
