"""Move what a layer keeps out of the device, and bring it back for backward.

A layer's storages are sent while later layers run forward, and fetched while those run backward.
Invariant: a storage is only sent if nothing but the tape holds it, so it cannot change
on the way; and it is only let go once its copy is known to be whole.
"""

from __future__ import annotations

import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin._torch.modes import kernels_only
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.errors import ConfigError, RebuildError
from recomp_plugin.offload.links import Link
from recomp_plugin.offload.space import Extents
from recomp_plugin.planning.offload import LEAST_BYTES
from recomp_plugin.planning.placement import STAYS, Trip, Trips
from recomp_plugin.tape.storage import view_storage
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tracing.tracer import Tracer


class Offloaded:
    """One storage, wherever it now is. The saves and anchors that were on it hold this."""

    def __init__(
        self,
        link: Link,
        main: AbstractContextManager[Any],
        storage: UntypedStorage,
        extents: Extents,
    ) -> None:
        """``main`` is the one stream that uses the storage, whichever is current later."""
        self._link, self._main, self._extents, self._copy = link, main, extents, None
        self.size = storage.nbytes()
        self._data: Tensor | None = view_storage(storage, (torch.uint8, (self.size,), (1,), 0))
        self._for_recipes: UntypedStorage | None = None
        self.has_anchors = self._is_away = False
        with main:
            self._copy = link.send(self._data, extents)

    def _wait(self) -> None:
        if self._copy is not None:
            with self._main:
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
            with self._main, kernels_only():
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
        # Is told, once, how many bytes a layer has to send before any of them goes.
        self.before_sending: Callable[[Link, int], None] | None = None
        self._link, self._tape = link, tape
        self._main = link.device.current_stream()
        # The number of the running layer call, and the trips of the last one's storages.
        self._number = 0
        self._trips: Trips = ()
        # By the call after whose forward they go, and before whose backward they come back.
        self._leaving: defaultdict[int, list[weakref.ref[Offloaded]]] = defaultdict(list)
        self._returning: defaultdict[int, list[weakref.ref[Offloaded]]] = defaultdict(list)
        tape.offloads = True

    def before_layer(self, inputs: Any) -> None:
        """Send the storages of the layer before, as far as there is space."""
        start, tape, device = time.perf_counter(), self._tape, self._link.device
        trips, self._trips, held = self._trips, (), tape.take_held()
        tell, self.before_sending = self.before_sending, None
        self._number += 1
        tape.hazards.has_side_streams |= device.stream() != tape.stream
        if tape.hazards.has_side_streams:  # No engine sees what runs between the layers.
            tape.note_side_stream(inputs)
        if trips and self.failure is None:
            with kernels_only():
                storages = [
                    storage
                    for storage in held
                    if storage.device == device.torch_device and storage.resizable()
                    if storage.nbytes() >= LEAST_BYTES and tape.holds_alone(storage)
                ]
                storages.sort(key=UntypedStorage.nbytes, reverse=True)
                if tell is not None:
                    tell(self._link, sum(map(UntypedStorage.nbytes, storages)))
                for storage, trip in zip(storages, trips, strict=False):
                    goes = trip != STAYS and self.failure is None and self._send(storage, trip)
                    if self.tracer is not None:
                        data = view_storage(storage, (torch.uint8, (0,), (1,), 0))
                        self.tracer.note_offload(data, trip if goes else STAYS)
        tape.work.recording_seconds += time.perf_counter() - start

    def _send(self, storage: UntypedStorage, trip: Trip) -> bool:
        extents = self._link.space.take(storage.nbytes())
        if extents is None:
            return False
        try:
            offloaded = Offloaded(self._link, self._main, storage, extents)
        except ConfigError as error:
            self.failure = ConfigError(*error.args)  # Its traceback would keep the tensor.
            return False
        offloaded.has_anchors = self._tape.park(storage, offloaded)
        self._leaving[self._number - 1 + trip.leaves].append(weakref.ref(offloaded))
        self._returning[self._number - 1 + trip.returns].append(weakref.ref(offloaded))
        return True

    def hurry(self) -> None:
        """The step is larger than its plan, so what is on its way goes when this layer ends."""
        for number in [number for number in self._leaving if number > self._number]:
            self._leaving[self._number] += self._leaving.pop(number)

    def after_layer(self, output: Any, trips: Trips) -> None:
        """This layer's storages are to follow on ``trips``."""
        start, tape, device = time.perf_counter(), self._tape, self._link.device
        self._trips = trips if device.stream() == tape.stream else ()
        if tape.hazards.has_side_streams:
            tape.note_side_stream(output)
        leaving = self._leaving.pop(self._number, [])
        for offloaded in filter(None, (reference() for reference in leaving)):
            try:
                offloaded.release()
                self.sent_bytes += offloaded.size
            except ConfigError as error:
                self.failure = ConfigError(*error.args)
        device.return_freed()
        returning, work = self._returning.pop(self._number, []), tape.work

        def fetch(_: Any) -> None:
            began = time.perf_counter()
            device.return_freed()
            while returning:
                if (offloaded := returning.pop()()) is not None:
                    offloaded.fetch()
            work.rebuilding_seconds += time.perf_counter() - began

        for tensor in tensors_in(output) if returning or not device.is_asynchronous else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(fetch)
        work.recording_seconds += time.perf_counter() - start
