"""One call of one module, in a form that can be run again on any of its rows.

It runs on a copy of the module that shares its weights. Invariant: no such run is seen by the
module's hooks or changes the module, and none sees what is set on the module after the call.
"""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from recomp_plugin._torch.modules import MEMBER_TABLES, uncached_weights
from recomp_plugin._torch.settings import autocast_dtype
from recomp_plugin._torch.tensors import has_own_dispatch, tree_flatten, tree_unflatten, version_of
from recomp_plugin._torch.zero import is_bookkeeping
from recomp_plugin.errors import anchor_changed
from recomp_plugin.tape.storage import is_plain

_SCALARS = type(None), bool, int, float, str, torch.dtype, torch.device
# They run outside ``forward``, and are filed under a count of all that the process has registered.
_HOOKS = "_hooks"
# A buffer up to this size is copied, since its owner may change it before backward.
_MOST_COPIED = 1 << 16


class Part:
    """It holds none of the call's tensors, which every run is given."""

    def __init__(
        self, name: str, module: nn.Module, forward: Any, leaves: Sequence[Any], layout: Any
    ) -> None:
        self.name, self._module, self._forward, self._layout = name, module, forward, layout
        self._leaves = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # The rows are all dimensions of the first tensor but its last.
        self.lead = tuple(tensors[0].shape[:-1])
        self.rows, rank = math.prod(self.lead), len(self.lead)
        self.has_rows = [tuple(tensor.shape[:rank]) == self.lead for tensor in tensors]
        self._forms = [
            (tensor.dtype, tuple(tensor.shape[rank * has_rows :]), has_rows)
            for tensor, has_rows in zip(tensors, self.has_rows, strict=True)
        ]
        self.device = tensors[0].device
        self._autocast = autocast_dtype(self.device)
        self._versions: list[tuple[Tensor, int]] = []

    @staticmethod
    def of(
        name: str, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> tuple[Part, list[Tensor]] | None:
        """With the call's tensors. None if it has no rows, or takes an object such as a cache."""
        leaves, layout = tree_flatten((args, kwargs), is_leaf)
        tensors = [leaf for leaf in leaves if not isinstance(leaf, _SCALARS)]
        if not tensors or not all(map(_is_ordinary, tensors)):
            return None
        if tensors[0].dim() < 2 or not tensors[0].is_floating_point():
            return None
        part = Part(name, module, forward, leaves, layout)
        pairs = zip(tensors, part.has_rows, strict=True)
        return (part, tensors) if all(t.is_contiguous() or not own for t, own in pairs) else None

    @cached_property
    def form(self) -> Hashable:
        """Equal for calls that do the same to a row, as those of identical layers do."""
        state = tuple(map(_summary, contents(self._module, but=_HOOKS)))
        call = tuple(self._leaves), str(self._layout), tuple(self._forms)
        ones = tuple(size == 1 for size in self.lead)
        return state, _summary(self._forward), call, ones, self.device, self._autocast

    def sizes(self) -> set[int]:
        """Those that have nothing to do with the rows."""
        found = {size for _, shape, _ in self._forms for size in shape}
        for item in (*contents(self._module, but=_HOOKS), *self._leaves):
            if isinstance(item, Tensor):
                found.update(item.shape)
            elif type(item) is int:
                found.add(item)
        return {size for size in found if size > 0}

    @cached_property
    def trained(self) -> list[Tensor]:
        tensors = {id(item): item for item in contents(self._module) if isinstance(item, Tensor)}
        return [tensor for tensor in tensors.values() if tensor.requires_grad]

    def freeze(self) -> None:
        """From now on it has the module as that is at this moment."""

        def keep(tensor: Tensor) -> Tensor:
            is_buffer = not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)
            if is_buffer and tensor.numel() <= _MOST_COPIED:
                return tensor.clone()
            if not tensor.is_inference():
                self._versions.append((tensor, version_of(tensor)))
            return tensor

        self._module, self._forward = _copy(self._module, self._forward, keep)

    def bound(self, trained: Sequence[Tensor] = ()) -> tuple[nn.Module, Callable[..., Any]]:
        """A fresh copy of the module, with these in place of ``self.trained``; and a function that
        runs it on tensors like the call's."""
        for tensor, version in self._versions:
            if version_of(tensor) != version:
                raise anchor_changed(self.name, "its tiles", tensor.shape)
        others = dict(zip(map(id, self.trained), trained, strict=False))
        module, forward = _copy(self._module, self._forward, lambda t: others.get(id(t), t))

        def run(tensors: Sequence[Tensor]) -> Any:
            given = iter(tensors)
            leaves = [next(given) if leaf is _TENSOR else leaf for leaf in self._leaves]
            args, kwargs = tree_unflatten(leaves, self._layout)
            is_on = self._autocast is not None
            # A cached cast of a weight would outlive the tile that it belongs to.
            casts = torch.autocast(self.device.type, self._autocast, is_on, cache_enabled=False)
            with casts, uncached_weights():
                return forward(*args, **kwargs)

        return module, run


_TENSOR = object()


def is_leaf(item: Any) -> bool:
    """Other containers may check what they are built from."""
    return type(item) not in (tuple, list, dict)


def _is_ordinary(item: Any) -> bool:
    return isinstance(item, Tensor) and not has_own_dispatch(type(item)) and is_plain(item)


def bare(item: Any) -> Any:
    """Without this package's stand-ins."""
    while hasattr(type(item), "stands_in"):
        item = item.original
    return item


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        if is_bookkeeping(name):
            continue
        if not hasattr(type(value), "stands_in"):
            yield name, value
        elif name != "forward" or value.was_own:
            yield name, bare(value)


def contents(module: nn.Module, but: str | None = None) -> list[Any]:
    """All that it and its submodules hold, directly or in one list, set or dictionary; ``but`` for
    attributes with that in their names."""
    found: list[Any] = []
    for each in module.modules():
        found.append(type(each))
        for name, value in _attributes(each):
            if but is not None and but in name:
                continue
            if isinstance(value, dict):
                found += (*value, *value.values())
            else:
                found += value if isinstance(value, list | set | tuple) else (value,)
    return found


def _summary(item: Any) -> Any:
    if isinstance(item, _SCALARS):
        return item
    if isinstance(item, Tensor):
        return type(item), item.dtype, item.size(), item.requires_grad
    if isinstance(item, MethodType):
        return item.__func__
    return type(item) if isinstance(item, nn.Module) else id(item)


def _copy(
    module: nn.Module, forward: Any, replace: Callable[[Tensor], Tensor]
) -> tuple[nn.Module, Any]:
    made: dict[int, Any] = {id(each): object.__new__(type(each)) for each in module.modules()}

    def twin(item: Any) -> Any:
        if isinstance(item, Tensor) and id(item) not in made:
            made[id(item)] = replace(item)
        if isinstance(item, MethodType) and id(item.__self__) in made:
            return MethodType(item.__func__, made[id(item.__self__)])
        return made.get(id(item), item)

    for each in module.modules():
        state = vars(made[id(each)])
        for name, value in _attributes(each):
            if name in MEMBER_TABLES or type(value) in (dict, OrderedDict, defaultdict):
                state[name] = {} if name in MEMBER_TABLES else value.copy()
                state[name].update((key, twin(item)) for key, item in value.items())
            elif type(value) in (list, set, tuple):
                state[name] = type(value)(map(twin, value))
            else:
                state[name] = twin(value)
    return made[id(module)], twin(forward)
