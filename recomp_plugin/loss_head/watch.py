"""Find the loss head in a forward, and choose its way where no plan has.

Invariant: the stand-ins for projections are only there between layers and after them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import innermost_hooks
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import Mode, kernels_only, splitting_composites, why_not_record
from recomp_plugin._torch.operators import aten
from recomp_plugin._torch.tensors import has_own_dispatch, tensors_in
from recomp_plugin.loss_head.blocked import cross_entropy
from recomp_plugin.loss_head.cell import Cell
from recomp_plugin.loss_head.gradients import follow_backward
from recomp_plugin.loss_head.head import Head
from recomp_plugin.loss_head.notes import LossNotes, product_workspace
from recomp_plugin.loss_head.projection import Projection
from recomp_plugin.loss_head.rows import Node, block_rows
from recomp_plugin.loss_head.tensor import DeferredLogits
from recomp_plugin.planning.placement import DEFERRED, LossHead
from recomp_plugin.tape.storage import address_of, blank_layout, geometry_of, is_plain, view_storage
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tracing.tracer import Tracer

# A product is taken for logits if it has this many columns, and twice as many as its input.
_LEAST_COLUMNS = 128
# Models of one family pad the same vocabulary to sizes that differ by up to this share.
_PADDING = 0.02
# The most blocks of single-precision rows that a common loss holds at a time.
_BLOCKS_HELD = 6
_PRODUCTS = aten.mm.default, aten.addmm.default


class LossWatch:
    """While it is on, this thread's loss heads run in ``way`` if their logits are large."""

    def __init__(self, way: LossHead = LossHead.BLOCKS) -> None:
        self.way = way
        self.tracer: Tracer | None = None
        self.least_bytes: float = 0
        # If it is given, logits are never made where they would not fit the bytes that it returns.
        self.room: Callable[[], float] | None = None
        self.on_read: Callable[[], Callable[[], None] | None] = lambda: None
        # A product that needs no gradient is only taken for logits with about this many columns.
        self.vocabulary = 0
        self.is_on = self.defers = self._trains = False
        self.head: Head | None = None
        # There in a real step.
        self.tape: Tape | None = None

    @property
    def host_seconds(self) -> float:
        return 0.0 if self.head is None else self.head.host_seconds

    def start(self) -> None:
        self.is_on, self.defers = True, self.way in DEFERRED
        if self.head is not None and self.defers and self.head.way is not LossHead.NEVER_MADE:
            self.head.way = self.way
        patches.CROSS_ENTROPY.hold(self)
        current.cross_entropy = self._cross_entropy

    def leave_layer(self) -> None:
        if self.defers:
            patches.PROJECTIONS.hold(self)
            current.projection = self._project

    def enter_layer(self) -> None:
        if current.projection == self._project:
            current.projection = None
        patches.PROJECTIONS.release(self)

    def stop(self) -> None:
        if current.cross_entropy == self._cross_entropy:
            current.cross_entropy = None
        patches.CROSS_ENTROPY.release(self)
        if self.defers:
            self.enter_layer()
        self.is_on = self.defers = False

    def end_forward(self) -> None:
        """Logits that no loss has taken by now go on as in plain training."""
        self.stop()
        cells = [c for c in self.head.cells if isinstance(c.content, Node)] if self.head else []
        cells.sort(key=lambda cell: cell.content.depth)
        with kernels_only():
            while cells:
                if not cells[-1].content.leads_to_loss:
                    cells[-1].hand_over()
                cells.pop()

    def close(self) -> None:
        if self.is_on:
            self.stop()
        if self.head is not None:
            self.head.is_open, self.head.room, self.head.tape = False, None, None
            # The weights are about to change, and these have had no backward to copy them.
            for projection in list(self.head.projections):
                if projection.data is None:
                    with suppress(torch.OutOfMemoryError):
                        projection.outlive()
        self.head = self.room = None

    def _cross_entropy(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return cross_entropy(original, self.least_bytes, *args, **kwargs)

    @never_compile
    def _project(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.overrides.has_torch_function((*args, *kwargs.values())):
            # A subclass may compare the function that it is given with torch's.
            try:
                patches.PROJECTIONS.release(self)
                return self._call(original, args, kwargs)
            finally:
                patches.PROJECTIONS.hold(self)
        return self._call(original, args, kwargs)

    def _call(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if original.__name__ == "zero3_linear_wrap":
            # A custom function, in which a product would pass for one that needs no gradient.
            try:
                current.projection = None
                return original(*args, **kwargs)
            finally:
                current.projection = self._project
        if not self._is_head(original, args, kwargs):
            return original(*args, **kwargs)
        mode = _Deferring(partial(self._defer, tensors_in((args, kwargs))))
        try:
            mode.start()
            if torch.is_inference_mode_enabled():
                with splitting_composites():
                    return original(*args, **kwargs)
            output = original(*args, **kwargs)
        finally:
            mode.stop()
        if mode.projection is not None:
            follow_backward(output, mode.projection)
        return output

    def _is_head(self, original: Any, args: Any, kwargs: Any) -> bool:
        if len(args) < 2 or current.layer is not None:
            return False
        hidden, weight = args[:2]
        if not (isinstance(hidden, Tensor) and isinstance(weight, Tensor) and weight.dim() == 2):
            return False
        tensors = tensors_in((args, kwargs))
        if not all(is_plain(t) and not has_own_dispatch(type(t)) for t in tensors):
            return False
        columns, depth = weight.shape if original.__name__ == "linear" else weight.shape[::-1]
        rows = math.prod(hidden.shape[:-1])
        self._trains = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        return (
            columns >= max(_LEAST_COLUMNS, 2 * depth)
            and rows > 1
            and depth > 0
            and hidden.is_floating_point()
            and self._takes(rows, columns)
            and not (torch.is_grad_enabled() and any(tensor.is_inference() for tensor in tensors))
            and innermost_hooks(False) is None
            and not why_not_record()
        )

    def _takes(self, rows: int, columns: int) -> bool:
        """Whether a product that has the shape of logits is to be deferred."""
        is_large = 4 * rows * columns >= self.least_bytes
        is_vocabulary = abs(columns - self.vocabulary) <= _PADDING * self.vocabulary
        return is_large and (self._trains or is_vocabulary)

    def _defer(self, given: list[Tensor], func: Any, factors: Any) -> Projection | None:
        hidden, weight = factors[-2:]
        if self.head is None:
            self.head = Head(self.way, hidden.device, LossNotes(self.tracer), self.tape)
        head = self.head
        if hidden.device != head.torch_device:
            return None
        head.room, head.on_read = self.room, self.on_read
        if self.room is not None:
            head.make_room(_resident_bytes(head, hidden, weight, self._trains))
        head.notes.note_way(head.way)
        if self.tape is not None:  # Nobody else has what autocast has just made.
            self.tape.borrowed.own |= set(map(address_of, factors)) - set(map(address_of, given))
        projection = Projection(head, func, list(map(_with_version, factors)))
        projection.is_constant = not self._trains
        return projection


def _with_version(tensor: Tensor) -> Tensor:
    """What inference mode has made has no version counter, which an anchor reads."""
    if not tensor.is_inference():
        return tensor
    return view_storage(tensor.untyped_storage(), geometry_of(tensor))


def bytes_of_blocks(rows: int, columns: int, least_rows: int = 0) -> int:
    """A bound on what a loss holds while it takes logits of this shape in blocks."""
    return _BLOCKS_HELD * 4 * min(rows, block_rows(rows, least_rows)) * columns


def _resident_bytes(head: Head, hidden: Tensor, weight: Tensor, trains: bool) -> int:
    """A bound on what resident logits add, until their backward has ended."""
    rows, columns = len(hidden), weight.shape[1]
    blocks = bytes_of_blocks(rows, columns, head.device.least_summed_rows)
    gradients = trains * (hidden.nbytes + weight.nbytes * (3 if weight.itemsize < 4 else 1))
    scratch = 0
    if not head.device.multiplies_rows_alike(hidden):
        scratch = product_workspace(head.device, hidden, weight)
    return rows * columns * hidden.itemsize + max(blocks, gradients, scratch)


class _Deferring(Mode):
    """Stands under one call of ``linear`` or ``matmul``, which casts and folds as ever."""

    def __init__(self, defer: Callable[[Any, Any], Projection | None]) -> None:
        self._defer = defer
        self.projection: Projection | None = None

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and not kwargs and _is_product(*args):
            with kernels_only():
                projection = self.projection = self._defer(func, args)
                if projection is not None:
                    shape = projection.rows, projection.columns
                    cell = Cell(projection.head, projection, shape)
                    return DeferredLogits.over(cell, blank_layout(shape, projection.dtype))
        return func(*args, **(kwargs or {}))


def _is_product(*factors: Tensor) -> bool:
    """If not, torch's kernel says why."""
    hidden, weight = factors[-2:]
    return (
        hidden.shape[1] == weight.shape[0]
        and all(t.dtype is hidden.dtype and t.device == hidden.device for t in factors)
        and all(bias.shape == weight.shape[1:] for bias in factors[:-2])
    )
