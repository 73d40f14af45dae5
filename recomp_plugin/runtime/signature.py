"""Reduce a call's arguments to what decides its memory: a form, and the tensors' dimensions."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

# Longer lists hold one item per example, so their length is no part of the form.
_LONGEST_LIST = 8
_DEEPEST = 4


class Signature(NamedTuple):
    form: tuple[Hashable, ...]
    dims: tuple[int, ...]
    size: int


def signature_of(args: Any, kwargs: Any) -> Signature:
    form: list[Hashable] = []
    dims: list[int] = []
    size = 0
    for item in _leaves((*args, *kwargs.values()), _DEEPEST):
        if isinstance(item, Tensor):
            shape = () if item.is_nested else item.shape
            form += item.dtype, len(shape), item.requires_grad
            # A jagged or data-dependent dimension is symbolic, and counts as none.
            dims += (n if type(n) is int else 1 for n in shape)
            size += item.numel() * item.itemsize
        elif item is None or item is True or item is False:
            form.append(item)
    return Signature(tuple(form), tuple(dims), size)


def tensors_within(result: Any) -> Iterator[Tensor]:
    return (item for item in _leaves((result,), _DEEPEST) if isinstance(item, Tensor))


def _leaves(items: Any, depth: int) -> Iterator[Any]:
    for item in items:
        if item is None or isinstance(item, Tensor | bool) or not depth:
            yield item
        elif isinstance(item, tuple | list):
            yield from _leaves(item[:_LONGEST_LIST] if isinstance(item, list) else item, depth - 1)
        elif isinstance(item, Mapping):
            yield from _leaves(item.values(), depth - 1)
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            members = (getattr(item, field.name, None) for field in dataclasses.fields(item))
            yield from _leaves(members, depth - 1)
