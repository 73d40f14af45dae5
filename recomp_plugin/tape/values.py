"""Dropped values, the recipes that rebuild them and the anchors that recipes read.

Invariant: a dropped value holds its recipe, a recipe holds its inputs, and nothing points the
other way except weakly. So whichever values a plan drops, each can be rebuilt, and letting go of a
recipe frees whatever it alone was holding.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin._torch.modes import call_below_modes, count_dispatch_modes
from recomp_plugin._torch.settings import RandomState, Setting, read_settings, restored
from recomp_plugin._torch.tensors import alias, version_of
from recomp_plugin.errors import anchor_changed, replay_differs
from recomp_plugin.tape.convolutions import FailureWatch
from recomp_plugin.tape.draws import draw_again
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import (
    Geometry,
    fingerprint,
    geometry_of,
    private_copy,
    probe,
    view,
    view_storage,
)

_sequence = itertools.count()


class LayerRecord:
    """What is left of one call of one layer until its backward. Values compare it by identity."""

    __slots__ = ("has_functions", "name", "saves", "stages")

    def __init__(self, name: str) -> None:
        self.name = name
        # Whether it has run a custom autograd function.
        self.has_functions = False
        # Weak references to what autograd holds in place of dropped tensors.
        self.saves: list[Callable[[], Any]] = []
        # What remains of its rebuild program, the next stage last.
        self.stages: list[Any] = []


class Parked(Protocol):
    """Stands for a storage that has been offloaded, and fetches it if need be."""

    def for_autograd(self, may_be_written: bool = False) -> UntypedStorage: ...

    def for_recipe(self) -> UntypedStorage: ...


class Anchor:
    """A kept tensor that a recipe reads, with what it takes to notice that it has changed."""

    __slots__ = ("__weakref__", "digest", "first_bytes", "parked", "tensor", "version")

    def __init__(self, tensor: Tensor, storage: UntypedStorage) -> None:
        self.tensor = alias(tensor)
        # None once the tensor is a copy of the recipe's own, which cannot change.
        self.version: int | None = version_of(tensor)
        self.first_bytes = probe(self.tensor, storage)
        # Of the whole storage, once somebody has a way to write it that no version counts.
        self.digest: int | None = None
        self.parked: tuple[Parked, Geometry] | None = None

    def park(self, parked: Parked) -> None:
        self.parked, self.version = (parked, geometry_of(self.tensor)), None
        self.tensor = self.tensor.new_empty(0)

    def snapshot(self, counted: int = 0) -> None:
        """Move to a private copy, ahead of a write that has advanced the version by ``counted``."""
        if counted and self.version == version_of(self.tensor) - counted:
            self.version = version_of(self.tensor)
        if self.version is not None and self.is_intact():
            self.tensor, self.version = private_copy(self.tensor), None

    def is_intact(self) -> bool:
        tensor = self.tensor
        return self.version is None or (
            version_of(tensor) == self.version
            and probe(tensor, tensor.untyped_storage()) == self.first_bytes
            and (self.digest is None or fingerprint(tensor.untyped_storage()) == self.digest)
        )


class Value:
    """A storage at one version, which the tape does not keep alive."""

    __slots__ = (
        "__weakref__",
        "data",
        "digest",
        "handed_on",
        "is_shared",
        "layer",
        "original",
        "parked",
        "pinned",
        "readers",
        "recipe",
        "saved",
    )

    def __init__(self, recipe: Recipe, storage: UntypedStorage) -> None:
        self.recipe: Recipe | None = recipe
        self.layer = recipe.layer
        self.original: Callable[[], UntypedStorage | None] = weakref.ref(storage)
        # The original, once something forces it to be kept for autograd after all.
        self.pinned: UntypedStorage | None = None
        self.parked: Parked | None = None
        self.data: Tensor | None = None
        self.digest: int | None = None
        self.readers = 0
        self.saved = False
        # Whether its data may be another value's too, so that no replay may overwrite that.
        self.is_shared = False
        # For sqrt: the version and probed bytes of a layer's output, as it left the layer.
        self.handed_on: tuple[int, bytes | None] | None = None


class Read:
    """A view of a dropped value, as an argument of a recipe."""

    __slots__ = ("geometry", "value")

    def __init__(self, value: Value, geometry: Geometry) -> None:
        value.readers += 1
        self.value = value
        self.geometry = geometry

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
        "__weakref__",
        "args",
        "call",
        "can_overwrite",
        "draw_end",
        "failures",
        "kwargs",
        "layer",
        "operator",
        "order",
        "outputs",
        "probed",
        "random",
        "reads",
        "settings",
        "wanted_settings",
    )

    def __init__(
        self,
        layer: LayerRecord,
        operator: Operator | None,
        call: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
        reads: list[Read],
    ) -> None:
        """With no ``operator``, ``call`` restores a value from a stored form, or shares another."""
        self.layer = layer
        self.operator = operator
        self.call = call
        self.args = args
        self.kwargs = kwargs
        self.reads = reads
        self.order = next(_sequence)
        self.settings: tuple[Setting, ...] = ()
        self.wanted_settings: list[Any] = []
        self.random: RandomState | None = None
        # Where the call leaves a CUDA generator.
        self.draw_end: int | None = None
        self.failures: FailureWatch | None = None
        # A few bytes of a random result, which another thread's draw may have got ahead of.
        self.probed: bytes | None = None
        self.outputs: list[tuple[int, weakref.ref[Value]]] = []
        # Whether the result can take the memory of the first argument, a dropped value.
        self.can_overwrite = False

    @property
    def name(self) -> str:
        return self.call.__name__ if self.operator is None else self.operator.name

    def _resolve(self, item: Any) -> Any:
        kind = type(item)
        if kind is Read:
            return view(item.value.data, item.geometry)
        if kind is Anchor:
            if item.parked is not None:
                return view_storage(item.parked[0].for_recipe(), item.parked[1])
            if not item.is_intact():
                raise anchor_changed(self.layer.name, self.name, item.tensor.shape)
            return item.tensor
        if kind is list:
            return [self._resolve(member) for member in item]
        if kind is Blank:
            dtype, size, stride, _ = item.geometry
            return torch.empty_strided(size, stride, dtype=dtype, device=item.device)
        return item

    def run(self, overwrite: bool) -> tuple[Any, ...]:
        """Call the operator again; with ``overwrite``, in the memory of its first argument."""
        operator, call = self.operator, self.call
        resolve = self._resolve
        args = list(map(resolve, self.args))
        kwargs = self.kwargs and {key: resolve(item) for key, item in self.kwargs.items()}
        if operator is not None and self.can_overwrite:
            if overwrite:
                call = operator.call_twin or call
            elif operator.in_place:
                args[0] = view_storage(args[0].untyped_storage().clone(), self.args[0].geometry)
        random = self.random
        if random and operator and operator.generator_at >= 0 and random[0].device.type == "cpu":
            kwargs, random = kwargs | {"generator": generator_at(random[1])}, None
        if count_dispatch_modes():
            call = partial(call_below_modes, operator and operator.func, call)
        if self.failures is not None:
            self.failures.begin_replay()
        if random is None and read_settings(self.settings) == self.wanted_settings:
            result = call(*args, **kwargs)
        elif random is not None and self.draw_end is not None:
            with restored(self.settings, self.wanted_settings):
                result = draw_again(partial(call, *args, **kwargs), random, self.draw_end)
            if result is None:
                raise replay_differs(self.layer.name, self.name)
        else:
            with restored(self.settings, self.wanted_settings, random):
                result = call(*args, **kwargs)
        if self.failures is not None:
            self.failures.end_replay(self.layer.name)
        results = tuple(result) if isinstance(result, tuple | list) else (result,)
        if self.probed and self.probed != probe(results[0], results[0].untyped_storage()):
            raise replay_differs(self.layer.name, self.name)
        return results


def generator_at(state: Tensor) -> torch.Generator:
    """A CPU generator that no other thread can draw from, or be disturbed through."""
    return torch.Generator().set_state(state)
