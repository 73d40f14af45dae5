"""What the user is told while training: reports on rank zero, and each warning once."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from recomp_plugin.errors import RecomputeWarning
from recomp_plugin.parallel.agreement import is_rank_zero
from recomp_plugin.report.text import printable


class Notices:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, RecomputeWarning, stacklevel=2)


def announce(report: Callable[[], str]) -> None:
    if is_rank_zero():
        print(f"\n{printable(report())}\n", flush=True)
