"""Whom the stand-ins of ``patches`` tell. With nobody listening, each only calls the original."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import CodeType
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from recomp_plugin._torch.autograd import BackwardPass


class LayerListener(Protocol):
    """The layer that this thread is recording. ``tape.foreign_code`` says what each call means."""

    def in_function(self, function: Any, given: list[Tensor]) -> AbstractContextManager[None]: ...

    def knows(self, function: Any) -> bool: ...

    def run_known(
        self, function: Any, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any: ...

    def keeping_identities(
        self, function: Any, tensors: list[Tensor]
    ) -> AbstractContextManager[list[Any]]: ...

    def hold_while_saving(self, stack: ExitStack, count: int) -> None: ...

    def end_saving(self) -> None: ...

    def expose(self, memory: Tensor | UntypedStorage) -> None: ...

    def pause_hooks(self, paused: bool) -> None: ...

    def unobserved(self, run: Callable[[], Any]) -> None: ...


class TapeListener(Protocol):
    """A tape with recipes to guard."""

    def has_anchors(self) -> bool: ...

    def note_escape(self, storage: UntypedStorage) -> None: ...

    def note_rebinding(self, tensor: Tensor) -> None: ...

    def protect_anchors(self, storage: UntypedStorage) -> None: ...


class BackwardListener(Protocol):
    def run_backward(self, backward: BackwardPass, run: Callable[[], Any]) -> Any:
        """Call ``run``, which is the pass itself, and return its result."""


class CompileListener(Protocol):
    def compile(
        self, graph: Any, inputs: Any, backend: Callable[[], Any], layers: int, code: CodeType
    ) -> Any:
        """Call ``backend``, and return what is to run in the graph's place.

        The graph comes from ``code``, and has taken in so many ``layers``.
        """


class PartitionListener(Protocol):
    is_one_layer: bool

    def choose(self, module: Any, saved: list[Any], sizes: list[Any], outputs: int) -> bool:
        """Change the two lists of what is saved. Returns whether backward then draws again."""


class _Current(threading.local):
    layer: LayerListener | None = None
    # Is given the original cross-entropy, and then its arguments.
    cross_entropy: Callable[..., Tensor] | None = None
    # Is given the original ``linear`` or ``matmul``, its arguments and its keywords.
    projection: Callable[[Callable[..., Any], Any, Any], Any] | None = None
    # Whose module has entered the compiler; and who answers the partitioner.
    compiler: CompileListener | None = None
    partition: PartitionListener | None = None
    is_dry_run = False


current = _Current()
open_tapes: list[TapeListener] = []
# Weak references to the sessions.
backward_listeners: list[Callable[[], BackwardListener | None]] = []
