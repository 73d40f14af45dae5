"""Follow every allocation of a traced step from birth to death, without keeping any alive."""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from recomp_plugin._torch.tensors import is_weight
from recomp_plugin.devices import Device
from recomp_plugin.planning.trace import NEVER, Buffer, Origin, Trace, Version
from recomp_plugin.tape.storage import address_of, extent, storage_of


@dataclass(slots=True)
class Entry:
    """A storage that the step has touched."""

    address: int | None
    index: int
    buffer: Buffer
    version: int
    digest: int | None = None
    in_layer: bool = False
    is_gradient: bool = False
    was_offloaded: bool = False
    # Tensors on this storage that the program holds, and when the last of them went.
    aliases: int = 0
    unreferenced: float = NEVER
    # The versions that stand for recipes' copies of it.
    copies: dict[Hashable, int] = field(default_factory=dict)


class Ledger:
    def __init__(self, trace: Trace, device: Device, static: Container[int]) -> None:
        """``static`` holds the storage ids of the model's weights, buffers and gradients."""
        self.trace = trace
        self.device = device
        self.time = 0.0
        self.freed = 0
        self.is_open = True
        self._static = static
        self._live: dict[int | None, Entry] = {}
        self._entries: list[Entry] = []
        self._references: list[weakref.ref[Any]] = []

    def tick(self) -> float:
        self.time += 1
        return self.time

    @property
    def before_next(self) -> float:
        """After all that the last operator freed, and before the next one runs."""
        return self.time + 0.75

    def find(self, tensor: Tensor) -> Entry | None:
        return self._live.get(address_of(tensor))

    def entry(self, tensor: Tensor, origin: Origin, born: float = NEVER) -> Entry | None:
        """Find ``tensor``'s storage, or enter it as ``origin`` if it is new."""
        storage = storage_of(tensor)
        if storage is None:
            return None
        entry = self.find(tensor)
        if entry is None:
            entry = self._enter(tensor, self._buffer(tensor, storage.nbytes(), origin, born))
            self._references.append(weakref.ref(storage, partial(self._freed, entry)))
        if id(storage) in self._static or (origin is Origin.INPUT and is_weight(tensor)):
            entry.buffer.origin = Origin.STATIC
        return entry

    def gradient(self, tensor: Tensor, born: float, buffer: int | None = None) -> None:
        """Enter a tensor that backward made, as a new buffer or as the given one.

        It is followed through its aliases. A Python object for its storage would count as a second
        owner, and stop autograd from adding to it in place.
        """
        entry = self.find(tensor)
        if entry is None and address_of(tensor) is not None:
            if buffer is None:
                size = 0 if tensor.is_nested else extent(tensor) * tensor.itemsize
                buffer = self._buffer(tensor, size, Origin.STEP, born)
            entry = self._enter(tensor, buffer)
            entry.is_gradient = True
        if entry is not None and entry.is_gradient:
            self.watch(tensor, entry)

    def _buffer(self, tensor: Tensor, size: int, origin: Origin, born: float) -> int:
        size *= tensor.device == self.device.torch_device
        index = self.allocate(size, origin, born, NEVER, tuple(_shape(tensor)))
        self.trace.buffers[index].is_float = tensor.is_floating_point()
        return index

    def _enter(self, tensor: Tensor, index: int) -> Entry:
        address = address_of(tensor)
        entry = Entry(address, index, self.trace.buffers[index], self.new_version(index))
        self._live[address] = entry
        self._entries.append(entry)
        return entry

    def allocate(
        self, size: int, origin: Origin, born: float, died: float, shape: tuple[int, ...] = ()
    ) -> int:
        granule = self.device.granule
        self.trace.buffers.append(Buffer(-(-size // granule) * granule, shape, origin, born, died))
        return len(self.trace.buffers) - 1

    def new_version(self, buffer: int) -> int:
        self.trace.versions.append(Version(buffer))
        return len(self.trace.versions) - 1

    def overwrite(self, entry: Entry, pin: str = "") -> None:
        for version in (entry.version, *entry.copies.values()):
            self.trace.versions[version].overwritten = True
        entry.copies.clear()
        entry.version = self.new_version(entry.index)
        self.trace.versions[entry.version].pin = pin
        entry.digest = None

    def watch(self, tensor: Tensor, entry: Entry) -> None:
        """Count ``tensor`` as a natural holder of its storage. The tape's own aliases are not."""
        entry.aliases += 1
        entry.unreferenced = NEVER
        self._references.append(weakref.ref(tensor, partial(self._unreferenced, entry)))

    def _unreferenced(self, entry: Entry, _: Any) -> None:
        entry.aliases -= 1
        if not entry.aliases:
            entry.unreferenced = self.time + 0.5
            if entry.is_gradient:
                self._freed(entry, None)

    def _freed(self, entry: Entry, _: Any) -> None:
        buffer = self._live.pop(entry.address).buffer
        buffer.died = min(buffer.died, self.time + 0.5)
        if buffer.origin is Origin.STEP:
            self.freed += buffer.size

    def close(self) -> None:
        """Stop watching, and cut what layers kept back to its natural lifetime."""
        self.is_open = False
        self._references.clear()
        for entry in self._entries:
            buffer = entry.buffer
            held_by_user = buffer.died == NEVER and not self.trace.retains_graph
            was_kept = entry.in_layer and buffer.died > self.trace.backward_start
            if entry.was_offloaded or (was_kept and not held_by_user):
                buffer.died = min(buffer.died, entry.unreferenced)
        self._entries.clear()
        self._live.clear()


def _shape(tensor: Tensor) -> Any:
    # A lazy module's parameter refuses ``shape`` until it is initialised.
    return () if tensor.is_nested else tensor.size()
