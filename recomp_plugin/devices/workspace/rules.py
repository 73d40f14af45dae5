"""What a CPU kernel allocates for itself, which no dispatch mode sees.

`workspace` bounds how far the allocator's peak during one operator exceeds what is held once it
has returned. It reads shapes, strides and types only, so fake tensors do as well as real ones.
The rules follow ATen's kernels and are held against the allocator by the tests. Where they fall
short: oneDNN picks its scratch buffers by instruction set, so those terms are bounds rather than
counts, and an operator that no rule covers, a foreign one for instance, counts as needing nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.operators import schema_of
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices.workspace import conv, matmul
from recomp_plugin.devices.workspace.matmul import round_up, size

# A rule sees the arguments in schema order, with defaults filled in, and the result.
_Rule = Callable[[Sequence[Any], Any], list[int]]

# A Python number becomes an 8-byte tensor, which is then cast to the type of the computation.
_NUMBER = 16
_INDEX = 8
_FLOAT = 4


def workspace(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, out: Any
) -> list[int]:
    """Terms, in bytes, whose sum bounds the memory that `func` takes and gives back.

    Terms that grow differently with the batch or the sequence are kept apart, and their number
    depends on the operator alone. The list is empty for other devices and for sparse tensors.
    """
    tensors = tensors_in(args) if _rule(func) else []
    if not tensors or not all(_is_plain(tensor) for tensor in tensors):
        return []
    return workspace_if_on_cpu(func, args, kwargs, out)


def workspace_if_on_cpu(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, out: Any
) -> list[int]:
    """The same for dense tensors on any device, ``meta`` included."""
    rule = _rule(func)
    if rule is None:
        return []
    given = kwargs or {}
    rest = [given.get(name, default) for name, default in _signature(func)[len(args) :]]
    return rule([*args, *rest], out)


@cache
def _rule(func: Any) -> _Rule | None:
    if func.namespace != "aten":
        return None
    name = func.overloadpacket.__name__
    name = name.removesuffix("_")  # in place or not, the kernel is the same
    if name in _RULES:
        return _RULES[name]
    if torch.Tag.pointwise in func.tags:
        return _pointwise
    return next((rule for family, rule in _FAMILIES.items() if family in name), None)


@cache
def _signature(func: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in schema_of(func).arguments]


def _is_plain(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.layout == torch.strided and not tensor.is_nested


def _copy(value: Any) -> int:
    """The bytes that `.contiguous()` takes."""
    if not isinstance(value, Tensor) or value.is_contiguous():
        return 0
    return size(value) + _tile(value)


def _tile(tensor: Tensor) -> int:
    """A transposed matrix is copied through a tile of 60 by 60, or 120 by 120 for bytes."""
    transposed = tensor.dim() == 2 and tensor.stride(0) == 1 and tensor.numel() >= 60 * 60
    return 60 * 60 * max(4, tensor.element_size()) if transposed else 0


def _cast(value: Any, dtype: torch.dtype) -> int:
    """The bytes that `.to(dtype)` takes."""
    if isinstance(value, Tensor) and value.dtype != dtype:
        return value.numel() * dtype.itemsize
    return 0


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() in (4, 5) and tensor.movedim(1, -1).is_contiguous()


def _contiguous(args: Sequence[Any], out: Any) -> list[int]:
    return [_copy(value) for value in args]


def _pointwise(args: Sequence[Any], out: Any) -> list[int]:
    """On CPU, operands are cast to a common type first, and the result is cast back if need be."""
    operands = tensors_in(args)
    result = tensors_in(out)[0]
    dtypes = [tensor.dtype for tensor in operands if tensor.dim()] or [operands[0].dtype]
    common = reduce(torch.promote_types, dtypes, result.dtype)
    if not common.is_floating_point and any(isinstance(value, float) for value in args):
        common = torch.get_default_dtype()
    casts = [_cast(value, common) for value in args]
    numbers = _NUMBER * sum(isinstance(value, int | float) for value in args)
    return [*casts, _cast(result, common) if result.dtype != torch.bool else 0, numbers]


def _selection(args: Sequence[Any], out: Any) -> list[int]:
    """As `_pointwise`, except that the mask stays as it is."""
    result = tensors_in(out)[0]
    return [0 if _is_mask(value) else _cast(value, result.dtype) for value in args] + [_NUMBER]


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool


def _gelu(args: Sequence[Any], out: Tensor) -> list[int]:
    """oneDNN takes a contiguous input, and reorders gradient and result if they differ from it."""
    return [0 if _copy(args[1]) or args[2] != "none" else 2 * _copy(args[0])]


def _sum(args: Sequence[Any], out: Tensor) -> list[int]:
    """Integers are widened first. Half precision is too, unless the innermost axis is summed."""
    source, dims = args[0], args[1] if isinstance(args[1], list | tuple) else None
    if _is_half(out) and dims and not _is_one_axis(source, dims):
        return [_FLOAT * source.numel(), _FLOAT * out.numel(), 0]
    # A full reduction has one partial result for each thread.
    partial = torch.get_num_threads() * _INDEX if out.numel() == 1 else 0
    return [_cast(source, out.dtype), 0, partial]


def _is_one_axis(tensor: Tensor, dims: Sequence[int]) -> bool:
    """Whether `dims` follow one another in memory, so that they can be taken as one."""
    axes = sorted((tensor.stride(dim), tensor.size(dim)) for dim in dims if tensor.size(dim) > 1)
    return all(step * count == outer for (step, count), (outer, _) in pairwise(axes))


def _mean(args: Sequence[Any], out: Tensor) -> list[int]:
    """Half precision is always widened."""
    dtype = torch.float32 if _is_half(out) else out.dtype
    return [_cast(args[0], dtype), _cast(out, dtype), torch.get_num_threads() * _INDEX + _NUMBER]


def _converted(args: Sequence[Any], out: Any) -> list[int]:
    """The input is cast to the result's type; each thread may hold a partial result."""
    return [_cast(args[0], tensors_in(out)[0].dtype), torch.get_num_threads() * _INDEX]


