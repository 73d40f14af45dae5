"""The workspace of CPU convolutions, in the terms of `workspace`.

oneDNN copies its operands into a layout with channels padded to a vector's width, and copies the
result back. ATen's own kernels unfold the input into columns and call BLAS. Each function returns
three terms: activation-sized, weight-sized, and the threads' scratch. Each is the most over the
kernel's phases, so their sum is over by at most the smaller of the first two.

oneDNN does not publish its choice of kernel. The scratch terms were fitted to its allocations under
AVX2 and AVX-512; `conv_amx` has those for AMX. They can fall short for unusual calls: a filter as
large as its image, or several threads on one sample in half precision. They follow the processor's
own instructions, so they are also off where ``ONEDNN_MAX_CPU_ISA`` holds oneDNN to fewer.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recomp_plugin.devices.workspace import conv_amx
from recomp_plugin.devices.workspace.conv_call import BLOCK, IS_AVX2, WIDEST, Convolution
from recomp_plugin.devices.workspace.matmul import round_up, size


def forward(args: Sequence[Any], out: Tensor) -> list[int]:
    if not out.numel() or not args[0].numel():
        return [0, 0, 0]
    conv = Convolution(args[0], args[1], out, *args[3:9])
    source, weight = conv.source, conv.weight
    if not conv.onednn:
        # Groups are cut apart, convolved one by one, and joined.
        pieces = size(source) + size(out) if conv.groups > 1 else 0
        return [conv.copy(source) + pieces + source.size(0) * conv.columns(), conv.copy(weight), 0]
    if conv_amx.applies(conv):
        return conv_amx.forward(conv)
    result = conv.blocked(out)
    first = conv.first and conv.taps > 1
    reading = 0 if conv.channels_last or first else conv.blocked(source) + result - size(out)
    if conv.transposed and not conv.channels_last:
        reading += size(out) * (2 if conv.half else 1)
    # These come back by way of a second layout.
    twice = conv.transposed or (conv.groups > 1 and source.dim() == 5)
    wide = conv.channels_last or conv.transposed
    scratch = conv.scratch(scatters=conv.transposed)
    if conv.half and (conv.taps == 1 or conv.transposed or conv.may_unfold(for_weight=False)):
        scratch += conv.threads * 3 * conv.sample(out)  # sums in single precision, in whole tiles
    depthwise = conv.depthwise and not (conv.channels_last and (conv.dilated or conv.transposed))
    packed = conv.blocked_weight(depthwise=depthwise, wide=wide, first=first)
    return [
        conv.copy(source) + max(reading, result + (size(out) if twice else 0)),
        conv.copy(weight) + packed,
        scratch,
    ]


def backward(args: Sequence[Any], out: Any) -> list[int]:
    gradient, source, weight = args[:3]
    if not gradient.numel() or not source.numel():
        return [0, 0, 0]
    conv = Convolution(source, weight, gradient, *args[4:10])
    for_source, for_weight = args[10][0], any(args[10][1:])  # one kernel does weight and bias
    copies = conv.copy(source) + conv.copy(gradient)
    if not conv.onednn:
        pieces = 2 * size(source) + size(gradient) if conv.groups > 1 else 0
        columns = source.size(0) * conv.columns()
        if source.dim() == 5:  # unfolds for the input's gradient even when there is one tap
            columns = max(columns, size(source))
        if conv.half and args[10][2]:  # the bias's gradient is summed in single precision
            columns = max(columns, 2 * size(gradient) + 4 * gradient.size(1))
        return [copies + pieces + columns, conv.copy(weight) + (size(weight) if pieces else 0), 0]
    if conv_amx.applies(conv):
        return conv_amx.backward(conv, for_source=for_source, for_weight=for_weight)
    first = conv.first and conv.taps > 1 and not for_source and not conv.dilated
    if first and conv.threads == 1 and not (conv.half or conv.channels_last):
        return _first_layer(conv)
    activations = conv.blocked(gradient) + (0 if first else conv.blocked(source))
    if for_source and not conv.channels_last and (conv.strided or source.dim() == 5):
        activations = max(activations, conv.blocked(source) + size(source))
    # The depthwise kernel for the weight's gradient stops at a width of three. Beyond it, with
    # channels last, every channel is padded to a group of a whole vector by a whole vector.
    fallback = conv.may_unfold(for_weight=for_weight) or source.dim() == 5
    depthwise = conv.depthwise and not (conv.channels_last and fallback)
    wide = conv.channels_last or (conv.strided and for_source) or conv.transposed
    packed = conv.blocked_weight(depthwise=depthwise, wide=wide, first=first)
    weights = packed + (size(weight) if conv.channels_last else 0)
    if conv.half and depthwise and conv.strided and for_source:
        weights = max(weights, 2 * BLOCK * packed)  # no depthwise kernel: channels are padded
    scratch = conv.scratch(scatters=for_source and not conv.transposed, for_weight=for_weight)
    if for_weight:
        # Threads that share out the batch each sum their own gradient, in single precision.
        sums = packed * (2 if conv.half else 1)
        # oneDNN weighs that against sharing out the channels, which it prefers for large weights.
        others = conv.threads - 1
        affordable = others * (size(source) + size(gradient)) // (packed * (1 if conv.half else 2))
        scratch += sums * min(others, affordable)
        if IS_AVX2 and others and conv.taps == 1:  # this kernel weighs nothing, but sums in pieces
            scratch += conv.threads * min(sums, 1 << 20)
        if conv.half:
            weights = max(weights, packed + sums - size(weight))
            # Pairs of positions are interleaved, in copies of one sample.
            groups = 1 if depthwise else conv.groups
            samples = conv.sample(source, groups) + conv.sample(gradient, groups)
            copiers = conv.threads if conv.taps == 1 else min(conv.threads, source.size(0) + 1)
            scratch += copiers * samples * 5 // 4 + conv.threads * 32768
    if for_weight and not (conv.half or conv.channels_last or conv.transposed):
        if fallback and not conv.strided and source.dim() < 5:
            # A pass that unfolds reads its operands as they lie, so it needs no blocked copies.
            activations = max(0, activations - conv.threads * conv.columns())
        # The weight's gradient is copied out last, when all else is freed. Where that phase is the
        # peak by so much that it stays so at larger shapes, the others need not be counted.
        last = conv.blocked_weight(depthwise=depthwise, wide=False, first=first)
        if last >= 3 * (activations + scratch + packed - size(weight)):
            activations, weights, scratch = 0, last, 8 * round_up(gradient.size(1), BLOCK)
    return [copies + activations, conv.copy(weight) + weights, scratch]


def _first_layer(conv: Convolution) -> list[int]:
    """The weight's gradient alone, for an image of few channels: a stem or a patch embedding."""
    source, weight, gradient = conv.source, conv.weight, conv.result
    # Under AVX2 only three channels are read as they lie, and a padded volume never is.
    pads = IS_AVX2 and (source.size(1) < 3 or (source.dim() == 5 and any(conv.padding)))
    activations = conv.blocked(gradient) + conv.blocked(source) * pads
    weights = conv.blocked_weight(depthwise=False, wide=False, first=not pads)
    sides = zip(source.shape[2:], weight.shape[2:], strict=True)
    if weight.size(-1) > WIDEST or (IS_AVX2 and any(side < width for side, width in sides)):
        # Or else it unfolds the image, one plane of a volume at a time.
        planes = gradient.size(2) if source.dim() == 5 else 1
        activations = max(activations, conv.columns() // planes)
        weights = max(weights, 4 * size(weight))
    copies = conv.copy(source) + conv.copy(gradient)
    return [copies + activations, conv.copy(weight) + weights, 1024 + 8 * gradient.size(1)]
