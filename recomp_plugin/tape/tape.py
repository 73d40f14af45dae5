"""The state that all layers of one step share, and what autograd is handed in place of tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin.tape import foreign, internals
from recomp_plugin.tape.internals import ABOVE_A_MODE, C
from recomp_plugin.tape.rebinding import set_data, source_of
from recomp_plugin.tape.storage import fingerprint, geometry_of, storage_of, view, view_storage
from recomp_plugin.tape.values import Anchor, Recipe, Site, Value, rebuild


class Stopwatch(Protocol):
    """Told when a rebuild starts and ends."""

    def start_rebuild(self) -> None: ...

    def stop_rebuild(self) -> None: ...


@dataclass
class Quirks:
    """What traced steps found a model to do, which planned steps cannot see for themselves."""

    hidden_writes: bool = False
    # Layers with an anchor that code outside the layers overwrites.
    overwritten: set[str] = field(default_factory=set)


class Tape:
    """Which storages are dropped values, and which are read as anchors, keyed by storage id."""

    def __init__(
        self,
        stopwatch: Stopwatch | None = None,
        sharded: bool = False,
        quirks: Quirks | None = None,
    ) -> None:
        self.quirks = quirks or Quirks()
        self.stopwatch = stopwatch
        # Sharding frees gathered weights and fills them again, which is no reason to copy them.
        self.sharded = sharded
        self.values: dict[int, Value] = {}
        self.anchors: dict[int, list[weakref.ref[Anchor]]] = {}
        # Storages whose address has left torch, so that they can change at any time.
        self.exposed: dict[int, weakref.ref[UntypedStorage]] = {}
        self.run: Callable[[Recipe, bool], Any] = Recipe.run
        self._retained: list[weakref.ref[Value]] = []
        self._retained_site: Site | None = None
        self._watches = False

    def watch(self, wanted: bool) -> None:
        """Held from layer to layer, since each patch of ``Tensor`` empties Python's caches."""
        if wanted != self._watches:
            self._watches = wanted
            (foreign.WATCH.acquire if wanted else foreign.WATCH.release)()

    def end_forward(self) -> None:
        self.values.clear()
        self.watch(False)

    def close(self) -> None:
        """The step is over. Saved tensors that remain can still be rebuilt."""
        self.end_forward()
        self.stopwatch = None
        foreign.unguard(self)

    def dropped(self, storage: UntypedStorage) -> Value | None:
        value = self.values.get(id(storage))
        return value if value is not None and value.original() is storage else None

    def is_exposed(self, storage: UntypedStorage) -> bool:
        reference = self.exposed.get(id(storage))
        return reference is not None and reference() is storage

    def before_write(self, storage: UntypedStorage) -> None:
        """Let recipes keep the old contents, and autograd see the new, as in plain training."""
        self.protect_anchors(storage)
        value = self.values.pop(id(storage), None)
        if value is not None and value.original() is storage:
            value.original = _gone
            if value.saved:
                value.pinned = storage
            if value.data is not None and value.data.untyped_storage() is storage:
                value.data = view_storage(storage.clone(), geometry_of(value.data))

    def before_reshape(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None:
            self.protect_anchors(storage)

    def note_escape(self, storage: UntypedStorage) -> None:
        """Code outside the layers has an alias with a version counter of its own, or none."""
        value = self.dropped(storage)
        if value is not None:
            value.seal = None
        anchors = (reference() for reference in self.anchors.get(id(storage), ()))
        unsealed = [a for a in anchors if a is not None and a.digest is None]
        digest = fingerprint(storage) if unsealed else None
        for anchor in unsealed:
            anchor.digest = digest

    def protect_anchors(self, storage: UntypedStorage, counted: int = 0) -> None:
        for reference in self.anchors.pop(id(storage), ()):
            anchor = reference()
            if anchor is not None:
                anchor.snapshot(counted)

    def forget_dead_values(self) -> None:
        self.values = {key: v for key, v in self.values.items() if v.original() is not None}

    def fetch(self, value: Value) -> Tensor:
        """Rebuild ``value``; the caller has turned autograd off."""
        retained = self._retain_for(value.site) if internals.graph_is_retained() else None
        stopwatch = self.stopwatch
        if stopwatch is not None:
            stopwatch.start_rebuild()
        rebuild(value, retained, self.run)
        if stopwatch is not None:
            stopwatch.stop_rebuild()
        assert value.data is not None
        return value.data

    def _retain_for(self, site: Site) -> list[weakref.ref[Value]]:
        """Under ``retain_graph`` nothing is released, so hold one layer's rebuilds at a time."""
        if self._retained_site is None and internals.in_backward():
            internals.after_backward(self._clear_retained)
        if site is not self._retained_site:
            self._clear_retained()
            self._retained_site = site
        return self._retained

    def _clear_retained(self) -> None:
        for reference in self._retained:
            value = reference()
            if value is not None and value.recipe is not None:
                value.data = None
        self._retained.clear()
        self._retained_site = None


def _gone() -> None:
    return None


def _modified(site: Site, shape: Any, found: int, expected: int) -> RuntimeError:
    # Saved-tensor hooks switch autograd's own check off, so its message is repeated here.
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {list(shape)} saved in layer '{site.name}' is at version "
        f"{found}; expected version {expected} instead. Change it after backward, or on a clone."
    )


