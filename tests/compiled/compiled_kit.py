"""Ways to compile a model, and a comparison with the same model compiled without the plugin."""

from typing import NamedTuple

import torch
import transformers
from support import GPT, Measured, tokens
from torch._dynamo.backends.registry import lookup_backend

from recomp_plugin import attach


class Counting:
    def __init__(self, backend="aot_eager"):
        torch.compiler.reset()
        self.backend, self.graphs = lookup_backend(backend), 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return self.backend(graph, inputs)


def layers_of(model):
    return model.blocks if hasattr(model, "blocks") else model.model.layers


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def each_layer(model, backend):
    for block in layers_of(model):
        block.compile(backend=backend)
    return model


def each_layer_wrapped(model, backend):
    for index, block in enumerate(layers := layers_of(model)):
        layers[index] = torch.compile(block, backend=backend)
    return model


def gpt(layers=3, kind=GPT):
    batch = tokens()
    return kind(layers=layers, width=32), lambda model: model(batch, batch)


def llama(layers=4, vocabulary=64, checkpointing=False):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=32,
        intermediate_size=192,
        num_attention_heads=2,
        vocab_size=vocabulary,
        use_cache=False,
    )
    model, batch = transformers.LlamaForCausalLM(config).train(), tokens(4, 128)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model, lambda model: model(batch, labels=batch).loss


class Run(NamedTuple):
    last: Measured
    # The highest of all steps.
    peak: int
    graphs: int
    handle: object

    @property
    def plan(self):
        return self.handle.plan.to_dict()


def train(made, compile_, backend="aot_eager", warm_up=3, **options):
    """Two more steps follow the warm-up, in which nothing may be compiled."""
    (model, loss), backend = made, Counting(backend)
    model = compile_(model, backend)
    handle = attach(model, **options) if options else None
    try:
        steps = [Measured(model, lambda: loss(model)) for _ in range(warm_up)]
        graphs = backend.graphs
        steps += [Measured(model, lambda: loss(model)) for _ in range(2)]
    finally:
        if handle:
            handle.remove()
    assert backend.graphs == graphs
    return Run(steps[-1], max(step.peak for step in steps), graphs, handle)
