"""What the builders of workloads share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import transformers
from torch import nn


@dataclass(frozen=True)
class Size:
    """The dimensions that can be overridden. For images, `sequence` is the side in pixels."""

    layers: int
    sequence: int
    batch: int


class Parts(NamedTuple):
    model: nn.Module
    batch: dict[str, torch.Tensor]
    layers: list[nn.Module]
    autocast: bool = False


def text(size: Size, vocabulary: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(vocabulary, (size.batch, size.sequence))
    return {"input_ids": tokens, "labels": tokens}


def images(size: Size) -> dict[str, torch.Tensor]:
    return {
        "pixel_values": torch.randn(size.batch, 3, size.sequence, size.sequence),
        "labels": torch.randint(2, (size.batch,)),
    }


def resnet(size: Size) -> Parts:
    # ResNet-50's 16 blocks stand 3, 4, 6, 3; other counts keep the proportions, one at the least.
    depths = [max(1, round(blocks * size.layers / 16)) for blocks in (3, 4, 6, 3)]
    model = transformers.AutoModelForImageClassification.from_config(
        transformers.ResNetConfig(depths=depths)
    )
    layers = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    return Parts(model, images(size), layers)
