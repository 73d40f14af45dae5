"""The two places where tensors can wait, and the copies to and from each.

Invariant: a copy starts after all that the device has been given so far. The caller leaves the
tensor alone, and keeps it alive, until it has called ``wait``.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from recomp_plugin._torch.tensors import data_ptr
from recomp_plugin.config import HOST, Options
from recomp_plugin.devices import COPY_THREAD, CopyStream, Device, Memory
from recomp_plugin.devices.host_memory import host_memory, ranks_on_this_machine
from recomp_plugin.errors import ConfigError, RebuildError
from recomp_plugin.offload.space import Extents, Space
from recomp_plugin.planning.trace import LinkFacts
from recomp_plugin.sizes import MIB, format_bytes

# Pinned memory is taken in pieces of this size, which torch's allocator does not round up.
_CHUNK = 64 * MIB
# What a file takes while a CPU, and while a GPU, does one FLOP.
_FILE_BYTES_PER_FLOP = 1e9 / 1e11, 2e9 / 5e14


class Link(Protocol):
    device: Device
    space: Space

    def send(self, data: Tensor, extents: Extents) -> Any:
        """Start copying ``data``, which is bytes. Return what to ``wait`` for."""

    def fetch(self, data: Tensor, extents: Extents) -> Any: ...

    def wait(self, copy: Any) -> None:
        """This and ``send`` raise ``ConfigError`` for a copy that fails."""

    def facts(self) -> LinkFacts: ...


def _pieces(extents: Extents) -> Iterator[tuple[int, slice]]:
    """Where each piece goes, and which bytes of the tensor it is. None spans two chunks."""
    done = 0
    for extent in extents:
        start = extent.start
        while start < extent.stop:
            size = min(extent.stop - start, _CHUNK - start % _CHUNK)
            yield start, slice(done, done + size)
            start, done = start + size, done + size


def _pinned(stream: CopyStream, size: int, held: int) -> Tensor:
    try:
        return stream.pinned(size)
    except (RuntimeError, MemoryError) as error:
        raise ConfigError(
            f"offload has run out of pinned host memory, at {format_bytes(held)}. Set a lower "
            "offload_limit, free some host memory, or offload to a folder."
        ) from error


class HostLink:
    """Pinned memory. The host never waits, and only the main stream owns device memory."""

    def __init__(self, device: Device, stream: CopyStream, limit: int) -> None:
        self.device, self.space = device, Space(limit)
        self._stream = stream
        # Pinning is slow, so these stay from step to step.
        self._chunks: list[Tensor] = []
        # The bytes of the copy that was timed, and its speed.
        self._timed, self._speed = 0, 0.0

    def _at(self, start: int, piece: slice) -> Tensor:
        while len(self._chunks) <= start // _CHUNK:
            held = len(self._chunks) * _CHUNK
            self._chunks.append(_pinned(self._stream, min(_CHUNK, self.space.limit - held), held))
        return self._chunks[start // _CHUNK][start % _CHUNK :][: piece.stop - piece.start]

    def send(self, data: Tensor, extents: Extents) -> Any:
        pairs = [(self._at(start, piece), data[piece]) for start, piece in _pieces(extents)]
        self._stream.follow_main()
        target, source = pairs[0]
        if len(source) > 4 * self._timed:
            self._timed = len(source)
            self._speed = len(source) / self._stream.seconds_to_copy(target, source)
        return self._stream.copy(pairs)

    def fetch(self, data: Tensor, extents: Extents) -> Any:
        # Work that is still queued may be using the memory that ``data`` has just been given.
        self._stream.follow_main()
        return self._stream.copy(
            [(data[piece], self._at(at, piece)) for at, piece in _pieces(extents)]
        )

    def wait(self, copy: Any) -> None:
        self._stream.hold_main(copy)

    def facts(self) -> LinkFacts:
        return LinkFacts(self.space.limit, self._speed)


class FolderLink:
    """One file, which has no name and so ends with the process, and a thread that uses it."""

    def __init__(self, device: Device, folder: Path, limit: int) -> None:
        self.device, self.space = device, Space(limit)
        self._folder = folder
        self._stream = device.copy_stream()
        self._staging = None if self._stream is None else _pinned(self._stream, _CHUNK, 0)
        self._bytes, self._seconds = 0, 0.0
        self._open()
        _FOLDER_LINKS.add(self)

    def _open(self) -> None:
        """A forked child has none of its parent's threads, and must not write that one's file."""
        self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._process, self._sent = os.getpid(), set[int]()
        self._thread = ThreadPoolExecutor(1, COPY_THREAD, self.device.make_current)
        self.drain()  # A thread that starts later would be the user's.

    def drain(self) -> None:
        if self._process == os.getpid():
            self._thread.submit(int).result()

    def send(self, data: Tensor, extents: Extents) -> Any:
        return self._start(data, extents, is_write=True)

    def fetch(self, data: Tensor, extents: Extents) -> Any:
        return self._start(data, extents, is_write=False)

    def _start(self, data: Tensor, extents: Extents, is_write: bool) -> Future[None]:
        if self._process != os.getpid():
            try:
                self._open()
            except OSError as error:
                raise _unusable(self._folder, error) from None
        if is_write:
            self._sent.add(extents[0].start)
        elif extents[0].start not in self._sent:
            raise RebuildError(
                "An offloaded activation belongs to the process that this one was forked from. "
                "Run forward and backward in the same process."
            )
        if self._stream is not None:
            self._stream.follow_main()
        # The thread empties the list, so the memory is always freed by whoever allocated it.
        return self._thread.submit(self._move, [data], extents, is_write)

    def _move(self, given: list[Tensor], extents: Extents, is_write: bool) -> None:
        data, began = given.pop(), time.perf_counter()
        move: Callable[[Any], Any] = self._file.write if is_write else self._file.readinto
        for start, piece in _pieces(extents):
            size, address = piece.stop - piece.start, data_ptr(data) + piece.start
            if self._stream is not None and self._staging is not None:
                address = data_ptr(self._staging)
                if is_write:
                    self._stream.copy([(self._staging[:size], data[piece])]).synchronize()
            self._file.seek(start)
            rest = memoryview((ctypes.c_char * size).from_address(address))
            while rest:
                if not (count := move(rest)):
                    raise OSError("the file has been cut short")
                rest = rest[count:]
            if self._stream is not None and self._staging is not None and not is_write:
                self._stream.copy([(data[piece], self._staging[:size])]).synchronize()
        self._bytes += len(data)
        self._seconds += time.perf_counter() - began

    def wait(self, copy: Future[None]) -> None:
        error = copy.exception()
        if error is not None:
            raise _unusable(self._folder, error) from None

    def facts(self) -> LinkFacts:
        speed = self._bytes / self._seconds if self._seconds else 0.0
        return LinkFacts(self.space.limit, speed, _FILE_BYTES_PER_FLOP[self._stream is not None])


_FOLDER_LINKS: weakref.WeakSet[FolderLink] = weakref.WeakSet()


def _finish_copies() -> None:
    """A child would wait for ever for one that was under way."""
    for link in list(_FOLDER_LINKS):
        link.drain()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_copies)


def _unusable(folder: Path, error: BaseException | str) -> ConfigError:
    cause = getattr(error, "strerror", None) or error
    return ConfigError(
        f"offload cannot use the folder '{folder}': {cause}. Give a folder that exists, can be "
        "written and has free space, or set an offload_limit that it has room for."
    )


def _limit(options: Options, memory: Memory, where: str) -> int:
    size = options.size("offload_limit")
    if size is None:
        # The ranks of one machine all find the same bytes free.
        return memory.free // 2 // ranks_on_this_machine()
    limit = size.resolve(memory.capacity)
    if limit > memory.free:
        raise ConfigError(
            f"offload_limit is {format_bytes(limit)}, but {where} has only "
            f"{format_bytes(memory.free)} free. Lower it, or leave it out to use half of that."
        )
    return limit


def free_bytes(options: Options) -> int:
    """This rank's share of what is free where ``offload`` says; 0 if that place is gone."""
    if options.offload == HOST:
        return max(0, host_memory().free) // ranks_on_this_machine()
    try:
        disk = shutil.disk_usage(os.path.expanduser(str(options.offload)))
    except OSError:
        return 0
    return disk.free // ranks_on_this_machine()


