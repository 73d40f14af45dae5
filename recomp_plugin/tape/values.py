"""Dropped values, the recipes that rebuild them and the anchors that recipes read.

Invariant: a dropped value holds its recipe, a recipe holds its inputs, and nothing points the
other way except weakly. So whichever values a plan drops, each can be rebuilt, and reference
counts free a rebuilt value or an anchor straight after its last use.
``planning.schedule`` predicts these lifetimes and must change with this file.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin.errors import RebuildError
from recomp_plugin.tape import ambient
from recomp_plugin.tape.internals import C, call_below_modes
from recomp_plugin.tape.narrow import unpack
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import (
    Geometry,
    alias,
    fingerprint,
    private_copy,
    probe,
    view,
    view_storage,
)

_sequence = itertools.count()
_ORDER, _VALUE = attrgetter("order"), attrgetter("value")


class Site:
    """One call of one layer. Values compare sites by identity; the name is for errors."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def error(self, cause: str) -> RebuildError:
        return RebuildError(
            f"Cannot rebuild an activation of layer '{self.name}' exactly: {cause}. Make that "
            "change after backward or on a clone, leave this layer out with layers=..., or use "
            "policy='none'."
        )


class Anchor:
    """A kept tensor that a recipe reads, with what it takes to notice that it has changed."""

    __slots__ = ("__weakref__", "digest", "first_bytes", "tensor", "version")

    def __init__(self, tensor: Tensor, storage: UntypedStorage | None) -> None:
        """Without ``storage``, the tensor is the recipe's own and cannot change."""
        self.tensor = tensor
        self.version: int | None = None
        self.first_bytes: bytes | None = None
        # Of the whole storage, once somebody has a way to write it that no version counts.
        self.digest: int | None = None
        if storage is not None:
            self.tensor = alias(tensor)
            self.version = tensor._version
            self.first_bytes = probe(self.tensor, storage)

    def snapshot(self, counted: int = 0) -> None:
        """Move to a private copy, ahead of a write that has advanced the version by ``counted``."""
        if counted and self.version == self.tensor._version - counted:
            self.version = self.tensor._version
        if self.version is not None and self.is_intact():
            self.tensor, self.version = private_copy(self.tensor), None

    def is_intact(self) -> bool:
        tensor = self.tensor
        return self.version is None or (
            tensor._version == self.version
            and probe(tensor, tensor.untyped_storage()) == self.first_bytes
            and (self.digest is None or fingerprint(tensor.untyped_storage()) == self.digest)
        )


class Value:
    """A storage at one version, which the tape does not keep alive."""

    __slots__ = (
        "__weakref__",
        "boundary",
        "data",
        "digest",
        "original",
        "pinned",
        "readers",
        "recipe",
        "saved",
        "seal",
        "site",
    )

    def __init__(self, recipe: Recipe, storage: UntypedStorage) -> None:
        self.recipe: Recipe | None = recipe
        self.site = recipe.site
        self.original: Callable[[], UntypedStorage | None] = weakref.ref(storage)
        # The original, once something forces it to be kept for autograd after all.
        self.pinned: UntypedStorage | None = None
        self.data: Tensor | None = None
        self.digest: int | None = None
        self.readers = 0
        self.saved = False
        # For sqrt: a layer's output as it left the layer, and whether the next layer took it.
        self.seal: tuple[int, bytes | None] | None = None
        self.boundary = False


class Read:
    """A view of a dropped value, as an argument of a recipe."""

    __slots__ = ("geometry", "value")

    def __init__(self, value: Value, geometry: Geometry) -> None:
        self.value = value
        self.geometry = geometry
        value.readers += 1

    def __del__(self) -> None:
        self.value.readers -= 1


class Blank:
    """The target of an operator that fills it without reading it."""

    __slots__ = ("device", "geometry")

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry = geometry
        self.device = device


