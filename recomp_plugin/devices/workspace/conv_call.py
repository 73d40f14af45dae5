"""One call of a CPU convolution, and the sizes of what its kernels make of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from recomp_plugin._torch.operators import (
    HAS_AVX2,
    HAS_AVX512,
    conv_memory_format,
    select_conv_backend,
)
from recomp_plugin.devices.workspace.matmul import round_up, size

IS_AVX2 = HAS_AVX2 and not HAS_AVX512
BLOCK = 8 if IS_AVX2 else 16  # a vector's width in floats
WIDEST = 7 if IS_AVX2 else 14  # filter for which the weight's gradient surely has a direct kernel


@dataclass
class Convolution:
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
        backend = select_conv_backend(
            source, weight, None, stride, padding, dilation, self.transposed, output_padding,
            self.groups,
        )  # fmt: skip
        layout = conv_memory_format(source, weight, backend)
        self.layout = torch.contiguous_format if self.source.dim() == 3 else layout
        self.channels_last = self.layout != torch.contiguous_format
        self.onednn = not backend.name.startswith(("Slow", "Nnpack", "Winograd"))
        self.taps = prod(weight.shape[2:])
        self.strided = any(step > 1 for step in stride)
        self.half = source.element_size() == 2
        self.threads = torch.get_num_threads()
        self.dilated = any(step > 1 for step in dilation)
        self.depthwise = self.groups > 1 and self.groups == source.size(1) == self.result.size(1)
        # An image's few channels are read as they lie.
        self.first = source.size(1) <= 3 and self.groups == 1 and not self.transposed

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The activation that the filter slides over, and the one with a position for each stop."""
        return (self.result, self.source) if self.transposed else (self.source, self.result)

    def copy(self, tensor: Tensor) -> int:
        return 0 if tensor.is_contiguous(memory_format=self.layout) else size(tensor)

    def blocked(self, tensor: Tensor) -> int:
        """An activation in oneDNN's layout; channels-last ones are used as they are."""
        return 0 if self.channels_last else tensor.size(0) * self.sample(tensor)

    def sample(self, tensor: Tensor, groups: int = 1) -> int:
        """One sample, with the channels of each of `groups` padded."""
        channels = groups * round_up(tensor.size(1) // groups, BLOCK)
        return channels * prod(tensor.shape[2:]) * tensor.element_size()

    def blocked_weight(self, *, depthwise: bool, wide: bool, first: bool = False) -> int:
        """The repacked weight. `wide` kernels take three or four vectors of channels at a time."""
        outer, inner = (
            max(round_up(count, 48), round_up(count, 64))
            if wide and count > 32
            else round_up(count, BLOCK)
            for count in (self.weight.size(0) // self.groups, self.weight.size(1))
        )
        channels = self.groups * outer * (4 if first else inner)
        if depthwise:
            channels = round_up(self.groups, BLOCK)
        return channels * self.taps * self.weight.element_size()

    def columns(self) -> int:
        """One sample of one group, unfolded."""
        plain = not (self.strided or self.dilated or self.transposed or any(self.padding))
        if self.taps == 1 and plain:
            return 0
        positions = prod(self.sides[1].shape[2:])
        return self.weight.size(1) * self.taps * positions * self.source.element_size()

    def may_unfold(self, *, for_weight: bool) -> bool:
        """Whether oneDNN may have no direct kernel, and unfold a sample in each thread."""
        if for_weight and self.weight.size(-1) > WIDEST:
            return True
        if IS_AVX2 and for_weight and self.taps > 1:
            sides = zip(self.source.shape[2:], self.weight.shape[2:], strict=True)
            if self.source.dim() == 5 or any(side < width for side, width in sides):
                return True
        if self.groups == 1:
            return self.dilated and (for_weight or self.transposed)
        if self.dilated or self.transposed:
            return True
        if self.depthwise:
            return for_weight and (self.weight.size(-1) > 3 or self.source.dim() == 5)
        ragged = self.weight.size(1) % 8 or self.weight.size(0) // self.groups % 8
        return bool(ragged) or (for_weight and (self.weight.size(-1) > 7 or self.source.dim() == 5))

    def scratch(self, *, scatters: bool, for_weight: bool = False) -> int:
        """The threads' buffers. A pass `scatters` if it computes the unstrided side."""
        large, small = self.sides
        each = 16384 if self.channels_last or self.transposed else 256
        if for_weight and self.groups == 1 and self.threads > 1:
            each += 8192  # barriers for summing across threads
        if scatters and self.strided:  # works from a padded copy of the strided side
            each = 65536 + self.sample(small) * 9 // 8
            if self.half and self.depthwise:  # each channel is padded to a pair
                each += self.sample(small) * 3 // 2
            if large.dim() == 3:  # and of a whole row of the other, which is all of it
                each += self.sample(large)
        if self.taps == 1 and self.strided:  # gathers the positions that it reads
            each += self.sample(large) // prod(large.shape[2:]) * prod(small.shape[2:])
        if self.may_unfold(for_weight=for_weight):
            each += self.columns() + (4 * size(self.weight) if for_weight else 0)
        return self.threads * each + 8 * round_up(self.result.size(1), BLOCK)
