"""Rules for operators that reduce: along each row, across two sets of logits, or over many rows.

The order in which a kernel adds up many rows is its own. So such a sum only has plain training's
bits if the kernel is given all of its terms, and those are written over resident logits, which are
then made again. Logits that are never made are added up a block at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin._torch.tensors import Deferred, tensors_in
from recomp_plugin.loss_head.call import (
    Call,
    collect,
    deferred,
    is_exact_in_blocks,
    layout_in_cell,
    note_read,
    rows_of,
    view_of,
)
from recomp_plugin.loss_head.cell import begin_pass
from recomp_plugin.loss_head.projection import Projection
from recomp_plugin.loss_head.rows import Map, Node, Pass, Stored, View
from recomp_plugin.planning.placement import DEFERRED, PLAIN, RESIDENT, LossHead
from recomp_plugin.tape.storage import blank_layout

# The result of these does not depend on the order in which they meet the elements.
UNORDERED = "max", "min", "amax", "amin", "any", "all", "_is_all_true", "_is_any_true"
ADDING = "sum", "mean", "logsumexp"


def reduction(call: Call, like: Any, scratch: int) -> Any:
    source, *rest = call.args
    if not isinstance(source, Deferred) or tensors_in(rest):
        return None
    base, view = call.op.base, view_of(source)
    # With no dimensions, these two reduce nothing.
    if view is None or (base in ("any", "all") and rest[:1] == [[]]):
        return None
    dims, last = _dims(rest[0] if rest else None, source), source.dim() - 1
    # A kernel may add up the rows of a view with gaps in another order.
    is_gapped = base in ("sum", "mean") and not source.is_contiguous()
    if rest and dims == [last] and not is_gapped:
        dim = [1] if isinstance(rest[0], list | tuple) else 1
        result = _along_rows(call, like, scratch, [view, dim, *rest[1:]])
        if result is not None:
            return result
    is_pair = len(dims) == 1 and dims != [last] and source.shape[dims[0]] == 2 < view.rows
    if base in ADDING and is_pair:
        return _across_pair(call, like, scratch, dims[0])
    if base in UNORDERED and len(dims) == source.dim() and isinstance(like, Tensor):
        return _unordered(call, like, view)
    if base in ("sum", "mean") and (last in dims or dims == list(range(last))):
        return _total(call, like, view, dims)
    return None


def _dims(given: Any, source: Tensor) -> list[int]:
    dims = [given] if isinstance(given, int) else given or range(source.dim())
    return sorted(dim % source.dim() for dim in dims)


def top_k(call: Call, like: Any, scratch: int) -> Any:
    source, count, *rest = call.args
    if not isinstance(source, Deferred) or (rest and _dims(rest[0], source) != [source.dim() - 1]):
        return None
    # The order of unsorted results is whatever the kernel finds for that many rows.
    if rest[2:] == [False]:
        return None
    return _along_rows(call, like, scratch, [view_of(source), count, 1, *rest[1:]])


def _along_rows(call: Call, like: Any, scratch: int, operands: list[Any]) -> Any:
    source, device, adds = call.args[0], call.head.device, call.op.base in ADDING
    scratch += _widened_bytes(call, like)
    func, by_address = partial(call.op.func, **call.kwargs), adds and device.sums_by_address
    node = Map(tensors_in(like)[0], rows_of(source), func, operands, scratch, by_address)
    least = adds * device.least_summed_rows
    return collect(call, like, node, least) if is_exact_in_blocks(call, node, least) else None


def _widened_bytes(call: Call, like: Any) -> int:
    """A CPU's kernel casts all of its terms first, and takes a mean in single precision."""
    source = call.args[0]
    if call.op.base not in ("sum", "mean") or call.head.device.is_asynchronous:
        return 0
    dtype = torch.promote_types(like.dtype, torch.float32) if call.op.base == "mean" else like.dtype
    return int(source.numel() * dtype.itemsize * (dtype is not source.dtype))


def _across_pair(call: Call, like: Tensor, scratch: int, dim: int) -> Any:
    """Such as the mixture in Jensen-Shannon. Two terms have the same sum in either order."""
    source = call.args[0]
    with no_dispatch_modes():
        halves = layout_in_cell(source).unbind(dim)
    views = [view_of(source, half) for half in halves]
    if None in views:
        return None
    func = partial(call.op.func, **call.kwargs)

    def across(*blocks: Tensor) -> Any:
        return func(torch.stack(blocks), [0])

    node = Map(like, rows_of(like), across, views, scratch + source.nbytes)
    return deferred(call, like, node) if is_exact_in_blocks(call, node) else None


