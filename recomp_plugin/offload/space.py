"""Share out the bytes of a file or of pinned memory, with none lost between tensors."""

from __future__ import annotations

import threading

Extents = list[range]


class Space:
    """The lowest free bytes go first, so that no more is ever touched than was once in use."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.is_touched = False
        self._free = [range(limit)]
        self._returned: Extents = []
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            self._join_returned()
            return self.limit - sum(map(len, self._free))

    def take(self, size: int) -> Extents | None:
        """None if so much is not free."""
        with self._lock:
            self._join_returned()
            if size > sum(map(len, self._free)):
                return None
            taken, self.is_touched = [], True
            while size:
                first = self._free.pop(0)
                taken.append(first[:size])
                if first[size:]:
                    self._free.insert(0, first[size:])
                size -= len(taken[-1])
            return taken

    def give_back(self, extents: Extents) -> None:
        """It takes no lock, since a finaliser may call it from within ``take``."""
        self._returned += extents

    def _join_returned(self) -> None:
        pieces, self._free = self._free, []
        while self._returned:
            pieces.append(self._returned.pop())
        for piece in sorted(pieces, key=lambda each: each.start):
            if self._free and self._free[-1].stop == piece.start:
                piece = range(self._free.pop().start, piece.stop)
            self._free.append(piece)