class Kept:
    """A saved tensor that stays in memory."""

    __slots__ = ("site", "tape", "tensor", "version")

    def __init__(self, tensor: Tensor, site: Site, tape: Tape | None) -> None:
        """``tape`` is given for a custom function's tensors, which its backward may overwrite."""
        self.tensor = tensor
        self.version = tensor._version
        self.site = site
        self.tape = tape

    def unpack(self) -> Tensor:
        tensor = self.tensor
        if tensor._version != self.version:
            raise _modified(self.site, tensor.shape, tensor._version, self.version)
        if self.tape is not None and (storage := storage_of(tensor)) is not None:
            with internals.unrecorded():
                self.tape.protect_anchors(storage)
        return tensor


_EMPTY: dict[tuple[torch.dtype, torch.device], Tensor] = {}


class Dropped:
    """A saved tensor that is rebuilt when backward asks for it."""

    __slots__ = ("geometry", "ghost", "source", "tape", "value", "version")

    def __init__(self, tensor: Tensor, value: Value, tape: Tape) -> None:
        detached = tensor.detach()
        self.source = source_of(tensor)
        self.geometry = geometry_of(detached)
        self.value = value
        self.tape = tape
        self.version = detached._version
        value.saved = True
        # Emptied, the alias still shares the original's version counter but not its memory.
        key = detached.dtype, detached.device
        if key not in _EMPTY:
            _EMPTY[key] = torch.empty(0, dtype=key[0], device=key[1])
        set_data(detached, _EMPTY[key])
        self.ghost = detached

    def unpack(self) -> Tensor:
        value = self.value
        if self.ghost._version != self.version:
            raise _modified(value.site, self.geometry[1], self.ghost._version, self.version)
        if self.source.rebound is not None:
            return self.source.rebound
        watched = C._len_torch_dispatch_stack() or C._is_torch_function_mode_enabled()
        data = value.data
        if data is not None and not watched and value.pinned is None and value.original() is None:
            return view(data, self.geometry)
        modes = internals.stop_own_modes() if watched else ()
        try:
            with C._ExcludeDispatchKeyGuard(ABOVE_A_MODE), C.DisableTorchFunction():
                storage = value.original() if value.pinned is None else value.pinned
                if storage is not None:
                    return view_storage(storage, self.geometry)
                data = self.tape.fetch(value) if value.data is None else value.data
                return view(data, self.geometry)
        finally:
            for mode in modes:
                mode.start()


class Wrapped:
    """A saved wrapper subclass, such as a DTensor, whose inner tensors are kept or dropped."""

    __slots__ = ("context", "inner", "kind", "size", "stride")

    def __init__(self, tensor: Any, pack: Callable[[Tensor], Any]) -> None:
        names, self.context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        self.inner = {n: pack(p) if isinstance(p, Tensor) else p for n, p in parts.items()}
        self.kind = type(tensor)
        self.size, self.stride = tensor.shape, tensor.stride()

    def unpack(self) -> Tensor:
        inner = {n: p.unpack() if hasattr(p, "unpack") else p for n, p in self.inner.items()}
        tensor: Tensor = self.kind.__tensor_unflatten__(inner, self.context, self.size, self.stride)
        return tensor
