"""LoRA and quantised layers for a dry run, which allocate as peft's and bitsandbytes' do.

They stand in a copy of the model that has no data, so their values do not matter.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recomp_plugin._torch.modules import Named
from recomp_plugin.errors import ConfigError
from recomp_plugin.tracing.twin import Twin

QUANTISATIONS = NF4, INT8 = "nf4", "int8"
# nf4 has one scale in single precision for this many weights; int8 has one for each row.
_NF4_BLOCK = 64


class QuantisedMatMul(torch.autograd.Function):
    """Both directions work on a copy of the weight that lasts for one product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Quantised) -> Tensor:
        ctx.shape = layer.out_features, layer.in_features
        ctx.input = x if layer.kind == INT8 else None
        return F.linear(x, x.new_empty(ctx.shape), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ gradient.new_empty(ctx.shape), None, None


class Quantised(nn.Module):
    def __init__(self, linear: Any, kind: str) -> None:
        super().__init__()
        self.kind, self.bias, self._dtype = kind, linear.bias, linear.weight.dtype
        self.in_features, self.out_features = _sides(linear)
        count = linear.weight.numel()
        sizes = (count // 2, count // _NF4_BLOCK) if kind == NF4 else (count, self.out_features)
        dtype = torch.uint8 if kind == NF4 else torch.int8
        codes = torch.empty(sizes[0], 1, dtype=dtype, device="meta")
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Buffer(torch.empty(sizes[1], dtype=torch.float32, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = QuantisedMatMul.apply(x.to(self._dtype), self.bias, self)
        return result.to(x.dtype)


class Lora(nn.Module):
    """Its two matrices are in single precision, whatever the weight is in."""

    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        inputs, outputs = _sides(base)
        self.lora_A = nn.Linear(inputs, rank, bias=False, device="meta", dtype=torch.float32)
        self.lora_B = nn.Linear(rank, outputs, bias=False, device="meta", dtype=torch.float32)

    def __getattr__(self, name: str) -> Any:
        """Some models read these of a linear layer."""
        if name in ("weight", "bias", "in_features", "out_features"):
            return getattr(self.base_layer, name)
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base_layer(x)
        return (result + self.lora_B(self.lora_A(x.float())) * 2).to(result.dtype)


def _sides(linear: Any) -> tuple[int, int]:
    """transformers' ``Conv1D`` is a linear layer that stores its weight transposed."""
    if hasattr(linear, "in_features"):
        return linear.in_features, linear.out_features
    return linear.weight.shape[0], linear.weight.shape[1]


def _without_data(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(torch.empty_like(tensor, device="meta"), requires_grad=False)


def with_adapters(model: nn.Module, layers: Named, rank: int, kind: str | None) -> nn.Module:
    """A frozen copy of ``model``, with LoRA on every linear layer within ``layers``."""
    twin = Twin(model, _without_data)
    sites = [
        (parent, name, child)
        for _, layer in layers
        for parent in twin(layer).modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.Linear) or type(child).__name__ == "Conv1D"
        # It reads its projection's weight, and never calls it.
        if not isinstance(parent, nn.MultiheadAttention)
    ]
    if not sites:
        raise ConfigError("LoRA needs linear layers within the model's layers, and there are none.")
    whole = getattr(model, "_keep_in_fp32_modules", None) or ()
    for parent, name, child in sites:
        base = child if kind is None or name in whole else Quantised(child, kind)
        setattr(parent, name, Lora(base, rank))
    copy: nn.Module = twin(model)
    return copy
