"""Notice another thread that draws from the generator that the layers draw from.

Its draws can come between the reading of a state and the operator that is later replayed from it.
Once that has been seen, random operators are no longer replayed.
"""

from __future__ import annotations

import threading

from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin.tape.storage import fingerprint
from recomp_plugin.tape.tape import Tape


def generator_digest(tape: Tape) -> int | None:
    """Backward draws nothing, so this changes across it only if another thread draws."""
    if tape.hazards.shares_generator or threading.active_count() == 1:
        return None
    generator = tape.device.generator()
    if generator is None:
        return None
    with no_dispatch_modes():
        return fingerprint(generator.get_state().untyped_storage())


class Threads:
    def __init__(self) -> None:
        self._most = threading.active_count()

    def are_more(self) -> bool:
        """Whether more threads are running than at any call before."""
        most, self._most = self._most, max(self._most, threading.active_count())
        return self._most > most
