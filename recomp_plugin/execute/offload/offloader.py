"""Move what a layer keeps out of the device, and bring it back for backward.

A layer's storages are sent while the next layer runs forward, and fetched while that one runs
backward. Invariant: a storage is only sent if nothing but the tape holds it, so it cannot change
on the way; and it is only let go once its copy is known to be whole.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin._torch.modes import kernels_only
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.errors import ConfigError, RebuildError
from recomp_plugin.execute.offload.links import Link
from recomp_plugin.execute.offload.space import Extents
from recomp_plugin.planning.offload import LEAST_BYTES
from recomp_plugin.tape.storage import view_storage
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tracing.tracer import Tracer


class Offloaded:
    """One storage, wherever it now is. The saves and anchors that were on it hold this."""

    def __init__(self, link: Link, storage: UntypedStorage, extents: Extents) -> None:
        self._link, self._extents, self._copy = link, extents, None
        self.size = storage.nbytes()
        self._data: Tensor | None = view_storage(storage, (torch.uint8, (self.size,), (1,), 0))
        self._for_recipes: UntypedStorage | None = None
        self.has_anchors = self._is_away = False
        self._copy = link.send(self._data, extents)

    def _wait(self) -> None:
        if self._copy is not None:
            self._link.wait(self._copy)
            self._copy = None

    def _leave_space(self) -> None:
        extents, self._extents, self._copy = self._extents, [], None
        self._link.space.give_back(extents)

    def release(self) -> None:
        """If the copy has failed this raises, and the storage stays."""
        if self._extents:
            try:
                self._wait()
            except ConfigError:
                self._leave_space()
                raise
            self._data, self._is_away = None, True

    def fetch(self) -> None:
        if self._data is None:
            with kernels_only():
                data = torch.empty(
                    self.size, dtype=torch.uint8, device=self._link.device.torch_device
                )
                self._copy, self._data = self._link.fetch(data, self._extents), data

    def _storage(self) -> UntypedStorage:
        if self._extents:
            self.fetch()
            try:
                self._wait()
            except ConfigError as error:
                if self._is_away:
                    raise RebuildError(f"An offloaded activation is lost: {error}") from None
            self._leave_space()
        assert self._data is not None
        return self._data.untyped_storage()

    def for_autograd(self, may_be_written: bool = False) -> UntypedStorage:
        storage = self._storage()
        if may_be_written and self.has_anchors and self._for_recipes is None:
            with kernels_only():
                self._for_recipes = storage.clone()
        return storage

    def for_recipe(self) -> UntypedStorage:
        return self._storage() if self._for_recipes is None else self._for_recipes

    def __del__(self) -> None:
        with suppress(ConfigError):
            self._wait()
        self._leave_space()


class Offloader:
    """The offloading of one step."""

    def __init__(self, link: Link, tape: Tape, tracer: Tracer | None) -> None:
        self.sent_bytes = 0
        # The first copy that failed. Nothing is sent after it, and nothing is lost by it.
        self.failure: ConfigError | None = None
        self.tracer = tracer
        self._link, self._tape = link, tape
        # How many storages the last layer is to send, and those that are on their way.
        self._count = 0
        self._sent: list[weakref.ref[Offloaded]] = []
        tape.offloads = True

    def before_layer(self) -> None:
        """Send the largest storages of the layer before, as far as there is space."""
        count, self._count = self._count, 0
        device = self._link.device.torch_device
        held = self._tape.take_held()
        if not count or self.failure is not None:
            return
        with kernels_only():
            storages = [
                storage
                for storage in held
                if storage.device == device and storage.resizable()
                if storage.nbytes() >= LEAST_BYTES and self._tape.holds_alone(storage)
            ]
            for storage in sorted(storages, key=UntypedStorage.nbytes, reverse=True)[:count]:
                if not self._send(storage):
                    break

    def _send(self, storage: UntypedStorage) -> bool:
        extents = self._link.space.take(storage.nbytes())
        if extents is None:
            return False
        try:
            offloaded = Offloaded(self._link, storage, extents)
        except ConfigError as error:
            self.failure = ConfigError(*error.args)  # Its traceback would keep the tensor.
            return False
        offloaded.has_anchors = self._tape.park(storage, offloaded)
        self._sent.append(weakref.ref(offloaded))
        if self.tracer is not None:
            self.tracer.note_offload(view_storage(storage, (torch.uint8, (0,), (1,), 0)))
        return True

    def after_layer(self, output: Any, count: int) -> None:
        """``count`` of this layer's storages are to follow."""
        sent, self._sent, self._count = self._sent, [], count
        for offloaded in filter(None, (reference() for reference in sent)):
            try:
                offloaded.release()
                self.sent_bytes += offloaded.size
            except ConfigError as error:
                self.failure = ConfigError(*error.args)

        device = self._link.device
        if sent:
            device.return_freed()

        def fetch(_: Any) -> None:
            device.return_freed()
            while sent:
                if (offloaded := sent.pop()()) is not None:
                    offloaded.fetch()

        for tensor in tensors_in(output) if sent else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(fetch)
