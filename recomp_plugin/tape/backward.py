"""Let open steps run code around a backward pass.

Tensor hooks fire too late for this: by then the loss head's backward, often the step's peak,
is over. So while a step is open, calls into the autograd engine come through here.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from recomp_plugin.tape.internals import Interposer, in_backward, never_compile, unrecorded


@dataclass(frozen=True)
class Pass:
    """One outermost call of ``backward`` or ``grad``."""

    roots: Sequence[Any]
    keeps_graph: bool
    # A pass that only builds a graph, as for a gradient penalty, leaves its step open.
    is_last: bool

    def nodes(self) -> Iterator[Any]:
        """The autograd nodes, nearest to the loss first."""
        starts = (
            getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in self.roots
        )
        seen = dict.fromkeys(node for node in starts if node is not None)
        queue = deque(seen)
        while queue:
            node = queue.popleft()
            yield node
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen[child] = None
                    queue.append(child)


class Follower(Protocol):
    def around_backward(self, backward: Pass) -> AbstractContextManager[None]: ...


_followers: list[Follower] = []


def _engine(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(
        roots: Any, grads: Any, keep_graph: bool, create_graph: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with ExitStack() as stack:
            if not in_backward() and not torch._C._are_functorch_transforms_active():
                backward = Pass(
                    roots, keep_graph, not create_graph or kwargs.get("accumulate_grad", False)
                )
                for follower in list(_followers):
                    stack.enter_context(follower.around_backward(backward))
            # Some gradient formulas round differently under a dispatch mode.
            stack.enter_context(unrecorded())
            return original(roots, grads, keep_graph, create_graph, *args, **kwargs)

    return never_compile(run, callees=False)


_ENGINE = Interposer((torch.autograd, "_engine_run_backward", _engine))


def follow(follower: Follower) -> None:
    _followers.append(follower)
    _ENGINE.acquire()


def unfollow(follower: Follower) -> None:
    if follower in _followers:
        _followers.remove(follower)
        _ENGINE.release()
