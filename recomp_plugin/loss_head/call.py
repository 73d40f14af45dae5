"""One operator call on deferred tensors, and what every rule does with its operands and result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import current_pass, next_node_number
from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin._torch.tensors import Deferred, tensors_in, tree_map_only
from recomp_plugin.loss_head.cell import Cell, begin_pass
from recomp_plugin.loss_head.head import Head
from recomp_plugin.loss_head.projection import Projection
from recomp_plugin.loss_head.rows import Given, Lent, Map, Node, PerRow, Runs, View
from recomp_plugin.loss_head.trials import passes_trial
from recomp_plugin.planning.placement import DEFERRED, HELD_SOFTMAX
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import blank_layout

_DEEPEST = 96
# What code that has taken a piece commonly holds at once, in pieces.
_PIECES_HELD = 4
# A piece of at most this share of the logits is no larger than a block.
_SMALL_PIECE = 1 / 32


class Call(NamedTuple):
    # Makes a deferred tensor from a cell, and a tensor with the sizes and strides that it has.
    wrap: Callable[[Cell, Tensor], Tensor]
    head: Head
    op: Operator
    # Every deferred tensor among these has a node.
    args: Any
    kwargs: Any
    # Whether autograd records it.
    has_graph: bool


def rows_of(tensor: Tensor) -> int:
    return tensor.numel() // tensor.shape[-1]


def is_last(dim: Any, tensor: Tensor) -> bool:
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    return dims in ([-1], [tensor.dim() - 1])


def view_of(tensor: Any, layout: Tensor | None = None) -> View | None:
    """The rows of a deferred tensor, or of another ``layout`` of its memory."""
    node = tensor.cell.content
    runs = Runs.of(tensor if layout is None else layout, node.columns)
    return None if runs is None or node.depth >= _DEEPEST else View(node, runs)


def covers(tensor: Any) -> bool:
    """Whether it is all of its cell, row for row."""
    return view_of(tensor) == View.whole(tensor.cell.content)


def layout_in_cell(tensor: Any) -> Tensor:
    """A tensor with no memory that lies in its storage as this one does. Modes must be off."""
    node = tensor.cell.content
    whole = blank_layout((node.rows, node.columns), tensor.dtype)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def as_rows(call: Call, tensor: Tensor, shape: torch.Size) -> View | None:
    """Any tensor, broadcast to ``shape``, with the values that it has now."""
    if isinstance(tensor, Deferred):
        if tensor.shape == shape:
            return view_of(tensor)
        with no_dispatch_modes():
            layout = layout_in_cell(tensor).expand(*shape[:-1], *tensor.shape[-1:])
        return view_of(tensor, layout)
    small = _small_copy(call, tensor, shape)
    if small is not None:
        return View.whole(Given(small.expand(shape[:-1].numel(), shape[-1])))
    # Its gradient would be deferred too, and might end up as a parameter's.
    if call.has_graph and tensor.requires_grad:
        return None
    spread = tensor.expand(shape)
    steps = [step for size, step in zip(shape[:-1], spread.stride(), strict=False) if size > 1]
    width = min(filter(None, steps))
    runs = Runs.of(spread, width)
    if runs is None:
        return None
    rows = max(runs.starts) + runs.length
    if rows * width * tensor.itemsize > tensor.untyped_storage().nbytes():
        return None
    matrix = tensor.as_strided((rows, width), (width, 1), 0)
    if current_pass() != -1:  # It is read within this pass, in which nobody writes it.
        call.head.notes.keep_gradient(spread)
        return View(Given(matrix, spread), runs)
    # Autograd saves it, so plain training forbids changing it as well.
    if call.has_graph and call.op.base == "mul" and not (call.op.writes or tensor.is_inference()):
        return View(Lent(matrix, tensor), runs)
    note = call.head.notes.hold(matrix.nbytes, (rows, width), DEFERRED)
    return View(Given(matrix.clone(), note), runs)


def _small_copy(call: Call, tensor: Tensor, shape: torch.Size) -> Tensor | None:
    """A matrix of one row or one column, if that is all there is to ``tensor``."""
    if call.has_graph and tensor.requires_grad and tensor.numel() == shape.numel():
        return None
    spread = tensor.expand(shape)
    narrow = spread[..., :1] if spread.stride(-1) == 0 or shape[-1] == 1 else spread
    if not any(step for size, step in zip(shape[:-1], spread.stride(), strict=False) if size > 1):
        return narrow[(0,) * (len(shape) - 1)][None].clone()
    return None if narrow is spread else narrow.reshape(-1, 1).clone()


def broadcast_operands(call: Call, args: Any, shape: torch.Size) -> list[Any] | None:
    """The arguments of an elementwise operator, as a ``Map`` takes them."""
    operands = []
    # One operand must have the result's width, and give a block its number of rows.
    has_width = any(isinstance(t, Deferred) and t.shape[-1:] == shape[-1:] for t in args)
    for item in args:
        if isinstance(item, Tensor) and not item.dim() and not isinstance(item, Deferred):
            item = item.clone()
        elif isinstance(item, Tensor):
            is_small = has_width and not isinstance(item, Deferred)
            small = _small_copy(call, item, shape) if is_small else None
            if small is not None:
                item = small if len(small) == 1 else PerRow(small)
            elif (item := as_rows(call, item, shape)) is None:
                return None
        operands.append(item)
    return operands if any(isinstance(item, View) for item in operands) else None


def is_exact_in_blocks(call: Call, node: Map, least_rows: int = 0) -> bool:
    operands = [(t.dtype, t.shape[-1:]) for t in tensors_in(call.args)]
    kind = call.op, call.head.torch_device, node.dtype, node.columns, *operands
    with call.head.notes.own_work():
        return passes_trial(kind, partial(node.trials, least_rows))


def deferred(call: Call, like: Tensor, node: Node, in_blocks: object = None) -> Tensor:
    """The call's result. See ``Cell`` for ``in_blocks``."""
    if not call.has_graph and current_pass() == -1 and _is_piece(node):
        call.head.make_room(_PIECES_HELD * like.nbytes)
        result = torch.empty(like.shape, dtype=like.dtype, device=call.head.torch_device)
        begin_pass(call.head, node, beside=result.nbytes).into(result.view(node.rows, -1))
        return result
    return call.wrap(Cell(call.head, node, tuple(like.shape), in_blocks), like)


