"""The workspace of CPU matrix products and fused attention, in the terms of `workspace`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.operators import (
    HAS_AVX512_BF16,
    multiplies_in_tiles,
    onednn_half_types,
)

# Half-precision products go to oneDNN where the processor can run them. Single precision goes to
# BLAS, whose buffers bypass torch's allocator.
_ONEDNN_TYPES = onednn_half_types()
_EMULATED_BF16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and not HAS_AVX512_BF16
_AMX_CACHE = 3 << 19  # three quarters of a core's second-level cache


def size(tensor: Tensor) -> int:
    """The bytes of a dense tensor of this shape and type."""
    return tensor.numel() * tensor.element_size()


def round_up(count: int, block: int) -> int:
    return -(-count // block) * block


def product(args: Sequence[Any], out: Tensor) -> list[int]:
    """`mm`, `bmm`, `addmm`, `baddbmm` and `_grouped_mm`: copies of the factors, then scratch."""
    left, right = [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()][-2:]
    rows, depth, columns = left.size(-2), left.size(-1), right.size(-1)
    if not _uses_onednn(left) or left.numel() * columns <= 16**3:
        # BLAS takes one matrix of a batch at a time.
        return [_blas_copy(left), _blas_copy(right), 0, 0]
    copies = [0 if _is_dense(factor) else size(factor) for factor in (left, right)]
    threads = torch.get_num_threads()
    if multiplies_in_tiles(left.dtype):
        transposed = left.stride(-1) != 1 and not copies[0]
        return [*copies, *_amx_buffers(rows, depth, columns, threads, transposed=transposed)]
    # Rows that lie a large power of two apart would fight over the cache, so they are copied too.
    repacked = left.stride(-1) != 1 or left.stride(-2) % 4096 == 0
    if left.dim() == 2 and left.stride(-1) != 1 and columns < 64 * threads:
        # With too few columns to go round, threads share out the rows that they repack.
        rows = min(rows, max(64, round_up(rows, threads) // threads))
    scratch = _tiles(rows, depth, columns, repacked=repacked)
    accumulator = 4 * out.numel() if _EMULATED_BF16 else 0
    return [*copies, threads * scratch, accumulator]


def is_emulated(tensor: Tensor) -> bool:
    return _EMULATED_BF16 and tensor.dtype is torch.bfloat16 and _uses_onednn(tensor)


def _uses_onednn(tensor: Tensor) -> bool:
    return _ONEDNN_TYPES.get(tensor.dtype, False) and bool(torch.backends.mkldnn.enabled)


def _blas_copy(factor: Tensor) -> int:
    """BLAS wants one stride of 1, and another that is at least as long as that side."""
    (rows, columns), (down, across) = factor.shape[-2:], factor.stride()[-2:]
    by_rows = across == 1 and (down >= columns or rows == 1)
    by_columns = down == 1 and (across >= rows or columns == 1)
    return 0 if by_rows or by_columns else rows * columns * factor.element_size()


def _is_dense(factor: Tensor) -> bool:
    if factor.dim() == 2:
        return not _blas_copy(factor)
    (_, rows, columns), (step, down, across) = factor.shape, factor.stride()
    return factor.is_contiguous() or (step, down, across) == (rows * columns, 1, rows)


def _tiles(rows: int, depth: int, columns: int, *, repacked: bool) -> int:
    """One thread's buffers in oneDNN's blocked product, which stop growing at cache size."""
    depth, columns = min(round_up(depth, 32), 1024), 32 if 16 <= columns <= 32 else 64
    rows = min(round_up(rows, 16), 320)
    left = 0
    if repacked:  # beyond one block of depth, two are held, both padded in full
        left = 2 * rows * (depth + 32) if depth <= 512 else 4608 * rows + 65536
    return left + 2 * depth * columns + 4 * rows * columns + 6144


def _amx_buffers(
    rows: int, depth: int, columns: int, threads: int, *, transposed: bool
) -> tuple[int, int]:
    """With AMX: the threads' repacked factors, and their partial sums in single precision.

    oneDNN picks its blocks by a cost model, so these are the most that it may take.
    """
    shape = rows, depth, columns, threads
    if min(rows, columns) == 1 or depth <= 2:  # strides do not tell which way such a factor lies
        packed, sums = map(max, _amx_strips(*shape), _amx_panels(*shape))
    else:
        packed, sums = _amx_strips(*shape) if transposed else _amx_panels(*shape)
    return threads * (packed + 6144), sums


def _amx_panels(rows: int, depth: int, columns: int, threads: int) -> tuple[int, int]:
    """The left factor is read in place, against as much of the right as fits the cache."""
    padded, wide = round_up(depth, 32), 32 if 16 <= columns <= 32 else round_up(columns, 64)
    least = 2 * padded * min(wide, 64) if min(rows, columns) <= 32 else 0
    packed = max(least, min(2 * padded * wide, _AMX_CACHE))
    if depth % 32 or depth % 4096 == 0:  # a strip of the left is copied all the same
        packed += 64 * min(padded + 32, 4096)
    if depth <= (448 if threads == 1 else 255):  # is summed in one go
        return packed, 0
    if threads == 1 and 4 * (padded + 128) * (wide + 32) < _AMX_CACHE:
        # All of the right fits. Only a walk along its columns, 32 at a time, has partial sums.
        return packed, 0 if rows >= columns >= 32 else 4 * round_up(rows, 32) * 32
    return packed, threads * 4 * round_up(rows, 32) * min(wide, 1024)


def _amx_strips(rows: int, depth: int, columns: int, threads: int) -> tuple[int, int]:
    """The left factor is transposed in strips, against 64 columns of the right."""
    strip = min(round_up(rows, 16 if rows <= 32 else 64), 256)
    padded = round_up(depth, 32 if depth <= 1024 else 512)
    most = _AMX_CACHE + (192 * padded if min(rows, columns) <= 32 else 0)
    packed = min(2 * (padded + 64) * (strip + 64) * 17 // 16, most)
    if depth <= 1024:
        return packed, threads * 4 * strip * 64
    wide = round_up(columns, 64)
    sums = strip * min(wide, 256)
    if threads >= 16:  # they may share out the depth, if the result is too small to go round
        sums += min(rows * wide, 1 << 20)
    return packed, threads * 4 * sums


def _one_thread(
    dtype: torch.dtype, rows: int, depth: int, columns: int, *, transposed: bool
) -> int:
    """The buffers of a product that a thread of a fused kernel computes alone."""
    if multiplies_in_tiles(dtype):
        return sum(_amx_buffers(rows, depth, columns, 1, transposed=transposed))
    return _tiles(rows, depth, columns, repacked=transposed)


def _attention_block(query: Tensor, key: Tensor) -> tuple[int, int]:
    """How many queries and keys the fused kernel takes at a time."""
    queries = query.size(-2)
    block = 256 if queries >= 768 else 64 if queries >= 192 else 32
    return min(queries, block), round_up(min(key.size(-2), 512), 2)


def attention(args: Sequence[Any], out: Any) -> list[int]:
    """Each thread holds one block of scores and of the result in single precision."""
    query, key, value = args[:3]
    queries, keys = _attention_block(query, key)
    block = 4 * queries * (keys + query.size(-1) + 2)
    packed = 0
    if query.element_size() == 2:
        block += 2 * queries * keys
        if multiplies_in_tiles(query.dtype):  # keys and values are repacked for every query head
            packed = (size(key) + size(value)) * (query.size(1) // key.size(1))
            block += 2 * (queries + 2 * keys) * query.size(-1)
    return [torch.get_num_threads() * block * max(1, query.element_size() // 4), packed]


def attention_backward(args: Sequence[Any], out: Any) -> list[int]:
    """The gradient is made contiguous as (batch, position, head); blocks hold two score tiles."""
    gradient, query, key = args[:3]
    queries, keys = _attention_block(query, key)
    block = max(4, query.element_size()) * queries * (2 * keys + 1)
    if query.element_size() == 2:
        block += 4 * queries * keys
    if _uses_onednn(query):
        width = query.size(-1)
        block += max(
            _one_thread(query.dtype, keys, queries, width, transposed=True),
            _one_thread(query.dtype, queries, keys, width, transposed=False),
            _one_thread(query.dtype, queries, width, keys, transposed=False),
            4 * max(keys, queries) * max(width, queries) if _EMULATED_BF16 else 0,
        )
    copy = 0 if gradient.transpose(1, 2).is_contiguous() else size(gradient)
    return [torch.get_num_threads() * block, copy]
