"""What the Python engine hands autograd in place of the tensors that it saves.

Invariant: unpacking gives the bytes that plain training would see, or raises what it would raise.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch import modes
from recomp_plugin._torch.autograd import is_last_read
from recomp_plugin._torch.tensors import set_data, version_of
from recomp_plugin.errors import saved_tensor_changed
from recomp_plugin.tape.rebinding import source_of
from recomp_plugin.tape.storage import Geometry, geometry_of, storage_of, view, view_storage
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Parked, Value


class Kept:
    """A saved tensor that stays in memory."""

    __slots__ = ("layer", "tape", "tensor", "version")

    def __init__(self, tensor: Tensor, layer: str, tape: Tape | None) -> None:
        """``tape`` is given for a custom function's tensors, which its backward may overwrite."""
        self.tensor = tensor
        self.version = version_of(tensor)
        self.layer = layer
        self.tape = tape

    def unpack(self) -> Tensor:
        tensor = self.tensor
        if version_of(tensor) != self.version:
            raise saved_tensor_changed(self.layer, tensor.shape, version_of(tensor), self.version)
        if self.tape is not None and (storage := storage_of(tensor)) is not None:
            with modes.unrecorded():
                self.tape.protect_anchors(storage)
        return tensor


@cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class Parkable(Kept):
    """A saved tensor that stays in memory, through an alias of its own, unless it is offloaded."""

    __slots__ = ("__weakref__", "parked", "source")

    def __init__(self, tensor: Tensor, layer: str, tape: Tape | None) -> None:
        super().__init__(tensor.detach(), layer, tape)
        self.source = source_of(tensor)
        self.parked: tuple[Parked, Geometry] | None = None

    def park(self, parked: Parked) -> None:
        tensor = self.tensor
        self.parked = parked, geometry_of(tensor)
        set_data(tensor, _empty(tensor.dtype, tensor.device))

    def unpack(self) -> Tensor:
        tensor = super().unpack()
        if self.source.rebound is not None:
            return self.source.rebound
        if self.parked is None:
            return tensor
        with modes.kernels_only():
            return view_storage(self.parked[0].for_autograd(self.tape is not None), self.parked[1])


class Dropped:
    """A saved tensor that is rebuilt when backward asks for it."""

    __slots__ = (
        "__weakref__",
        "geometry",
        "is_writable",
        "node",
        "source",
        "tape",
        "value",
        "version",
        "version_alias",
    )

    def __init__(
        self, tensor: Tensor, value: Value, layer_saves: list[Any], tape: Tape, is_writable: bool
    ) -> None:
        """``is_writable`` for a custom function's tensors, which its backward may overwrite."""
        self.is_writable = is_writable
        detached = tensor.detach()
        self.source = source_of(tensor)
        self.node = self.source.saved_at
        self.geometry = geometry_of(detached)
        self.value: Value | None = value
        self.tape = tape
        self.version = version_of(detached)
        value.saved = True
        # Emptied, the alias still shares the original's version counter but not its memory.
        set_data(detached, _empty(detached.dtype, detached.device))
        self.version_alias = detached
        layer_saves.append(weakref.ref(self))

    def unpack(self) -> Tensor:
        value = self.value
        assert value is not None, "one of torch's nodes has read a saved tensor twice"
        tensor = self._unpack(value)
        if self.is_writable and self.source.rebound is None:
            with modes.kernels_only():
                self.tape.protect_anchors(tensor.untyped_storage())
                if value.readers:
                    return view_storage(tensor.untyped_storage().clone(), self.geometry)
        if is_last_read(sys._getframe().f_back):  # noqa: SLF001
            self.let_go()
        return tensor

    def let_go(self) -> None:
        """A rebuilt tensor then goes when its node has used it, as under torch's checkpoint. The
        engine only releases it after summing the node's broadcast gradients, which can peak."""
        if self.value is not None and self.value.data is not None:
            self.value = None

    def _unpack(self, value: Value) -> Tensor:
        version = version_of(self.version_alias)
        if version != self.version:
            raise saved_tensor_changed(value.layer.name, self.geometry[1], version, self.version)
        if self.source.rebound is not None:
            return self.source.rebound
        watched = modes.count_dispatch_modes() or modes.has_function_mode()
        data = value.data
        if data is not None and not watched and value.pinned is None and value.original() is None:
            return view(data, self.geometry)
        stopped = modes.stop_own_modes() if watched else ()
        try:
            with modes.below_autograd(), modes.no_function_modes():
                storage = value.original() if value.pinned is None else value.pinned
                if value.parked is not None:
                    storage = value.parked.for_autograd(self.is_writable)
                if storage is not None:
                    return view_storage(storage, self.geometry)
                data = self.tape.fetch(value, self.node) if value.data is None else value.data
                return view(data, self.geometry)
        finally:
            for mode in stopped:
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
