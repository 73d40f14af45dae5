"""Rules for operators that pick elements or rows out of logits, and for their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recomp_plugin._torch.autograd import current_pass
from recomp_plugin._torch.modes import no_dispatch_modes, under_fake_tensors
from recomp_plugin._torch.operators import aten
from recomp_plugin._torch.tensors import Deferred, tensors_in
from recomp_plugin.loss_head import elementwise
from recomp_plugin.loss_head.call import (
    Call,
    as_rows,
    collect,
    covers,
    deferred,
    is_last,
    layout_in_cell,
    note_read,
    rows_of,
    view_of,
)
from recomp_plugin.loss_head.cell import Cell
from recomp_plugin.loss_head.moved import Placed, Selected, Selection, Unselected
from recomp_plugin.loss_head.rows import Map, Node, PerRow, Runs, View
from recomp_plugin.planning.placement import DEFERRED
from recomp_plugin.tape.storage import blank_layout

_IGNORED = -100


def _has_only_source(call: Call, at: int = 0) -> bool:
    """Whether the argument ``at`` is deferred, and no other."""
    own = [tensor for tensor in tensors_in(call.args) if isinstance(tensor, Deferred)]
    return len(own) == 1 and own[0] is call.args[at]


def _picks_from_rows(call: Call) -> bool:
    source, dim, index = call.args[:3]
    return _has_only_source(call) and index.shape[:-1] == source.shape[:-1] and is_last(dim, source)


def gather(call: Call, like: Tensor, scratch: int) -> Any:
    source, _, index = call.args
    if not _picks_from_rows(call) or call.kwargs.get("sparse_grad"):
        return None
    operands = [view_of(source), 1, PerRow(index.reshape(rows_of(source), -1))]
    return collect(call, like, Map(like, rows_of(source), call.op.func, operands, scratch))


def scatter(call: Call, like: Tensor, scratch: int) -> Any:
    """The gradient of a gather or a top-k; or targets that are written into zeros."""
    target, _, index, values = call.args
    if not _picks_from_rows(call) or not index.numel():
        return None
    rows, columns = rows_of(target), target.shape[-1]
    if isinstance(values, Tensor):
        if values.shape != index.shape or (call.has_graph and values.requires_grad):
            return None
        values = PerRow(values.reshape(rows, -1).clone())
    # A node is worked out later, which is too late for torch to refuse an index.
    if current_pass() == -1 and not under_fake_tensors():
        low, high = index.aminmax()
        if low < 0 or high >= columns:
            return None
    func = partial(call.op.func, **call.kwargs)
    operands = [view_of(target), 1, PerRow(index.reshape(rows, -1).clone()), values]
    if call.op.writes:
        node = Map(like, rows, partial(elementwise.on_copy, func), operands, scratch)
        return elementwise.written(call, node)
    return _instead_of_zeros(call, like, Map(like, rows, func, operands, scratch))


def _is_zeros(tensor: Any) -> bool:
    node = tensor.cell.content if isinstance(tensor, Deferred) else None
    return isinstance(node, Placed) and node.is_zero and covers(tensor)


def _instead_of_zeros(call: Call, like: Tensor, node: Node) -> Tensor:
    """Autograd writes into new zeros, but for a subclass it makes a second tensor from them."""
    if call.op.writes:
        result: Tensor = elementwise.written(call, node)
        return result
    if not _is_zeros(call.args[0]):
        return deferred(call, like, node)
    return call.wrap(Cell.in_place_of(call.args[0].cell, node), like)


def _selection(numbers: Tensor, rows: int) -> Selection | None:
    """None unless they rise."""
    numbers = numbers.flatten()
    if not 0 < len(numbers) <= rows:
        return None
    # A dry run has no values, and spreads the rows evenly.
    spread = np.arange(len(numbers)) * rows // len(numbers)
    on_host = spread if under_fake_tensors() else np.array(numbers.tolist())
    return Selection(numbers, on_host) if (np.diff(on_host) > 0).all() else None


def _indexed(
    source: Tensor, indices: Sequence[Tensor | None]
) -> tuple[Selection, Tensor | None, torch.Size] | None:
    """The rows that ``source[indices]`` reads, its column in each if it has one, and its shape."""
    if any(isinstance(index, Deferred) for index in indices):
        return None
    masks = [i for i in indices if i is not None and i.dtype in (torch.bool, torch.uint8)]
    dims = len(indices) + sum(mask.dim() - 1 for mask in masks)
    *lead, width = source.shape
    numbers, columns = torch.arange(rows_of(source), device=source.device), None
    try:
        if dims <= len(lead):
            numbers = aten.index(numbers.view(lead), indices)
            shape = torch.Size((*numbers.shape, width))
        elif not masks and all(index is not None for index in indices):
            numbers = aten.index(numbers.view(*lead, 1).expand(source.shape), indices)
            everything = torch.arange(width, device=source.device).expand(source.shape)
            columns, shape = aten.index(everything, indices).reshape(-1, 1), numbers.shape
        else:
            return None
    except (IndexError, RuntimeError):  # Torch says why, in terms of the logits.
        return None
    selection = _selection(numbers, rows_of(source)) if numbers.is_contiguous() else None
    return None if selection is None else (selection, columns, shape)


def index(call: Call) -> Any:
    """``logits[mask]``, and ``log_p[torch.arange(n), labels]``."""
    source, indices = call.args
    view = view_of(source) if isinstance(source, Deferred) else None
    found = view and view.runs.are_rising and _indexed(source, indices)
    if view is None or not found:
        return None
    selection, columns, shape = found
    node, like = Selected(view, selection), blank_layout(shape, source.dtype)
    if columns is None:
        return deferred(call, like, node)
    operands = [View.whole(node), 1, PerRow(columns)]
    return collect(call, like, Map(like, node.rows, aten.gather.default, operands, 0))


def index_put(call: Call) -> Any:
    target, indices, values, *rest = call.args
    # Its result is laid out as its target is, or densely for the spread gradient of a sum.
    is_dense = target.is_contiguous() or target.stride()[-1:] == (0,)
    if values.dtype != target.dtype or not (call.op.writes or is_dense) or not target.dim():
        return None
    like = blank_layout(target.shape, target.dtype)
    if not (rest and rest[0]):
        return _fill_where(call, like)
    found = _indexed(target, indices) if _is_zeros(target) else None
    if found is None or values.shape != found[2]:
        return None
    selection, columns, shape = found
    if columns is None:
        view = as_rows(call, values, shape)
    elif isinstance(values, Deferred):
        return None
    else:
        count, width = len(columns), target.shape[-1]

        def put(where: Tensor, what: Tensor) -> Tensor:
            return what.new_zeros(len(what), width).scatter_(1, where, what)

        operands = [PerRow(columns), PerRow(values.reshape(-1, 1).clone())]
        view = View.whole(Map(blank_layout((count, width), like.dtype), count, put, operands, 0))
    if view is None:
        return None
    return _instead_of_zeros(call, like, Unselected(view, selection, rows_of(like), adds=True))


def _fill_where(call: Call, like: Tensor) -> Any:
    """``x[mask] = number``."""
    target, (mask, *others), value = call.args[:3]
    if others or mask is None or mask.dtype is not torch.bool or mask.device != target.device:
        return None
    if value.dim() or isinstance(value, Deferred) or (call.has_graph and value.requires_grad):
        return None
    if mask.shape != target.shape[: mask.dim()]:
        return None
    if mask.dim() < target.dim():
        if isinstance(mask, Deferred):
            return None
        mask = mask[(..., *[None] * (target.dim() - mask.dim()))]
    func = aten.masked_fill_.Tensor if call.op.writes else aten.masked_fill.Tensor
    return elementwise.apply(call, like, 0, func, (target, mask, value))


def _masked_rows(source: Any, mask: Tensor) -> Selection | None:
    """The rows of a mask that takes all of a row or none of it."""
    if isinstance(mask, Deferred) or mask.dtype is not torch.bool or not mask.dim():
        return None
    if mask.device != source.device or (mask.shape[-1] != 1 and mask.stride(-1)):
        return None
    if mask.shape[:-1] != source.shape[:-1] or mask.shape[-1] not in (1, source.shape[-1]):
        return None
    found = _indexed(source, [mask[..., 0]])
    return found and found[0]


def masked_select(call: Call) -> Any:
    source, mask = call.args
    view = view_of(source) if isinstance(source, Deferred) else None
    selection = _masked_rows(source, mask) if view and view.runs.are_rising else None
    if view is None or selection is None:
        return None
    node = Selected(view, selection)
    return deferred(call, blank_layout((node.rows * node.columns,), node.dtype), node)


def masked_scatter(call: Call) -> Any:
    """The gradient of ``masked_select``."""
    target, mask, values = call.args
    selection = _masked_rows(target, mask) if _is_zeros(target) else None
    if selection is None or values.dtype is not target.dtype:
        return None
    shape = torch.Size((len(selection.on_host), target.shape[-1]))
    if values.shape != (shape.numel(),):
        return None
    if isinstance(values, Deferred):
        with no_dispatch_modes():
            layout = layout_in_cell(values).view(shape)
        view = view_of(values, layout)
    else:
        view = as_rows(call, values.view(shape), shape)
    if view is None:
        return None
    node = Unselected(view, selection, rows_of(target), adds=False)
    return _instead_of_zeros(call, blank_layout(target.shape, target.dtype), node)


def nll_loss(call: Call, like: Any, scratch: int) -> Any:
    """Torch's own reduction is given each row's log-probability of its target, and no others."""
    source, target, weight, reduction, ignored = call.args
    if source.dim() != 2 or not _has_only_source(call):
        return None
    held = getattr(source.cell.content, "held", None)
    if held is not None and covers(source):
        note_read(call, source.cell.content, like)
        return call.op.func(held, *call.args[1:])
    rows, columns = source.shape
    if weight is not None and rows >= columns:
        return None
    column = blank_layout((rows, 1), source.dtype)

    def pick(block: Tensor, classes: Tensor) -> Tensor:
        return aten.nll_loss_forward(block, classes, None, 0, ignored)[0].neg_()

    picked = collect(
        call, column, Map(column, rows, pick, [view_of(source), PerRow(target)], scratch)
    )
    is_ignored = target == ignored
    classes = torch.zeros_like(target, dtype=torch.int64)
    if weight is not None:  # Each row is a class of its own, which has its target's weight.
        weight = weight[target.long().masked_fill(is_ignored, 0)]
        picked, classes = picked.expand(rows, rows), torch.arange(rows, device=target.device)
    call.head.notes.passing(picked.nbytes, DEFERRED)
    return call.op.func(
        picked, classes.masked_fill(is_ignored, _IGNORED), weight, reduction, _IGNORED
    )


def nll_loss_backward(call: Call, like: Tensor, scratch: int) -> Any:
    gradient, source, target, weight, reduction, ignored, total = call.args
    if source.dim() != 2 or not _has_only_source(call, at=1):
        return None
    gradient = PerRow(gradient.clone()) if reduction == 0 else gradient.clone()
    weight = None if weight is None else weight.clone()
    operands = [gradient, view_of(source), PerRow(target.clone()), weight, reduction, ignored]
    node = Map(like, len(source), call.op.func, [*operands, total], scratch)
    return deferred(call, like, node, elementwise.shared_in_blocks(call, node))


def joined(call: Call, like: Tensor, scratch: int) -> Any:
    """Tensors side by side, or the gradient of a slice."""
    base, (first, *rest) = call.op.base, call.args
    with no_dispatch_modes():
        if base in ("slice_backward", "select_backward"):
            take = aten.slice if base == "slice_backward" else aten.select
            sources, places = [first], [take(like, *rest[1:])]
        elif base == "stack":
            sources, places = first, list(like.unbind(*rest))
        elif any(part.dim() != like.dim() for part in first):
            return None
        else:
            dim = rest[0] if rest else 0
            sources, places = first, like.split([part.shape[dim] for part in first], dim)
    parts = []
    for source, place in zip(sources, places, strict=True):
        runs = Runs.of(place, like.shape[-1])
        if runs is None or source.dtype is not like.dtype:
            return None
        view = as_rows(call, source, place.shape)
        if view is None:
            return None
        parts.append((view, runs))
    return deferred(call, like, Placed(like, call.head.torch_device, parts))
