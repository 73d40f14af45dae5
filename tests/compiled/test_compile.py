"""Compiled models, against the same model compiled without the plugin."""

import gc
import itertools

import lightning
import pytest
import torch
from compiled_kit import Counting, each_layer, each_layer_wrapped, in_place, whole
from support import GPT, Measured, tokens
from torch._dynamo.utils import guard_failures

from recomp_plugin import SelectiveRecompute, attach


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
        pytest.param(whole, "eager", True, marks=pytest.mark.slow),
        (whole, "aot_eager", False),
        pytest.param(in_place, "eager", False, marks=pytest.mark.slow),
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
def test_changing_lengths_do_not_compile_again_and_again():
    backend, model = Counting("eager"), GPT(layers=2, width=32)
    model = whole(model, backend)
    with attach(model, activation_budget="3MB"):
        for length in (16, 24, 48, 96, 128, 32, 120, 64, 100):
            batch = tokens(2, length)
            assert Measured(model, lambda batch=batch: model(batch, batch)).peak <= 3e6
    # One for the first length, one for any length, and at most two more variants of that.
    assert backend.graphs <= 4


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
