"""Real architectures, unmodified: their layers are found, and the promises hold."""

import pytest
import torch
import transformers
from engines import assert_ran, attach
from support import GPT, Block, Measured, tokens
from torch import nn

from benchmarks.families import FAMILIES, build_family
from recomp_plugin import ConfigError, RecomputeWarning
from recomp_plugin.model.layers import find_layers


@pytest.mark.parametrize("name", FAMILIES)
def test_exact_and_within_budget(name, engine):
    workload = build_family(name)
    plain = Measured(workload.model, workload.loss)
    budget = int(0.8 * plain.peak)
    for options in ({}, {"activation_budget": budget}):
        with attach(workload.model, **options) as handle:
            for _ in range(3):
                step = Measured(workload.model, workload.loss)
                assert step.equals(plain)
                assert step.peak <= budget
            assert_ran(handle.plan)
            if engine == "native" and not options:
                report = handle.plan.to_dict()
                assert set(report["native_layers"]) == set(report["layers"])
            most = 1.2 if name in ("ResNet", "MobileNetV2") else 1.05
            assert step.peak <= handle.plan.activation_peak_bytes <= most * step.peak


@pytest.mark.parametrize(
    ("kind", "count", "classes"),
    [
        ("resnet", 16, {"ResNetBottleNeckLayer"}),
        ("swin", 12, {"SwinLayer"}),
        ("bert", 12, {"BertLayer"}),
        ("albert", 1, {"AlbertLayer"}),
        ("clip", 24, {"CLIPEncoderLayer"}),
        ("t5", 12, {"T5Block"}),
    ],
)
def test_repeated_blocks_are_found(kind, count, classes):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    layers = find_layers(model)
    assert (len(layers), {type(module).__name__ for _, module in layers}) == (count, classes)


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        (Block, ["blocks.0", "blocks.1"]),
        ("Block", ["blocks.0", "blocks.1"]),
        ("blocks", ["blocks.0", "blocks.1"]),
        ("blocks.*", ["blocks.0", "blocks.1"]),
        (["blocks.1", nn.Embedding], ["embed", "blocks.1"]),
    ],
)
def test_layers_can_be_selected(layers, names):
    model, batch = GPT(layers=2), tokens(1, 8)
    with attach(model, layers=layers) as handle:
        model(batch, batch).backward()
        assert handle.plan.to_dict()["layers"] == names


@pytest.mark.parametrize("layers", ["decoder.*", nn.Conv2d, ["blocks.*", "typo"]])
def test_layers_that_match_nothing_are_refused(layers):
    model = GPT(layers=2)
    with pytest.raises(ConfigError, match=r"layers=.* matches no module.*'Block'.*'blocks\.\*'"):
        attach(model, layers=layers)
    assert "forward" not in vars(model)


def test_a_model_with_no_repeats_is_one_layer():
    model = nn.Sequential(
        nn.Linear(8, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(), nn.Linear(256, 1)
    )
    x = torch.randn(512, 8)
    plain = Measured(model, lambda: model(x).sum())
    with pytest.warns(RecomputeWarning, match="treated as one layer"):
        handle = attach(model)
    for _ in range(2):
        assert Measured(model, lambda: model(x).sum()).equals(plain)
    assert handle.plan.to_dict()["layers"] == ["Sequential"]
    assert handle.metrics["recompute/freed_mib"] > 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def forward(self, x):
        return x + self.lstm(x)[0]


def test_lstm_layers_are_replayed():
    model, x = nn.Sequential(*(Recurrent() for _ in range(6))), torch.randn(8, 64, 32)
    plain = Measured(model, lambda: model(x).sum())
    with attach(model, activation_budget=plain.peak // 2):
        for _ in range(2):
            step = Measured(model, lambda: model(x).sum())
            assert step.equals(plain)
            assert step.peak <= plain.peak // 2