def renew_limit(link: Link, options: Options) -> None:
    """Call before its first copy: since it was opened, data may have been loaded or freed."""
    if options.offload_limit is None and (free := free_bytes(options)):
        limit = link.space.limit
        link.space = Space(free // 2 if limit > free else max(limit, free // 2))


def open_link(options: Options, device: Device) -> Link:
    """Raises ``ConfigError`` if the place that ``offload`` names cannot be used."""
    assert options.offload is not None
    if options.offload == HOST:
        stream = device.copy_stream()
        if stream is None:
            raise ConfigError(
                "offload='host' frees nothing for a model on the CPU, whose tensors are in host "
                "memory already. Give a folder instead, or move the model to a GPU."
            )
        return HostLink(device, stream, _limit(options, host_memory(), "host memory"))
    folder = Path(os.path.expanduser(options.offload))
    try:
        disk = shutil.disk_usage(folder)
        link = FolderLink(
            device, folder, _limit(options, Memory(disk.total, disk.free), str(folder))
        )
        if disk.free < MIB:
            raise _unusable(folder, "it is full")
    except OSError as error:
        raise _unusable(folder, error) from error
    return link


def can_wait_for_device(options: Options) -> bool:
    """Whether a model that is on the CPU when it is attached may yet move to where this works."""
    return options.offload == HOST and torch.accelerator.is_available()
