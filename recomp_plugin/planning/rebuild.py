"""The rebuild program: which calls backward runs again, in what order, and what each one frees.

This is the only place that decides it. ``lifetimes`` prices the program for a layer as it was
traced, and both engines run the program for the layer as they have just recorded it.

Invariant: every call comes after those that make its inputs and runs once, and nothing is freed or
overwritten while a later call or a request needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class Dependencies(NamedTuple):
    """One recorded call, by the numbers of the dropped values that it reads and makes."""

    reads: tuple[int, ...]
    makes: tuple[int, ...]
    # Whether its result can take the memory of the first value that it reads.
    can_overwrite: bool


class Replay(NamedTuple):
    """Run a call, over its first input if ``overwrites``, and then let go of ``frees``."""

    call: int
    overwrites: bool
    frees: tuple[int, ...]


RebuildProgram = tuple[tuple[Replay, ...], ...]


@lru_cache(maxsize=512)
def rebuild_program(
    calls: Sequence[tuple[Sequence[int], Sequence[int], bool]], requests: Sequence[Sequence[int]]
) -> RebuildProgram:
    """One stage for each request, which runs when backward first needs one of its values.

    ``calls`` are ``Dependencies`` in forward order. A request is the dropped values that one
    autograd node saved, and they come in the order of backward. Autograd frees those itself.
    """
    makers = {value: index for index, (_, makes, _) in enumerate(calls) for value in makes}
    placed: set[int] = set()
    stages = []
    for request in requests:
        stage, wanted = [], list(request)
        while wanted:
            index = makers.get(wanted.pop())
            if index is not None and index not in placed:
                placed.add(index)
                stage.append(index)
                wanted += calls[index][0]
        stages.append(sorted(stage))

    requested = {value for request in requests for value in request}
    last_use = {v: i for stage in stages for i in stage for v in (*calls[i][0], *calls[i][1])}

    def replay(index: int) -> Replay:
        reads, makes, can_overwrite = calls[index]
        used = dict.fromkeys((*reads, *makes))
        frees = tuple(v for v in used if last_use[v] == index and v not in requested)
        overwrites = can_overwrite and reads[0] in frees and reads.count(reads[0]) == 1
        return Replay(index, overwrites, frees)

    return tuple(tuple(map(replay, stage)) for stage in stages)