def _unordered(call: Call, like: Tensor, view: View) -> Any:
    if call.has_graph and call.op.base not in ("max", "min", "amax", "amin"):
        return None
    name = call.op.base.removeprefix("_is_").removesuffix("_true")
    along = getattr(torch, f"a{name}" if name in ("max", "min") else name)
    column = blank_layout((view.rows, 1), like.dtype)
    found = collect(call, column, Map(column, view.rows, along, [view, 1], 0))
    return call.op.func(found.view(*call.args[0].shape[:-1], 1), *call.args[1:], **call.kwargs)


def _total(call: Call, like: Tensor, view: View, dims: list[int]) -> Any:
    """A sum or a mean over many rows."""
    head, node, widened = call.head, view.node, _widened_bytes(call, like)
    if not node.dtype.is_floating_point:  # A count is the same in any order.
        return _in_blocks(call, like, view, dims)() if _counts(like) else None
    if like.is_complex():
        return None
    note_read(call, node, like)
    head.notes.passing(widened, PLAIN)
    if isinstance(node, Stored) or (isinstance(node, Projection) and node.is_lent):
        head.notes.passing(widened, DEFERRED)
        return _on_memory(call, call.args[0].cell.read())
    walk, spare, workspace = Pass(node), None, widened
    if not isinstance(node, Projection):
        spare = _overwritable(node, walk)
        workspace = max(widened, walk.workspace(True, is_written=False))
        workspace += node.rows * node.row_bytes * (spare is None)
        if spare is None and head.is_open and (tell := head.on_read()):
            tell()
    add_up_blocks = _in_blocks(call, like, view, dims)
    head.make_room(workspace)
    head.notes.passing(workspace, RESIDENT)
    try:
        if head.way is LossHead.NEVER_MADE:
            return add_up_blocks()
        return _on_memory(call, _terms(call, node, walk, spare))
    finally:
        if spare is not None:
            spare.make_again()


def _counts(like: Tensor) -> bool:
    return not (like.is_floating_point() or like.is_complex())


def _overwritable(node: Node, walk: Pass) -> Projection | None:
    """Of the logits that the rows of ``node`` can be written over, the cheapest to make again."""
    found = [
        source
        for source in node.sources
        if isinstance(source, Projection) and not source.is_lent
        if node.rows <= source.rows and node.row_bytes <= source.row_bytes
        if walk.can_overwrite(source) and source.can_be_remade()
    ]
    return min(found, key=lambda source: source.factor_bytes, default=None)


def _terms(call: Call, node: Node, walk: Pass, spare: Projection | None) -> Tensor:
    if isinstance(node, Projection):
        assert node.data is not None
        return node.data
    if spare is None:
        terms = torch.empty(
            node.rows, node.columns, dtype=node.dtype, device=call.head.torch_device
        )
    else:
        assert spare.data is not None
        memory = spare.data.view(-1).view(torch.uint8)[: node.rows * node.row_bytes]
        terms = memory.view(node.dtype).view(node.rows, node.columns)
    for rows, block in walk:
        terms[rows] = block
        del block
    return terms


def _on_memory(call: Call, memory: Tensor) -> Any:
    source, *rest = call.args
    terms = memory.as_strided(source.shape, source.stride(), source.storage_offset())
    return call.op.func(terms, *rest, **call.kwargs)


def _in_blocks(call: Call, like: Tensor, view: View, dims: list[int]) -> Callable[[], Tensor]:
    """Begin a pass, which a trace is told of under every way, and return what runs it."""
    source, is_along = call.args[0], call.args[0].dim() - 1 in dims
    wide = like.dtype if _counts(like) else torch.promote_types(like.dtype, torch.float32)
    add = partial(torch.sum, dim=int(is_along), dtype=wide)
    scratch = source.numel() * wide.itemsize * (wide is not source.dtype)
    sums = blank_layout((view.rows, 1), wide)
    walk = begin_pass(call.head, Map(sums, view.rows, add, [view], scratch), beside=sums.nbytes)

    def run() -> Tensor:
        parts = (part for _, part in walk)
        if is_along:
            total = torch.cat(list(parts)).view(*source.shape[:-1], 1).sum(dims, dtype=wide)
        else:
            total = reduce(Tensor.add_, parts)
        if call.op.base == "mean":
            total /= source.numel() // like.numel()
        return total.to(like.dtype).view(like.shape)

    return run
