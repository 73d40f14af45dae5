"""Copy what a recipe reads and somebody else may write, such as a mask, an input or a buffer.

Plain training need not have saved it, so its owner may change it by any route. The layers of one
pass through the model share one copy. An input or a buffer that autograd saves too, and that has no
alias, is spared until it gets one: any other write is an error. ``engines/csrc/borrowed.h`` is the
same.
Invariant: an anchor is a weight, a copy, spared, or made by its own layer or by this step's graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from recomp_plugin._torch.autograd import next_node_number, number_of
from recomp_plugin._torch.fsdp import GATHERED
from recomp_plugin._torch.tensors import (
    base_of,
    count_holders,
    inner_tensors,
    tensors_in,
    version_of,
)
from recomp_plugin.tape.storage import address_of, extent, private_copy, storage_of, view_storage

TOO_LARGE = "smaller than a copy of what it is made from, which its owner may change"
# A copy may be this many times as large as the results, since other recipes will share it.
_MOST_FOR_RESULTS = 2

_WORTH_SPARING = 1 << 12

# By their ids.
Storages = dict[int, weakref.ref[UntypedStorage]]


def weights_of(model: nn.Module) -> Storages:
    """Parameters, and the quantised matrices that some libraries keep as buffers."""
    buffers = (buffer for buffer in model.buffers() if not nn.parameter.is_lazy(buffer))
    parameters = (each for each in model.parameters() if not nn.parameter.is_lazy(each))
    parts = (
        t for each in (*parameters, *filter(is_quantised, buffers)) for t in inner_tensors(each)
    )
    return {id(each): weakref.ref(each) for each in map(storage_of, parts) if each is not None}


def is_quantised(tensor: Tensor) -> bool:
    is_narrow = tensor.itemsize == 1 or tensor.dtype is torch.int32
    return is_narrow and tensor.dim() > 1 and tensor.dtype is not torch.bool


def copied_bytes(tensor: Tensor) -> int:
    return extent(tensor) * tensor.itemsize


def is_worth_copying(tensors: list[Tensor], result: Any) -> bool:
    results = sum(each.nbytes for each in tensors_in(result) if storage_of(each) is not None)
    return max(map(copied_bytes, tensors)) <= _MOST_FOR_RESULTS * results


def region_of(tensor: Tensor) -> Hashable:
    return version_of(tensor), tensor.dtype, tensor.storage_offset(), extent(tensor)


class LayerBuffers:
    """Those of a layer's buffers that are worth sparing, and whose memory is torch's own."""

    def __init__(self, layer: nn.Module) -> None:
        self._slots = [
            (module, name)
            for module in layer.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer) and buffer.numel() >= _WORTH_SPARING
        ]
        # Showing memory to NumPy makes it fixed-size for good, like memory that is NumPy's.
        self._own: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def __call__(self) -> list[Tensor]:
        found = []
        for buffer in tensors_in([getattr(module, name, None) for module, name in self._slots]):
            if (storage := storage_of(buffer)) is not None:
                if storage.resizable():
                    self._own.add(storage)
                if storage in self._own and not (buffer.is_cpu and storage.is_shared()):
                    found.append(buffer)
        return found


class Borrowed:
    def __init__(self, weights: Storages) -> None:
        # How often the copies have been forgotten.
        self.round = 0
        # Addresses of storages: the running layer's own, and its arguments from an earlier graph.
        self.own: set[int | None] = set()
        self._older: set[int | None] = set()
        # Its other arguments that have no alias, and those of them that autograd has saved.
        self.unaliased: set[int | None] = set()
        self.spared: set[int] = set()
        # Its buffers that have no alias.
        self.lone: set[int | None] = set()
        self._weights, self.first_node = weights, next_node_number()
        # How often the running layer has been called before.
        self.number: int | None = None
        # For a storage's id and a region of it: the storage, its copy and where that starts.
        self._copies: dict[int, dict[Hashable, Any]] = {}

    def begin_layer(self, number: int, arguments: Any, buffers: Sequence[Tensor] = ()) -> None:
        if number != self.number:
            self.begin_pass(number)
        self.own, self._older, self.unaliased = set(), set(), set()
        for tensor in tensors_in((arguments, buffers)):
            if (node := base_of(tensor).grad_fn) is not None:
                kind = self._older if number_of(node) < self.first_node else self.own
                kind.update(map(address_of, inner_tensors(tensor)))
            is_outside = node is None or number_of(node) < self.first_node
            if is_outside and (storage := storage_of(tensor)) and count_holders(storage) == 1:
                self.unaliased.add(address_of(tensor))
        self.lone = self.unaliased.intersection(map(address_of, buffers))

    def note_saved(self, tensor: Tensor) -> None:
        if (address := address_of(tensor)) in self.unaliased:
            self.own.add(address)
            self.spared.add(id(tensor.untyped_storage()))

    def includes(self, tensor: Tensor) -> bool:
        address = address_of(tensor)
        if self.number is None or address is None or address in self.own or not tensor.numel():
            return False
        is_outside = address in self._older or base_of(tensor).grad_fn is None
        return is_outside and not self.is_weight(tensor)

    def is_weight(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        is_listed = (listed := self._weights.get(id(storage))) is not None and listed() is storage
        return (
            is_listed or id(storage) in GATHERED or issubclass(type(base_of(tensor)), nn.Parameter)
        )

    def copy_of(self, tensor: Tensor) -> Tensor:
        source = tensor.untyped_storage()
        copies, region = self._copies.setdefault(id(source), {}), region_of(tensor)
        original, copied, offset = copies.get(region, (None, None, 0))
        if original is not None and original() is source and (storage := copied()) is not None:
            return view_storage(storage, (tensor.dtype, tensor.shape, tensor.stride(), offset))
        copy = private_copy(tensor)
        copies[region] = (
            weakref.ref(source),
            weakref.ref(copy.untyped_storage()),
            copy.storage_offset(),
        )
        return copy

    def forget(self, storage: UntypedStorage) -> None:
        self._copies.pop(id(storage), None)

    def begin_pass(self, number: int) -> None:
        """The owners have had their turn."""
        self.round, self.number, self._copies = self.round + 1, number, {}
