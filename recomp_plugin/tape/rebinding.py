"""Follow ``tensor.data = new``, which advances no version.

Plain autograd holds an operator's input itself, so backward sees the new data. Of an operator's own
output it holds an alias, and sees the old.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from recomp_plugin._torch.autograd import next_node_number, number_of
from recomp_plugin._torch.modes import unrecorded


class Source(weakref.ref):  # type: ignore[type-arg]
    """The tensor that autograd asked to save, for a pack that does not hold it."""

    __slots__ = ("rebound", "saved_at")

    rebound: Tensor | None
    saved_at: int


def source_of(tensor: Tensor) -> Source:
    source = Source(tensor)
    source.rebound, source.saved_at = None, next_node_number()
    return source


def is_own_output(node: Any, saved_at: int) -> bool:
    """Whether a tensor with this ``grad_fn`` was saved by that node, which was then the newest."""
    return node is not None and number_of(node) + 1 >= saved_at


def follow_rebinding(tensor: Tensor) -> None:
    for source in weakref.getweakrefs(tensor):
        if type(source) is Source and not is_own_output(tensor.grad_fn, source.saved_at):
            with unrecorded():
                source.rebound = tensor.detach()
