"""The workspace of half-precision convolutions on processors with AMX, in the terms of `conv`.

These kernels read channels last, whatever the caller's layout, and copy their input into padded
rows. oneDNN picks the rows to copy at a time by a cost model, so the terms bound its choices.
"""

from dataclasses import dataclass
from math import ceil, prod

from torch import Tensor

from recomp_plugin._torch.operators import multiplies_in_tiles
from recomp_plugin.devices.workspace.conv_call import Convolution
from recomp_plugin.devices.workspace.matmul import round_up, size

_TILE = 32  # a tile's row, in elements
_EACH = 40960  # a thread's tiles, addresses and masks, each rounded up to pages
_POSITIONS = 2048  # of the result, that a thread computes from one copy
_CACHE = 1 << 20  # what the copies for the weight's gradient take of the second-level cache


@dataclass
class _Axis:
    large: int
    small: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """How far the filter's last tap lies from its first."""
        return (self.taps - 1) * self.dilation

    def span(self, stops: int) -> int:
        """The positions that the filter covers in this many stops."""
        return (stops - 1) * self.stride + self.reach + 1


def applies(conv: Convolution) -> bool:
    """Depthwise convolutions have no sum over channels to give to tiles."""
    return multiplies_in_tiles(conv.source.dtype) and not conv.depthwise


def forward(conv: Convolution) -> list[int]:
    reordered = 0 if conv.channels_last else max(size(conv.source), 2 * size(conv.result))
    scratch = _to_large(conv) if conv.transposed else _to_small(conv)
    return [conv.copy(conv.source) + reordered, conv.copy(conv.weight) + _packed(conv), scratch]


def backward(conv: Convolution, *, for_source: bool, for_weight: bool) -> list[int]:
    source, gradient = conv.source, conv.result
    reordered = weights = scratch = 0
    if for_source:
        reordered, weights = max(size(gradient), 2 * size(source)), _packed(conv)
        scratch = _to_small(conv) if conv.transposed else _to_large(conv)
    if for_weight:
        reordered = max(reordered, size(gradient) + size(source))
        # It is summed in single precision, beside its packed form. The result is made afterwards.
        packed = _packed(conv, outer=16)
        weights = max(weights, 3 * packed - size(conv.weight))
        scratch = max(scratch, _for_weight(conv, sums=2 * packed))
    activations = conv.copy(source) + conv.copy(gradient) + (0 if conv.channels_last else reordered)
    return [activations, conv.copy(conv.weight) + weights, scratch]


