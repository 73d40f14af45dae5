"""The workspace of CPU convolutions, in the terms of `workspace`.

oneDNN copies its operands into a layout with channels padded to a vector's width, and copies the
result back. ATen's own kernels unfold the input into columns and call BLAS. Each function returns
three terms: activation-sized, weight-sized, and the threads' scratch. Each is the most over the
kernel's phases, so their sum is over by at most the smaller of the first two.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from recomp_plugin.tape.workspace_matmul import round_up, size

# The width of AVX-512 in floats, which also bounds the padding of narrower instruction sets.
_BLOCK = 16


@dataclass
class _Convolution:
    """One call, seen from forward: `result` has the shape of the output."""

    source: Tensor
    weight: Tensor
    result: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def __post_init__(self) -> None:
        source, weight = self.source, self.weight
        settings = [self.stride, self.padding, self.dilation, self.output_padding]
        if source.dim() == 3:
            # Asked about one dimension, torch would make the input contiguous to answer.
            source, weight = source.unsqueeze(2), weight.unsqueeze(2)
            settings = [[unit, *rest] for unit, rest in zip((1, 0, 1, 0), settings, strict=True)]
        stride, padding, dilation, output_padding = settings
        backend = torch._C._select_conv_backend(  # type: ignore[attr-defined]
            source, weight, None, stride, padding, dilation, self.transposed, output_padding,
            self.groups,
        )  # fmt: skip
        layout = torch._C._conv_determine_backend_memory_format(source, weight, backend)
        self.layout = torch.contiguous_format if self.source.dim() == 3 else layout
        self.channels_last = self.layout != torch.contiguous_format
        self.onednn = "Mkldnn" in backend.name
        self.taps = prod(weight.shape[2:])
        self.strided = any(step > 1 for step in stride)
        self.half = source.element_size() == 2
        self.depthwise = self.groups > 1 and self.groups == source.size(1) == self.result.size(1)

    def copy(self, tensor: Tensor) -> int:
        return 0 if tensor.is_contiguous(memory_format=self.layout) else size(tensor)

    def blocked(self, tensor: Tensor) -> int:
        """An activation in oneDNN's layout; channels-last ones are used as they are."""
        if self.channels_last:
            return 0
        return size(tensor) // tensor.size(1) * round_up(tensor.size(1), _BLOCK)

    def blocked_weight(self, *, by_group: bool) -> int:
        outer, inner = self.weight.size(0) // self.groups, self.weight.size(1)
        if by_group:
            channels = self.groups * round_up(outer, _BLOCK) * round_up(inner, _BLOCK)
        else:
            channels = round_up(self.groups, _BLOCK)
        return channels * self.taps * self.weight.element_size()

    def columns(self) -> int:
        """One sample of one group, unfolded."""
        if self.taps == 1 and not (self.strided or self.transposed or any(self.padding)):
            return 0
        positions = prod((self.source if self.transposed else self.result).shape[2:])
        return self.weight.size(1) * self.taps * positions * self.source.element_size()


def forward(args: Sequence[Any], out: Tensor) -> list[int]:
    if not out.numel() or not args[0].numel():
        return [0, 0, 0]
    conv = _Convolution(args[0], args[1], out, *args[3:9])
    source, weight = conv.source, conv.weight
    if not conv.onednn:
        pieces = size(source) + size(out) if conv.groups > 1 else 0
        return [conv.copy(source) + pieces + source.size(0) * conv.columns(), conv.copy(weight), 0]
    result = conv.blocked(out)
    reading = 0 if conv.channels_last else conv.blocked(source) + result - size(out)
    if source.size(1) <= 3 and conv.groups == 1 and conv.taps > 1 and not conv.transposed:
        reading = 0
    writing = result + (size(out) if conv.transposed else 0)
    return [
        conv.copy(source) + max(reading, writing),
        conv.copy(weight) + conv.blocked_weight(by_group=not conv.depthwise),
        torch.get_num_threads() * 65536,
    ]


def backward(args: Sequence[Any], out: Any) -> list[int]:
    gradient, source, weight = args[:3]
    if not gradient.numel() or not source.numel():
        return [0, 0, 0]
    conv = _Convolution(source, weight, gradient, *args[4:10])
    for_source = args[10][0]
    copies = conv.copy(source) + conv.copy(gradient)
    if not conv.onednn:
        pieces = 2 * size(source) + size(gradient) if conv.groups > 1 else 0
        columns = source.size(0) * conv.columns()
        return [copies + pieces + columns, conv.copy(weight) + (size(weight) if pieces else 0), 0]
    activations = conv.blocked(gradient) + conv.blocked(source)
    if source.size(1) <= 3 and conv.groups == 1 and conv.taps > 1 and not for_source:
        activations = conv.blocked(gradient)
    if for_source and conv.strided and not conv.channels_last:
        activations = max(activations, conv.blocked(source) + size(source))
    narrow = conv.depthwise and (weight.size(-1) <= 3 or not conv.channels_last)
    blocked = conv.blocked_weight(by_group=not narrow)
    weights = blocked + (size(weight) if conv.channels_last else 0)
    if conv.half:
        weights += 2 * blocked
    return [copies + activations, conv.copy(weight) + weights, torch.get_num_threads() * 65536]
