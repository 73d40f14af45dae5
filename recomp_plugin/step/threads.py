"""Notice a new thread, which may draw from the generator that the layers draw from."""

from __future__ import annotations

import threading


class Threads:
    def __init__(self) -> None:
        self._most = threading.active_count()

    def are_more(self) -> bool:
        """Whether more threads are running than at any call before."""
        most, self._most = self._most, max(self._most, threading.active_count())
        return self._most > most
