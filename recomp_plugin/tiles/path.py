"""Check that a real tile runs the operators that were found to be row-wise.

A part's code may branch on its data, or read settings that have changed since it was tried.
Invariant: an operator that was not seen then is stopped before it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import Mode, splitting_composites
from recomp_plugin._torch.tensors import has_own_dispatch
from recomp_plugin.tape.operators import Operator, is_pointwise, operator


class Departed(Exception):
    """A tile has taken another path."""


class Path(NamedTuple):
    # Its operators, views aside; and the pointwise ones with each number that they were given.
    operators: frozenset[str]
    constants: frozenset[Hashable]
    products: int


def constants_of(op: Operator, args: Any) -> list[Hashable]:
    numbers: list[Hashable] = [(op.base, item) for item in args if isinstance(item, float | int)]
    return numbers if numbers and is_pointwise(op.base) else []


class _Watch(Mode):
    def __init__(self, allowed: Container[str] | None) -> None:
        self._allowed = allowed
        self.operators: set[str] = set()
        self.constants: set[Hashable] = set()
        self.products = 0

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented
        op = operator(func)
        if not op.is_view:
            self.operators.add(op.name)
            self.constants.update(constants_of(op, args))
            self.products += op.multiplies
            if self._allowed is not None and op.name not in self._allowed:
                raise Departed
        return op.call(*args, **(kwargs or {}))


def watched(run: Callable[[], Any], allowed: Container[str] | None = None) -> tuple[Any, Path]:
    """The result of ``run``, and its path."""
    watch = _Watch(allowed)
    try:
        watch.start()
        with splitting_composites() if torch.is_inference_mode_enabled() else nullcontext():
            result = run()
    finally:
        watch.stop()
    return result, Path(frozenset(watch.operators), frozenset(watch.constants), watch.products)