class Recipe:
    """One operator call, with ``Anchor``, ``Read`` and ``Blank`` in place of its tensors."""

    __slots__ = (
        "args",
        "call",
        "kwargs",
        "operator",
        "order",
        "outputs",
        "random",
        "reads",
        "reusable",
        "settings",
        "site",
    )

    def __init__(
        self,
        site: Site,
        operator: Operator,
        args: list[Any],
        kwargs: dict[str, Any],
        reads: list[Read],
    ) -> None:
        self.site = site
        self.operator = operator
        self.call: Callable[..., Any] = operator.replay
        self.args = args
        self.kwargs = kwargs
        self.reads = reads
        self.order = next(_sequence)
        self.settings = ambient.read_settings(operator.settings)
        self.random: tuple[torch.Generator, Tensor] | None = None
        self.outputs: list[tuple[int, weakref.ref[Value]]] = []
        # Whether the result has the layout of the first argument and could overwrite it.
        self.reusable = False

    def _resolve(self, item: Any) -> Any:
        kind = type(item)
        if kind is Read:
            return view(item.value.data, item.geometry)
        if kind is Anchor:
            if not item.is_intact():
                raise self.site.error(
                    f"an input of {self.operator.name}, of shape {list(item.tensor.shape)}, was "
                    "modified by an inplace operation between forward and backward"
                )
            return item.tensor
        if kind is list:
            return [self._resolve(member) for member in item]
        if kind is Blank:
            dtype, size, stride, _ = item.geometry
            return torch.empty_strided(size, stride, dtype=dtype, device=item.device)
        return item

    def run(self, consume: bool) -> tuple[Any, ...]:
        """Call the operator again. With ``consume``, it may overwrite an input's last use."""
        operator, call = self.operator, self.call
        resolve = self._resolve
        args = list(map(resolve, self.args))
        kwargs = self.kwargs and {key: resolve(item) for key, item in self.kwargs.items()}
        if self.reusable or (operator.in_place and type(self.args[0]) is Read):
            first = self.args[0]
            value = first.value
            # While the original lives, the data may be the original, and more readers may come.
            spare = consume and value.readers == 1 and not value.saved and value.original() is None
            if spare and self.reusable:
                call = operator.twin or call
            elif not spare and not self.reusable:
                args[0] = view_storage(args[0].untyped_storage().clone(), first.geometry)
        if C._len_torch_dispatch_stack():
            call = partial(call_below_modes, None if call is unpack else operator.func, call)
        if self.random is None and ambient.read_settings(operator.settings) == self.settings:
            result = call(*args, **kwargs)
        else:
            with ambient.restored(operator.settings, self.settings, self.random):
                result = call(*args, **kwargs)
        return tuple(result) if isinstance(result, tuple | list) else (result,)


def rebuild(
    target: Value, retained: list[weakref.ref[Value]] | None, run: Callable[[Recipe, bool], Any]
) -> None:
    """Give ``target`` its data by running, in forward order, the recipes that it depends on.

    Ordinarily each result forgets its recipe and lives for as long as it has readers. Two cases
    must be able to rebuild again, and keep their recipes instead. Earlier layers of a ``sqrt``
    segment hold only their outputs. Under ``retain_graph``, saved values are held and listed in
    ``retained`` for the caller to clear.
    """
    recipes = _missing(target)
    if retained is None and recipes[-1].site is target.site:
        while recipes:
            _settle(_replay(recipes.pop(), True, run))
        return
    passing = Counter(read.value for recipe in recipes for read in recipe.reads)
    while recipes:
        _replay_in_passing(recipes.pop(), target, retained, passing, run)


def _missing(target: Value) -> list[Recipe]:
    """The recipes to run for ``target``, last first."""
    found: set[Recipe] = set()
    stack = [target]
    while stack:
        value = stack.pop()
        recipe = value.recipe
        if value.data is None and recipe is not None and recipe not in found:
            if value.digest is not None and _adopt_original(value):
                continue
            found.add(recipe)
            stack += map(_VALUE, recipe.reads)
    return sorted(found, key=_ORDER, reverse=True)


def _adopt_original(value: Value) -> bool:
    """Use a value that outlived its layer, when its fingerprint shows it to be unchanged."""
    storage = value.original()
    if storage is None or storage.device.type == "meta" or fingerprint(storage) != value.digest:
        return False
    value.data, value.recipe = view_storage(storage, (torch.uint8, (0,), (1,), 0)), None
    return True


def _replay(
    recipe: Recipe, consume: bool, run: Callable[[Recipe, bool], Any]
) -> list[tuple[Value, Tensor]]:
    """Run ``recipe``, and pair the values that still lack their data with its results."""
    results, pairs = run(recipe, consume), []
    for index, reference in recipe.outputs:
        value = reference()
        if value is not None and value.data is None:
            data = results[index]
            if value.digest is not None and fingerprint(data.untyped_storage()) != value.digest:
                raise recipe.site.error(
                    f"{recipe.operator.name} gave other bits than in forward, so one of its "
                    "inputs was modified between forward and backward, or it is not deterministic"
                )
            pairs.append((value, data))
    return pairs


def _settle(pairs: list[tuple[Value, Tensor]]) -> None:
    for value, data in pairs:
        value.data, value.recipe = data, None


def _replay_in_passing(
    recipe: Recipe,
    target: Value,
    retained: list[weakref.ref[Value]] | None,
    passing: Counter[Value],
    run: Callable[[Recipe, bool], Any],
) -> None:
    at_home = recipe.site is target.site
    for value, data in _replay(recipe, at_home and retained is None, run):
        if value.boundary or (at_home and value.saved) or passing[value] or not passing:
            value.data = data
        if retained is not None:
            retained.append(weakref.ref(value))
        elif at_home or value.boundary:
            value.data, value.recipe = data, None
    for read in recipe.reads:
        value = read.value
        passing[value] -= 1
        wanted = value.boundary or (value.saved and value.site is target.site)
        if not passing[value]:
            del passing[value]
            if value.recipe is not None and not wanted:
                value.data = None
