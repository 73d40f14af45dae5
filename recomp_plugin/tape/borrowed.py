"""Copy what a recipe reads and somebody else may write, such as a mask, an input or a buffer.

Plain training need not have saved it, so its owner may change it by any route. The layers of one
pass through the model share one copy. ``execute/csrc/borrowed.h`` is the same.
Invariant: an anchor is a weight, a copy, or made by its own layer or by this step's graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from recomp_plugin._torch.autograd import next_node_number, number_of
from recomp_plugin._torch.fsdp import GATHERED
from recomp_plugin._torch.tensors import base_of, inner_tensors, is_weight, tensors_in, version_of
from recomp_plugin.tape.storage import address_of, extent, private_copy, storage_of, view_storage

TOO_LARGE = "smaller than a copy of what it is made from, which its owner may change"
# A copy may be this many times as large as the results, since other recipes will share it.
_MOST_FOR_RESULTS = 2

Storages = weakref.WeakSet[UntypedStorage]


def weights_of(model: nn.Module) -> Storages:
    """Parameters, and the quantised matrices that some libraries keep as buffers."""
    buffers = (buffer for buffer in model.buffers() if not nn.parameter.is_lazy(buffer))
    parameters = (each for each in model.parameters() if not nn.parameter.is_lazy(each))
    parts = (
        t for each in (*parameters, *filter(is_quantised, buffers)) for t in inner_tensors(each)
    )
    return Storages(storage for storage in map(storage_of, parts) if storage is not None)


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


class Borrowed:
    def __init__(self, weights: Storages) -> None:
        # How often the copies have been forgotten.
        self.round = 0
        # Addresses of storages: the running layer's own, and its arguments from an earlier graph.
        self.own: set[int | None] = set()
        self._older: set[int | None] = set()
        self._weights, self._first_node = weights, next_node_number()
        self._pass: int | None = None
        # For a region of a storage, its copy and where that starts.
        self._copies: weakref.WeakKeyDictionary[UntypedStorage, dict[Hashable, Any]]
        self._copies = weakref.WeakKeyDictionary()

    def sort_arguments(self, number: int, arguments: Any) -> tuple[list[Tensor], list[Tensor]]:
        """A layer's call of that ``number`` begins. Returns the arguments that this step's graph
        has made, and those of an earlier one."""
        if number != self._pass:
            self.forget_all()
            self._pass = number
        found: tuple[list[Tensor], list[Tensor]] = [], []
        for tensor in tensors_in(arguments):
            if tensor.requires_grad and (node := base_of(tensor).grad_fn) is not None:
                found[number_of(node) < self._first_node].append(tensor)
        return found

    def begin_layer(self, number: int, arguments: Any) -> None:
        self.own, self._older = (
            {address_of(part) for tensor in tensors for part in inner_tensors(tensor)}
            for tensors in self.sort_arguments(number, arguments)
        )

    def includes(self, tensor: Tensor) -> bool:
        address = address_of(tensor)
        if self._pass is None or address is None or address in self.own:
            return False
        is_outside = address in self._older or base_of(tensor).grad_fn is None
        return is_outside and not self.is_weight(tensor)

    def is_weight(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return is_weight(tensor) or storage in self._weights or id(storage) in GATHERED

    def copy_of(self, tensor: Tensor) -> Tensor:
        copies, region = self._copies.setdefault(tensor.untyped_storage(), {}), region_of(tensor)
        reference, offset = copies.get(region, (None, 0))
        if reference is not None and (storage := reference()) is not None:
            return view_storage(storage, (tensor.dtype, tensor.shape, tensor.stride(), offset))
        copy = private_copy(tensor)
        copies[region] = weakref.ref(copy.untyped_storage()), copy.storage_offset()
        return copy

    def forget(self, storage: UntypedStorage) -> None:
        self._copies.pop(storage, None)

    def forget_all(self) -> None:
        self.round += 1
        if self._copies:
            self._copies.clear()
