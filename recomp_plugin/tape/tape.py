"""The state that all layers of one step share.

Invariant: before any write that is seen, recipes get a copy of the old contents and autograd keeps
the new, as in plain training. That holds across engines: a write in one reaches the other's tape.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import after_backward, graph_is_retained
from recomp_plugin._torch.fsdp import GATHERED
from recomp_plugin._torch.listeners import open_tapes
from recomp_plugin._torch.modes import kernels_only
from recomp_plugin._torch.tensors import count_holders, tensors_in
from recomp_plugin.devices import Device
from recomp_plugin.tape.borrowed import Borrowed, Storages
from recomp_plugin.tape.casts import Casts
from recomp_plugin.tape.convolutions import EngineTrials
from recomp_plugin.tape.draws import DrawLengths
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tape.rebinding import follow_rebinding
from recomp_plugin.tape.rebuilding import clear_retained, rebuild
from recomp_plugin.tape.storage import fingerprint, geometry_of, storage_of, view_storage
from recomp_plugin.tape.values import Anchor, LayerRecord, Parked, Recipe, Value

_DURING_FORWARD = patches.POINTERS, patches.CUSTOM_FUNCTIONS, patches.HOOK_SWITCHES


@dataclass
class ObservedHazards:
    """What traced steps found a model to do, which planned steps cannot see for themselves."""

    hidden_writes: bool = False
    # Whether it calls a composite operator that notices dispatch modes.
    notices_modes: bool = False
    # Layers with an anchor that code outside the layers overwrites.
    overwritten: set[str] = field(default_factory=set)
    # Whether its layers draw random numbers, and whether another thread uses the same generator.
    draws: bool = False
    shares_generator: bool = False
    # Calls that gave other bits when run again. And every operator that has had a call which does
    # not repeat: away from a traced path nothing tells its calls apart, so all are kept.
    unrepeatable_calls: set[Hashable] = field(default_factory=set)
    unrepeatable: set[str] = field(default_factory=set)
    # Whether code between the layers has worked on a side stream.
    has_side_streams: bool = False
    convolutions: EngineTrials = field(default_factory=EngineTrials)
    draw_lengths: DrawLengths = field(default_factory=DrawLengths)
    kernels: KnownKernels = field(default_factory=KnownKernels)
    weights: Storages = field(default_factory=dict)


@dataclass
class HostWork:
    """What an engine did in a step, from which its executor works out the time that it added."""

    # Operator calls that it saw, and saved tensors that passed through its hooks.
    operators: int = 0
    saves: int = 0
    recording_seconds: float = 0.0
    rebuilding_seconds: float = 0.0


class NativeTape(Protocol):
    """The native engine's half of a tape: ``engines/csrc/tape.h``."""

    def has_anchors(self) -> bool: ...

    def has_live_anchors(self) -> bool: ...

    def before_write(self, storage: UntypedStorage) -> None: ...

    def protect_anchors(self, storage: UntypedStorage, counted: int) -> None: ...

    def note_escape(self, storage: UntypedStorage) -> None: ...

    def note_exposure(self, storage: UntypedStorage) -> None: ...

    def note_rebinding(self, tensor: Tensor) -> None: ...

    def note_side_stream(self, storage: UntypedStorage) -> None: ...

    def is_on_side_stream(self, storage: UntypedStorage) -> bool: ...

    def ask(self, *questions: Callable[..., Any]) -> None: ...

    def take_held(self) -> list[UntypedStorage]: ...

    def count_holders(self, storage: UntypedStorage) -> int: ...

    def park(self, storage: UntypedStorage, parked: Parked) -> bool: ...

    def end_forward(self) -> None: ...

    def close(self) -> None: ...

    def work(self) -> tuple[int, int, float, float]: ...


