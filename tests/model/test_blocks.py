"""The real blocks are found inside stages, and a poor choice of layers gets a warning."""

import pytest
import torch
from support import Measured
from torch import nn

from recomp_plugin import RecomputeWarning, attach
from recomp_plugin.model.layers import find_layers

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


Block, Other, Stage, Expert, Down = (type(name, (Holder,), {}) for name in "BOSED")


def block(width=8, kind=Block):
    up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return kind(norm=nn.LayerNorm(width), up=up, act=nn.GELU(), down=down)


def stack(depth, width=8):
    return nn.Sequential(*(block(width) for _ in range(depth)))


def plain_pair():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))


def stage(blocks):
    return Stage(downsample=plain_pair(), blocks=blocks)


def experts():
    members = (Expert(up=nn.Linear(8, 8), down=nn.Linear(8, 8)) for _ in range(8))
    return Block(norm=nn.LayerNorm(8), router=nn.Linear(8, 8), experts=nn.ModuleList(members))


def adapted():
    """Each linear layer has several matrices, as under LoRA."""
    normed = nn.utils.parametrizations.weight_norm
    return Block(mlp=nn.Sequential(normed(nn.Linear(8, 8)), nn.GELU(), normed(nn.Linear(8, 8))))


LAYOUTS = {
    "stem, stages and head": lambda: Holder(
        stem=plain_pair(),
        stages=nn.Sequential(*(stage(stack(depth, 8 * depth)) for depth in (1, 2, 3))),
        head=nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 2)),
    ),
    "stages that are all alike": lambda: nn.Sequential(*(stage(stack(2)) for _ in range(3))),
    "bare stages": lambda: nn.Sequential(nn.Sequential(block(kind=Other)), stack(2), stack(3)),
    "numbered blocks": lambda: Holder(
        s1=Stage(b1=block(), b2=block()), s2=Stage(b1=block(16), b2=block(16), b3=block(16))
    ),
    "unlike blocks in a stage": lambda: nn.Sequential(
        stage(stack(2)), stage(stack(3)), stage(nn.Sequential(block(), block(kind=Other)))
    ),
    "a UNet's lone middle block": lambda: Holder(
        down=nn.ModuleList([stage(stack(2)), stage(stack(2, 16))]), middle=block(32), up=stack(2)
    ),
    "experts": lambda: Holder(layers=nn.ModuleList([block(), experts(), experts()])),
    "adapters": lambda: Holder(layers=nn.ModuleList(adapted() for _ in range(3))),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_blocks_are_the_layers(name):
    model = LAYOUTS[name]()
    blocks = [module for module in model.modules() if isinstance(module, Block | Other)]
    assert [layer for _, layer in find_layers(model)] == blocks


def test_a_unet_with_one_block_at_each_level():
    downs = {f"down{i}": Down(run=nn.Sequential(nn.MaxPool1d(2), block())) for i in (1, 2)}
    model = Holder(first=block(), **downs, last=nn.Linear(8, 2))
    assert [name for name, _ in find_layers(model)] == ["first", "down1.run.1", "down2.run.1"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DDPM UNet", "SDXL-style UNet"])
def test_no_layer_of_a_unet_holds_several_blocks(name):
    pytest.importorskip("diffusers")
    from benchmarks.vision import build

    model, kinds = build(name, "cpu").model, ("ResnetBlock2D", "BasicTransformerBlock")

    def count(module):
        return sum(type(inner).__name__ in kinds for inner in module.modules())

    counts = [count(layer) for _, layer in find_layers(model)]
    assert max(counts) == 1 and sum(counts) == count(model)


@pytest.mark.parametrize(
    ("layers", "cause"), [("body", "one layer holds nearly all"), ("body.0.norm", "outside the")]
)
def test_layers_that_save_next_to_nothing_get_a_warning(layers, cause):
    model, x = Holder(stem=plain_pair(), body=stack(8)), torch.randn(2048, 8)

    def step():
        return Measured(model, lambda: model(x).sum())

    plain = step()
    with attach(model, policy="full", layers=layers):
        with pytest.warns(RecomputeWarning, match=f"saves next to nothing.*{cause}"):
            step()
        assert step().peak > 0.85 * plain.peak
    with attach(model, policy="full"):
        assert step().peak < 0.4 * plain.peak