def _extremum(args: Sequence[Any], out: Any) -> list[int]:
    """Only the reduction of a whole tensor wants it contiguous."""
    return [_copy(args[0]) if isinstance(out, Tensor) else 0]


def _logsumexp(args: Sequence[Any], out: Tensor) -> list[int]:
    """Holds the input less its maximum, and a few tensors of the result's size."""
    shifted, rest = args[0].numel() * out.element_size(), 3 * size(out) + _NUMBER
    return [shifted, rest, sum(_sum(args, out))]


def _safe_softmax(args: Sequence[Any], out: Tensor) -> list[int]:
    """Marks every -inf, then the rows that hold nothing else."""
    rows = out.numel() // max(1, out.size(args[1])) if out.dim() else 1
    return [max(out.numel(), _copy(args[0]) + _cast(args[0], out.dtype)), rows, _NUMBER]


def _layer_norm_backward(args: Sequence[Any], out: Any) -> list[int]:
    """Each thread sums its own gradients of the weight and the bias."""
    partial = 2 * torch.get_num_threads() * prod(args[2]) * args[1].element_size()
    return [_copy(args[0]), _copy(args[1]), partial]


def _channel_sums(source: Tensor) -> int:
    """Two statistics per channel; with channels innermost, for each thread as well."""
    innermost = source.movedim(1, -1).is_contiguous()
    count = 2 + torch.get_num_threads() if innermost else 3
    return count * source.size(1) * max(_FLOAT, source.element_size())


def _batch_norm(args: Sequence[Any], out: Any) -> list[int]:
    return [_widened(args[:1]), _channel_sums(args[0])]


def _batch_norm_backward(args: Sequence[Any], out: Any) -> list[int]:
    """The input's gradient is allocated twice."""
    return [max(size(args[1]), _widened(args[:2])), 2 * _channel_sums(args[1])]


def _widened(tensors: Sequence[Tensor]) -> int:
    """Outside the two usual layouts, batch norm falls back on sums that widen half precision."""
    usual = all(t.is_contiguous() for t in tensors) or all(map(_is_channels_last, tensors))
    return _FLOAT * tensors[0].numel() + _NUMBER if _is_half(tensors[0]) and not usual else 0


def _group_norm(args: Sequence[Any], out: Any) -> list[int]:
    """Two sums per sample and channel; with channels innermost, for each thread as well."""
    source = args[0]
    threads = 1 if source.is_contiguous() else 1 + torch.get_num_threads()
    return [2 * threads * prod(source.shape[:2]) * max(_FLOAT, source.element_size())]


def _image(args: Sequence[Any], out: Any) -> list[int]:
    """Pooling and padding have kernels for the two usual layouts, and copy into one of them."""
    tensors = tensors_in(args)
    return [0 if all(map(_is_channels_last, tensors)) else sum(map(_copy, tensors))]


def _upsample(args: Sequence[Any], out: Tensor) -> list[int]:
    """May work on channels-last copies of input and result; else on tables of positions."""
    source = args[0]
    copies = 0 if _is_channels_last(source) and source.size(1) > 3 else size(source) + size(out)
    return [copies, 64 * sum(out.shape[2:])]


def _gather(args: Sequence[Any], out: Tensor) -> list[int]:
    """Gather and scatter build a half-precision result in single precision."""
    return [_FLOAT * out.numel() if _is_half(out) else 0]


def _join(args: Sequence[Any], out: Tensor) -> list[int]:
    """Pieces of another type may be copied, one at a time."""
    return [max(size(piece) if piece.dtype != out.dtype else 0 for piece in args[0])]


def _index(args: Sequence[Any], out: Any) -> list[int]:
    """A mask becomes the positions of its true elements, at worst all of them."""
    indices = [index for index in args[1] if index is not None]
    masks = sum(index.numel() * index.dim() * _INDEX for index in indices if _is_mask(index))
    return [masks, sum(_cast(index, torch.int64) for index in indices if not _is_mask(index))]


