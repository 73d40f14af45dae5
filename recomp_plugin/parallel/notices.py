"""What the user is told while training: reports on rank zero, and each warning once."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from recomp_plugin.errors import RecomputeWarning
from recomp_plugin.parallel.agreement import is_rank_zero
from recomp_plugin.report.text import printable


class Notices:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            with _beside_progress_bars():
                warnings.warn(message, RecomputeWarning, stacklevel=2)


class Reports:
    go_to_stderr = False


def announce(report: Callable[[], str]) -> None:
    if is_rank_zero():
        with _beside_progress_bars():
            stream = sys.stderr if Reports.go_to_stderr else sys.stdout
            print(printable(report()), file=stream, flush=True)


@contextmanager
def _beside_progress_bars() -> Iterator[None]:
    """Clears tqdm's bars, and draws them again afterwards. Rich does that by itself."""
    module = sys.modules.get("tqdm")
    if module is None:
        yield
        return
    # Left to take the lock, tqdm turns an interrupt that comes just then into a RuntimeError.
    with module.tqdm.get_lock(), module.tqdm.external_write_mode(nolock=True):
        yield