def _axes(conv: Convolution) -> list[_Axis]:
    """Depth, height and width."""
    shapes = [tensor.shape[2:] for tensor in (*conv.sides, conv.weight)]
    count = len(shapes[0])
    settings = [
        list(values) * (count // len(values))  # one value stands for every axis
        for values in (conv.stride, conv.padding, conv.dilation)
    ]
    axes = [_Axis(*values) for values in zip(*shapes, *settings, strict=True)]
    return [_Axis(1, 1, 1, 1, 0, 1)] * (3 - count) + axes


def _packed(conv: Convolution, outer: int = _TILE) -> int:
    rows, columns = conv.weight.size(0) // conv.groups, conv.weight.size(1)
    return 2 * conv.groups * round_up(rows, outer) * round_up(columns, _TILE) * conv.taps


def _channels(conv: Convolution, tensor: Tensor) -> int:
    return tensor.size(1) // conv.groups


def _position(conv: Convolution, tensor: Tensor) -> int:
    """The bytes of one position, with each group's channels in whole tiles, or pairs if few."""
    channels = _channels(conv, tensor)
    return 2 * conv.groups * round_up(channels, 2 if channels < _TILE else _TILE)


def _to_small(conv: Convolution) -> int:
    """The scratch of a pass that slides the filter."""
    large, axes = conv.sides[0], _axes(conv)
    each, shared = _rows(conv, large, axes, _POSITIONS), 0
    if _channels(conv, large) <= _TILE // 2 and conv.taps > 1:
        shared = _packed(conv)  # its taps are laid side by side, to fill tiles
        if _stacks_rows(conv, large, axes):
            each = _rows(conv, large, axes, 1) * axes[1].taps ** 2
    return conv.threads * (each + _tables(conv, large)) + shared


def _stacks_rows(conv: Convolution, large: Tensor, axes: list[_Axis]) -> bool:
    """Whether all the filter's rows are laid side by side, since one alone fills tiles badly."""
    _, height, width = axes
    if large.dim() != 4 or conv.dilated or (width.small <= 48 and width.small % 16):
        return False
    row = width.taps * _channels(conv, large)
    one, every = (count / round_up(count, _TILE) for count in (row, row * height.taps))
    return every > max(one, 0.7)


def _to_large(conv: Convolution) -> int:
    """The scratch of a pass that spreads each position over the filter's reach."""
    (large, small), axes = conv.sides, _axes(conv)
    if conv.strided:  # works from a padded sample, and gathers a row of the result
        padded = prod(axis.small + 2 * ceil(axis.reach / axis.stride) for axis in axes)
        each = 2 * padded * conv.groups * round_up(_channels(conv, small), _TILE) + _EACH
        width = axes[2]
        each += max(width.large, width.stride * min(width.large, 256)) * _position(conv, large)
    else:  # is the same as sliding the mirrored filter
        mirrored = [
            _Axis(axis.small, axis.large, axis.taps, 1, axis.reach - axis.padding, axis.dilation)
            for axis in axes
        ]
        each = _rows(conv, small, mirrored, _POSITIONS)
    return conv.threads * (each + _tables(conv, small))


def _rows(conv: Convolution, read: Tensor, axes: list[_Axis], positions: int) -> int:
    """A thread's copy of the rows from which it computes this many positions."""
    depth, height, width = axes
    if conv.taps == 1 and not any(conv.padding):  # are read in place, unless they must be gathered
        is_gathered = conv.strided or _channels(conv, read) % 2
        return prod(axis.small for axis in axes) * _position(conv, read) if is_gathered else 0
    block = min(height.small, ceil(positions / width.small))
    rows = height.span(block) + 2 * max(0, height.padding)
    rows += height.taps * height.dilation + block  # they are rounded up to whole blocks
    planes = depth.span(min(depth.small, ceil(positions / (block * width.small))))
    planes += 2 * max(0, depth.padding)
    return planes * rows * width.span(width.small) * width.stride * _position(conv, read)


def _tables(conv: Convolution, read: Tensor) -> int:
    """A thread has addresses for every tap and tile of channels."""
    return _EACH + 64 * conv.taps * ceil(_channels(conv, read) / _TILE)


def _for_weight(conv: Convolution, *, sums: int) -> int:
    """Teams of threads share out the batch's rows. Each has transposed copies and its own sums."""
    (large, small), axes = conv.sides, _axes(conv)
    depth, height, width = axes
    columns = round_up(width.large + 2 * width.padding, _TILE * width.stride)
    stops = round_up(width.small, 2 if width.small <= _TILE else _TILE)
    read, given = (  # one row of one group
        2 * count * round_up(_channels(conv, side), 16)
        for count, side in ((columns, large), (stops, small))
    )

    def need(teams: int) -> int:
        block = min(height.small, conv.threads // teams * _CACHE // (read + given) + 1)
        if conv.taps == 1 and not conv.strided:  # a whole sample counts as one row
            block = height.small
        rows = min(height.large, height.stride * height.span(block))
        copies = conv.groups * (depth.large * rows * read + depth.small * block * given)
        each = _EACH + 64 * conv.taps * depth.small * block
        biases = 4 * conv.groups * round_up(_channels(conv, conv.result), 16)
        return teams * (copies + biases + sums) - sums + conv.threads * each + 32 * columns

    scratch = max(need(1), need(min(conv.threads, small.size(0) * small.size(2))))
    if any(2 * axis.padding > axis.reach + 1 or axis.reach >= axis.large > 1 for axis in axes):
        # Mostly padding is read. oneDNN may then unfold a sample in each thread.
        scratch = max(scratch, conv.threads * (conv.columns() + 8 * size(conv.weight)))
    return scratch
