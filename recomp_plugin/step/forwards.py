"""Know whether a backward can still come for a step's forwards, and whether one has."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin._torch.tensors import tensors_in

_KEY, _FIRST = "recomp_plugin", "recomp_plugin.first"
# By the id of its token, the bytes that each forward of any model holds until backward comes to
# it, and for how many more steps they count.
_HELD: dict[int, list[int]] = {}
# One that still waits after so many more steps have begun is taken to be unused.
_PATIENCE = 3


def outstanding_bytes() -> int:
    """Call once, as a step begins."""
    if not _HELD:
        return 0
    waiting = list(_HELD.values())
    for entry in waiting:
        entry[1] -= 1
    return sum(size for size, patience in waiting if patience >= 0)


def forget_outstanding() -> None:
    """Call when a model is attached or removed: what waits then belongs to no step to come."""
    _HELD.clear()


class _Token:
    """A hook on one forward's autograd graph. It dies when that graph does."""

    def __init__(self, forwards: Forwards) -> None:
        self._forwards = weakref.ref(forwards)

    def __del__(self, held: dict[int, list[int]] = _HELD) -> None:
        held.pop(id(self), None)

    def __call__(self, _: Any) -> None:
        _HELD.pop(id(self), None)
        if (forwards := self._forwards()) is not None:
            forwards.is_reached = True


class Forwards:
    def __init__(self, on_all_freed: Callable[[], None]) -> None:
        self._on_all_freed: Callable[[], None] | None = on_all_freed
        # Whether backward has come to a hooked output.
        self.is_reached = self.stops_short = False
        self._tokens: list[weakref.ref[_Token]] = []
        # The token of the forward that is running, and whether it is on a graph yet.
        self.running: _Token | None = None
        self.is_hooked = False
        # A forward whose outputs cannot be found counts as alive until the next one begins.
        self.unhooked: _Token | None = None

    @property
    def in_first(self) -> bool:
        return self.running is not None and len(self._tokens) == 1

    @property
    def lost_first(self) -> bool:
        # With no token at all, an interrupt has cut opening or closing short.
        is_freed = not self._tokens or self._tokens[0]() is None
        return is_freed or (self.unhooked is not None and self.running is None)

    def begin(self) -> None:
        self.running, self.is_hooked = _Token(self), False
        self._tokens.append(weakref.ref(self.running, self._freed))

    def hook(self, result: Any, also: Callable[[Any], None] | None = None) -> list[Tensor]:
        """Hook the outputs, to learn when backward arrives or the graph is freed."""
        token = self.running
        tensors = tensors_in(result) or tensors_in(result, objects=True)
        self.unhooked = None if tensors or self.is_hooked else token
        for tensor in tensors:
            node = tensor.grad_fn
            if node is not None and token is not None:
                node.register_prehook(token)
                node.metadata[_KEY] = id(self)  # type: ignore[index]
                if not self.is_hooked:
                    node.metadata[_FIRST] = id(self)  # type: ignore[index]
                if also is not None:
                    node.register_prehook(also)
                self.is_hooked = True
        return tensors

    def note_held(self, size: int) -> None:
        """The running forward has added ``size`` bytes."""
        _HELD[id(self.running)] = [max(0, size), _PATIENCE]

    def are_behind(self, backward: BackwardPass) -> bool:
        """Whether the pass's graph holds a hooked output. This may walk all of it."""
        return any(node.metadata.get(_KEY) == id(self) for node in backward.nodes())

    def begin_backward(self, backward: BackwardPass) -> list[Any]:
        """Return hooks for the caller to remove.

        A pass that keeps the graph and stops short of the first layer, as one that weighs losses by
        their gradients does, is not the step's own backward.
        """
        self.is_reached = False
        self.stops_short = backward.keeps_graph and backward.has_targets and backward.is_last
        if not self.stops_short:
            return []
        firsts = [node for node in backward.nodes() if node.metadata.get(_FIRST) == id(self)]
        self.stops_short = bool(firsts)
        return [node.register_prehook(self._note_first) for node in firsts]

    def _note_first(self, _: Any) -> None:
        self.stops_short = False

    def _freed(self, _: Any) -> None:
        if self._on_all_freed is not None and all(token() is None for token in self._tokens):
            self._on_all_freed()

    def close(self) -> None:
        self._tokens.clear()
        self.running = self.unhooked = self._on_all_freed = None