def _masked_select(args: Sequence[Any], out: Any) -> list[int]:
    """The mask as integers, and its running sum."""
    return [2 * _INDEX * max(args[0].numel(), args[1].numel())]


def _sort(args: Sequence[Any], out: Any) -> list[int]:
    """Positions along the sorted axis; a long vector of integers is radix-sorted in copies."""
    source = args[0]
    radix = source.dim() == 1 and not source.is_floating_point()
    return [_INDEX * max(source.shape, default=1), size(source) + size(out[1]) if radix else 0]


def _roll(args: Sequence[Any], out: Tensor) -> list[int]:
    """One axis at a time."""
    return [max(_copy(args[0]), min(len(args[1]) - 1, 2) * size(out))]


def _composite(temporaries: int) -> _Rule:
    """An operator written with other operators, which holds this many tensors like its input."""

    def rule(args: Sequence[Any], out: Any) -> list[int]:
        elements = max(tensor.numel() for tensor in tensors_in(args))
        return [temporaries * elements * max(_FLOAT, args[0].element_size()), 256]

    return rule


def _ctc_backward(args: Sequence[Any], out: Any) -> list[int]:
    """The backward recursion's table is as large as the forward's."""
    return [size(args[6])]


def _lstm(args: Sequence[Any], out: Any) -> list[int]:
    """oneDNN holds every step's gates and a copy of the sequence, and repacks the weights."""
    source, weights = args[0], args[1:3]
    gates = round_up(weights[0].size(0), 16) + 16
    packed = gates * sum(round_up(weight.size(1), 32) for weight in weights)
    width = gates + max(source.size(2), weights[1].size(1))
    return [_FLOAT * prod(source.shape[:2]) * width, 2 * _FLOAT * packed, 8192]


_RULES: dict[str, _Rule] = {
    "convolution": conv.forward,
    "convolution_backward": conv.backward,
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "_grouped_mm"), matmul.product),
    "_scaled_dot_product_flash_attention_for_cpu": matmul.attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": matmul.attention_backward,
    **dict.fromkeys(("where", "masked_fill"), _selection),
    **dict.fromkeys(("floor_divide", "rsub"), _pointwise),  # pointwise, but not tagged so
    "gelu_backward": _gelu,
    **dict.fromkeys(("sum", "nansum"), _sum),
    "mean": _mean,
    **dict.fromkeys(("cumsum", "cumprod", "prod", "linalg_vector_norm", "any", "all"), _converted),
    "logsumexp": _logsumexp,
    "_safe_softmax": _safe_softmax,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm_backward": _batch_norm_backward,
    **dict.fromkeys(("index", "index_put", "_index_put_impl", "_unsafe_index"), _index),
    "masked_select": _masked_select,
    "sort": _sort,
    "roll": _roll,
    "repeat": lambda args, out: [64 * len(args[1])],  # sorts its strides in tensors
    "histc": lambda args, out: [2 * (torch.get_num_threads() + 1) * size(out)],
    **dict.fromkeys(("isinf", "native_dropout", "median", "binary_cross_entropy"), _composite(1)),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss", "im2col"), _composite(2)),
    **dict.fromkeys(("binary_cross_entropy_with_logits", "scatter_reduce"), _composite(3)),
    "masked_scatter_backward": _composite(5),
    **dict.fromkeys(("gather", "scatter", "scatter_add"), _gather),
    **dict.fromkeys(("cat", "stack"), _join),
    **dict.fromkeys(("clone", "_to_copy"), lambda args, out: [_tile(args[0])]),
    "copy": lambda args, out: [_tile(args[1]) if isinstance(args[1], Tensor) else 0],
    "_ctc_loss_backward": _ctc_backward,
    **dict.fromkeys(("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"), _lstm),
    "embedding": lambda args, out: [_copy(args[1])],
    **dict.fromkeys(("max", "min"), _extremum),
    **dict.fromkeys(("embedding_dense_backward", "index_select", "masked_scatter"), _contiguous),
    **dict.fromkeys(("tril", "triu", "mv", "col2im", "log_sigmoid_forward"), _contiguous),
}
# Matched anywhere in the name, first to last.
_FAMILIES: dict[str, _Rule] = {
    "nll_loss": _contiguous,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "bicubic2d_backward": _contiguous,
    **dict.fromkeys(("1d_backward", "2d_backward", "3d_backward"), _image),
    "upsample": _upsample,
    "weight_norm": lambda args, out: [4 * _FLOAT * torch.get_num_threads() * out[1].numel()],
    **dict.fromkeys(("pool", "_pad1d", "_pad2d", "_pad3d", "shuffle"), _image),
    **dict.fromkeys(("softmax", "layer_norm", "_fft_", "cdist"), _contiguous),
}
