"""Reduce a call's arguments to what decides its memory: a form, and the tensors' dimensions."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

# Longer lists hold one item per example, so their length is no part of the form.
_LONGEST_LIST = 8
_DEEPEST = 4
_SCALARS = (int, float, str)


class Signature(NamedTuple):
    form: tuple[Hashable, ...]
    dims: tuple[int, ...]
    # The bytes of each tensor.
    sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.sizes)


def signature_of(args: Any, kwargs: Any) -> Signature:
    form: list[Hashable] = []
    dims: list[int] = []
    sizes: list[int] = []
    for item in _leaves((*args, *kwargs.values()), _DEEPEST, []):
        if isinstance(item, Tensor):
            shape = () if item.is_nested else item.shape
            form += item.dtype, len(shape), item.requires_grad
            count = item.numel()
            # A jagged or data-dependent dimension is symbolic, and counts as none.
            dims += shape if type(count) is int else (n if type(n) is int else 1 for n in shape)
            sizes.append(count * item.itemsize)
        else:
            form.append(item)
    return Signature(tuple(form), tuple(dims), tuple(sizes))


def tensors_within(result: Any) -> Iterator[Tensor]:
    return (item for item in _leaves((result,), _DEEPEST, []) if isinstance(item, Tensor))


def _leaves(items: Any, depth: int, found: list[Any]) -> list[Any]:
    """Add the tensors, flags and Nones within ``items`` to ``found``."""
    for item in items:
        if item is None or item is True or item is False or isinstance(item, Tensor):
            found.append(item)
        elif not depth or type(item) in _SCALARS:
            continue
        elif isinstance(item, tuple):
            _leaves(item, depth - 1, found)
        elif isinstance(item, list):
            _leaves(item[:_LONGEST_LIST], depth - 1, found)
        elif isinstance(item, Mapping):
            _leaves(item.values(), depth - 1, found)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            members = (getattr(item, field.name, None) for field in dataclasses.fields(item))
            _leaves(members, depth - 1, found)
    return found