class Tape:
    """Which storages are dropped values, and which are read as anchors, keyed by storage id."""

    def __init__(
        self,
        device: Device,
        regathers_weights: bool = False,
        hazards: ObservedHazards | None = None,
    ) -> None:
        self.device = device
        # Sharding frees gathered weights and fills them again, which is no reason to copy them.
        self.regathers_weights = regathers_weights
        self.hazards = hazards or ObservedHazards()
        self.work = HostWork()
        self.native: NativeTape | None = None
        self.values: dict[int, Value] = {}
        self.anchors: dict[int, list[weakref.ref[Anchor]]] = {}
        # Storages whose address has left torch, so that they can change at any time.
        self.exposed: dict[int, weakref.ref[UntypedStorage]] = {}
        # The stream that the step began on, and the storages that others have used.
        self.stream = device.stream()
        self._on_side_streams: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.casts, self.borrowed = Casts(), Borrowed(self.hazards.weights)
        self.run: Callable[[Recipe, bool], Any] = Recipe.run
        self.in_forward = self.autocasts = False
        # Whether every save goes through the hooks, and is listed here with every anchor.
        self.offloads = False
        self._holders: dict[int, list[weakref.ref[Any]]] = {}
        self._newly_held: list[weakref.ref[UntypedStorage]] = []
        # Backward can run on several threads, such as one for each device.
        self._rebuilding = threading.RLock()
        self._retained: list[weakref.ref[Value]] = []
        self._retained_layer: LayerRecord | None = None

    def begin_forward(self) -> None:
        """Patches are held from layer to layer, since each one empties Python's caches."""
        self.in_forward, kind = True, self.device.torch_device.type
        self.autocasts |= kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        for group in (*_DURING_FORWARD, patches.ALIASES):
            group.hold(self)
        if self not in open_tapes:
            open_tapes.append(self)

    def end_forward(self) -> None:
        self.values.clear()
        if self.in_forward:
            self.borrowed.begin_pass(-1)
            if self.native is not None:
                self.native.end_forward()
            for group in _DURING_FORWARD:
                group.release(self)
            self.in_forward = False

    def close(self) -> None:
        """The step is over. Saved tensors that remain can still be rebuilt."""
        self.end_forward()
        if self.native is not None:
            self.native.close()
        if self in open_tapes:
            open_tapes.remove(self)
        patches.ALIASES.release(self)
        _outlasting[:] = filter(Tape.has_live_anchors, dict.fromkeys((*_outlasting, self)))

    def has_live_anchors(self) -> bool:
        if self.native is not None and self.native.has_live_anchors():
            return True
        return bool(self.anchors) and any(a() for each in self.anchors.values() for a in each)

    def has_anchors(self) -> bool:
        return bool(self.anchors) or (self.native is not None and self.native.has_anchors())

    def dropped(self, storage: UntypedStorage) -> Value | None:
        value = self.values.get(id(storage))
        return value if value is not None and value.original() is storage else None

    def is_exposed(self, storage: UntypedStorage) -> bool:
        reference = self.exposed.get(id(storage))
        return reference is not None and reference() is storage

    def note_exposure(self, storage: UntypedStorage) -> None:
        self.exposed[id(storage)] = weakref.ref(storage)
        if self.native is not None:
            self.native.note_exposure(storage)

    def note_side_stream(self, tensors: Any) -> None:
        """That stream may use them for as long as plain training holds them, so they stay."""
        for storage in map(storage_of, tensors_in(tensors)):
            if storage is not None:
                self._on_side_streams.add(storage)
                self._retire(storage)
                if self.native is not None:
                    self.native.note_side_stream(storage)

    def before_write(self, storage: UntypedStorage) -> None:
        self.before_native_write(storage)
        if self.native is not None:
            self.native.before_write(storage)

    def before_native_write(self, storage: UntypedStorage) -> None:
        """The Python engine's half of ``before_write``."""
        self._protect(storage, 0)
        self._retire(storage)

    def _retire(self, storage: UntypedStorage) -> None:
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
            value.handed_on = None
        self.borrowed.forget(storage)
        if id(storage) in self.borrowed.spared:
            self._protect(storage, 0)
        anchors = (reference() for reference in self.anchors.get(id(storage), ()))
        unchecked = [a for a in anchors if a is not None and a.digest is None]
        digest = fingerprint(storage) if unchecked else None
        for anchor in unchecked:
            anchor.digest = digest
        if self.native is not None and not self._is_regathered(storage):
            self.native.note_escape(storage)

    def note_rebinding(self, tensor: Tensor) -> None:
        follow_rebinding(tensor)
        if self.native is not None:
            self.native.note_rebinding(tensor)

    def protect_anchors(self, storage: UntypedStorage, counted: int = 0) -> None:
        self._protect(storage, counted)
        if self.native is not None and not self._is_regathered(storage):
            self.native.protect_anchors(storage, counted)

    def _is_regathered(self, storage: UntypedStorage) -> bool:
        """The native engine lists such weights among its anchors; this one leaves them out."""
        return self.regathers_weights and id(storage) in GATHERED

    def _protect(self, storage: UntypedStorage, counted: int) -> None:
        self.casts.forget()
        self.borrowed.forget(storage)
        for reference in self.anchors.pop(id(storage), ()):
            anchor = reference()
            if anchor is not None:
                anchor.snapshot(counted)

    def note_held(self, storage: UntypedStorage, holder: Any) -> None:
        """``holder`` has a ``tensor`` of its own on ``storage``, and can ``park`` that."""
        self._holders.setdefault(id(storage), []).append(weakref.ref(holder))
        self._newly_held.append(weakref.ref(storage))

    def take_held(self) -> list[UntypedStorage]:
        """The storages that have been saved, or read as anchors, since the last call."""
        found, self._newly_held = [reference() for reference in self._newly_held], []
        found += self.native.take_held() if self.native is not None else ()
        return list({id(storage): storage for storage in found if storage is not None}.values())

    def _holders_of(self, storage: UntypedStorage) -> list[Any]:
        holders = (reference() for reference in self._holders.get(id(storage), ()))
        own = [h for h in holders if h is not None and h.tensor.untyped_storage() is storage]
        return [holder for holder in own if type(holder) is not Anchor or holder.is_intact()]

    def holds_alone(self, storage: UntypedStorage) -> bool:
        native = self.native
        if storage in self._on_side_streams or (native and native.is_on_side_stream(storage)):
            return False
        count = 0 if native is None else native.count_holders(storage)
        count += len(self._holders_of(storage))
        return count == count_holders(storage) and not self.is_exposed(storage)

    def park(self, storage: UntypedStorage, parked: Parked) -> bool:
        """Let go of ``storage``, and ask ``parked`` for it. Returns whether a recipe will."""
        holders = self._holders_of(storage)
        for holder in holders:
            holder.park(parked)
        self._holders.pop(id(storage), None)
        value = self.dropped(storage)
        if value is not None:
            value.pinned, value.parked = None, parked if value.saved else None
        has_anchors = self.native is not None and self.native.park(storage, parked)
        return has_anchors or Anchor in map(type, holders)

    def forget_dead_values(self) -> None:
        self.values = {key: v for key, v in self.values.items() if v.original() is not None}

    def fetch(self, value: Value, node: int) -> Tensor:
        """Rebuild ``value`` for the node that saved it; the caller has turned autograd off."""
        with self._rebuilding:
            if value.data is None:
                retained = self._retain_for(value.layer) if graph_is_retained() else None
                start = time.perf_counter()
                rebuild(value, node, retained, self.run)
                self.work.rebuilding_seconds += time.perf_counter() - start
            assert value.data is not None
            return value.data

    def _retain_for(self, layer: LayerRecord) -> list[weakref.ref[Value]]:
        """Under ``retain_graph`` nothing is released, so hold one layer's rebuilds at a time."""
        if self._retained_layer is None:
            after_backward(self._clear_retained)
        if layer is not self._retained_layer:
            self._clear_retained()
            self._retained_layer = layer
        return self._retained

    def _clear_retained(self) -> None:
        with self._rebuilding:
            clear_retained(self._retained)
            self._retained_layer = None


# Closed tapes from which something may still be rebuilt.
_outlasting: list[Tape] = []


def protect_from_update(groups: list[dict[str, Any]]) -> None:
    """An optimizer is about to write these parameter groups. That is no error for a backward to
    come, if its graph has not saved them: a bias, or a weight that autocast has copied."""
    _outlasting[:] = filter(Tape.has_live_anchors, _outlasting)
    for tape in (*_outlasting, *open_tapes):
        if isinstance(tape, Tape) and tape.has_live_anchors():
            for parameter in (each for group in groups for each in group["params"]):
                if (tape.autocasts or parameter.dim() < 2) and (storage := storage_of(parameter)):
                    with kernels_only():
                        tape.protect_anchors(storage)


def _gone() -> None:
    return None
