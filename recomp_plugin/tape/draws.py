"""Notice that another thread has drawn from a CUDA generator, without waiting for the device.

Such a generator is a counter, and a call advances it by a length that its arguments fix.
Invariant: a result is dropped, and a replay is used, only if the counter has advanced by just that.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.modes import kernels_only
from recomp_plugin._torch.settings import RandomState, random_state, restored
from recomp_plugin.planning.cache import touch
from recomp_plugin.tape.operators import Operator

_MOST_LENGTHS = 256
_ATTEMPTS = 64


class DrawLengths:
    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, int] = OrderedDict()

    def of(self, generator: torch.Generator, op: Operator, args: Any, kwargs: Any) -> int:
        """Call before the operator runs. The first of each kind is tried, and leaves no mark."""
        given = (item for item in (*args, *kwargs.values()) if type(item) is not torch.Generator)
        layouts = [(a.dtype, a.shape, a.stride()) if isinstance(a, Tensor) else a for a in given]
        key = repr((op.identity, generator.device, layouts))
        if key not in self._known:

            def trial() -> int:
                with kernels_only(), restored((), [], random := random_state(generator)):
                    op.call(
                        *(torch.empty_like(args[0]), *args[1:]) if op.in_place else args, **kwargs
                    )
                    return generator.get_offset() - offset_of(random)

            # Another thread's draw can only add to it.
            self._known[key] = min(
                trial() for _ in range(1 if threading.active_count() == 1 else 3)
            )
        return touch(self._known, key, _MOST_LENGTHS)


def offset_now(generator: torch.Generator) -> int | None:
    return generator.get_offset() if generator.device.type == "cuda" else None


def offset_of(random: RandomState) -> int:
    state = random[1]
    assert isinstance(state, torch.Generator)
    return state.get_offset()


def draw_again(call: Callable[[], Any], random: RandomState, end: int) -> Any:
    """The result of ``call``, which takes the generator from ``random`` to ``end``; or None if
    other threads keep drawing in between."""
    for _ in range(_ATTEMPTS):
        with restored((), [], random):
            result = call()
            if random[0].get_offset() == end:
                return result
        del result
    return None
