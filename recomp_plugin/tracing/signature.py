"""Reduce a call's arguments to what decides its memory: a form, and the tensors' dimensions."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from recomp_plugin._torch.tensors import leaves, tensors_in

# Longer lists hold one item per example, so their length is no part of the form.
_LONGEST_LIST = 8


class Signature(NamedTuple):
    form: tuple[Hashable, ...]
    dims: tuple[int, ...]
    # The bytes of each tensor, and of them all.
    sizes: tuple[int, ...]
    size: int

    @property
    def rows(self) -> int:
        """Of the first tensor, such as tokens."""
        rank = next((item for item in self.form if type(item) is int), 0)
        return math.prod(self.dims[: max(0, rank - 1)])

    @property
    def batch(self) -> int:
        """The first dimension of the first tensor that has several; 0 if there is none."""
        ranks = [item for item in self.form if type(item) is int]
        first = next((at for at, rank in enumerate(ranks) if rank > 1), None)
        return 0 if first is None else self.dims[sum(ranks[:first])]


def signature_of(args: Any, kwargs: Any) -> Signature:
    form: list[Hashable] = []
    dims: list[int] = []
    sizes: list[int] = []
    given = (*args, *kwargs.values())
    items = leaves(given, _LONGEST_LIST)
    if set(map(type, items)) <= {bool, type(None)}:
        # Only then are other objects opened: a cache or a config would make every call a new one.
        items += tensors_in(given, objects=True)[:_LONGEST_LIST]
    for item in items:
        if item is None or type(item) is bool:
            form.append(item)
        else:
            shape = () if item.is_nested else item.shape
            form += item.dtype, len(shape), item.requires_grad
            count = item.numel()
            # A jagged or data-dependent dimension is symbolic, and counts as none.
            dims += shape if type(count) is int else (n if type(n) is int else 1 for n in shape)
            sizes.append(count * item.itemsize)
    # A named tuple's own constructor is a Python call, and this runs for every layer.
    return tuple.__new__(Signature, (tuple(form), tuple(dims), tuple(sizes), sum(sizes)))
