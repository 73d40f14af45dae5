"""Looking at a tensor's memory: whether it is plain, what it holds, and copies of it."""

from __future__ import annotations

import ctypes
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin._torch.tensors import (
    ORDINARY,
    data_ptr,
    has_memory,
    has_own_dispatch,
    is_zero_tensor,
    storage_address,
    storage_ptr,
)

Geometry = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], Any]

_STRIDED = torch.strided
_PROBE_BYTES, _PROBE_SAMPLES = 256, 32
# The address space as an array: a slice of it is ten times faster than ``ctypes.string_at``.
_MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(0)
# Kernels choose vector widths by address, so a copy keeps the original's alignment.
_ALIGNMENT = 64
# A GPU takes up to hundreds of MiB of workspace to add more rows than this into few sums.
_MOST_ROWS = 255


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    return tensor.untyped_storage() if has_memory(tensor) else None


def address_of(tensor: Tensor) -> int | None:
    """Identify ``tensor``'s storage without making a Python object of it."""
    return storage_address(tensor) if has_memory(tensor) else None


def is_plain(tensor: Tensor) -> bool:
    """Whether dtype, sizes, strides and offset say all there is to say about ``tensor``."""
    return (
        (type(tensor) in ORDINARY or not has_own_dispatch(type(tensor)))
        and tensor.layout is _STRIDED
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not is_zero_tensor(tensor)
    )


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def blank_layout(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense tensor with no memory."""
    with no_dispatch_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def layout_of(tensor: Tensor) -> Tensor:
    """A tensor with no memory, and the same sizes, strides and type."""
    with no_dispatch_modes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def view(base: Tensor, geometry: Geometry) -> Tensor:
    dtype, size, stride, offset = geometry
    if dtype is base.dtype:
        return base.as_strided(size, stride, offset)
    return view_storage(base.untyped_storage(), geometry)


def view_storage(storage: UntypedStorage, geometry: Geometry) -> Tensor:
    dtype, size, stride, offset = geometry
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


def covers_storage(tensor: Tensor) -> bool:
    """Whether each byte of the storage belongs to exactly one element of ``tensor``."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() == extent(tensor) * tensor.itemsize


def extent(tensor: Tensor) -> int:
    if tensor.numel() == 0:
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def private_copy(tensor: Tensor) -> Tensor:
    """Copy the memory under ``tensor``, keeping its strides and alignment."""
    offset = int(tensor.storage_offset()) if tensor.numel() else 0
    # Memory that came from NumPy may start at any address.
    start = data_ptr(tensor) if type(tensor) in ORDINARY else offset * tensor.itemsize
    lead, count = start % _ALIGNMENT // tensor.itemsize, extent(tensor)
    memory = tensor.new_empty(lead + count)
    memory[lead:] = tensor.as_strided((count,), (1,), offset)
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def probe(tensor: Tensor, storage: UntypedStorage) -> bytes | None:
    """Read a few bytes of a CPU tensor, to notice writes that bypass its version counter."""
    if not tensor.is_cpu or type(tensor) not in ORDINARY:
        # Reading would synchronise. A storage that was freed by hand is still noticed.
        return None if storage.nbytes() else b""
    # Never past the storage, which sharding may have freed, nor into a neighbouring view.
    size, count = storage.nbytes(), tensor.nbytes
    if not (size and count):
        return b""
    start = data_ptr(tensor)
    room = storage_ptr(storage) + size - start
    if room <= 0:
        return b""
    if count != room and not tensor.is_contiguous():
        count = tensor.itemsize
    count = min(room, count)
    first: bytes = _MEMORY[start : start + min(_PROBE_BYTES, count)]
    if count <= _PROBE_BYTES:
        return first
    # An odd step meets every byte of an element in turn.
    rest: bytes = _MEMORY[start + count - 2 : start : -(count // _PROBE_SAMPLES | 1)]
    return first + rest


def fingerprint(storage: UntypedStorage) -> int:
    """A digest of the storage's bytes that allocates next to nothing. Fake storage gives 0."""
    size = storage.nbytes()
    if size == 0 or storage.device.type == "meta":
        return 0
    if storage.device.type == "cpu" and size < 1 << 16:
        start = storage_ptr(storage)
        return zlib.crc32(_MEMORY[start : start + size])
    # Column sums over a prime width notice moved elements as well as changed ones.
    width = 127
    rows = size // (8 * width)
    with no_dispatch_modes():
        words = view_storage(storage, (torch.int64, (rows, width), (width, 1), 0))
        done = rows * width * 8
        tail = view_storage(storage, (torch.uint8, (size - done,), (1,), done))
        sums = words.new_zeros(width)
        while len(words) > _MOST_ROWS and not words.is_cpu:
            whole = len(words) - len(words) % _MOST_ROWS
            sums += words[whole:].sum(0)
            words = words[:whole].view(-1, _MOST_ROWS, width).sum(1)
        sums += words.sum(0)
        return hash((*sums.tolist(), *tail.tolist()))