def _is_piece(node: Node) -> bool:
    """Whether it is a small piece that is taken for a log, and would keep more than its size."""
    if all(source.is_constant for source in node.sources):
        return False
    share = node.rows * node.columns / max(s.rows * s.columns for s in node.sources)
    kept = [s.factor_bytes if isinstance(s, Projection) else s.held_bytes() for s in node.sources]
    return share <= _SMALL_PIECE or (share < 0.5 and node.rows * node.row_bytes <= sum(kept))


def note_read(call: Call, node: Node, like: Any) -> None:
    """If ``like`` is for a loss, which takes ``node`` in blocks, deferring has been worth while."""
    is_constant = all(source.is_constant for source in node.sources)
    if is_constant or (call.has_graph and tensors_in(like)[0].is_floating_point()):
        call.head.notes.offer(DEFERRED if call.head.has_softmax else DEFERRED - HELD_SOFTMAX)
        for source in node.sources:
            source.has_loss = True
    if call.has_graph:
        call.head.narrowing.add(next_node_number() - 1)


def collect(call: Call, like: Any, node: Node, least_rows: int = 0) -> Any:
    """Work out a node that has few columns."""
    note_read(call, node, like)
    device = call.head.torch_device
    results = tree_map_only(
        Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=device), like
    )
    outputs = tensors_in(results)
    beside = sum(output.nbytes for output in outputs)
    for rows, block in begin_pass(call.head, node, least_rows, beside):
        for output, part in zip(outputs, tensors_in(block), strict=True):
            output.view(node.rows, -1)[rows] = part.reshape(len(part), -1)
    return results
