"""The operators that a deferred tensor follows, and what each becomes.

An operator is listed only if it takes each row by itself, and gives an element the same bits
wherever that lies in a vector. A rule returns None for a call that it does not cover.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import current_pass, pass_keeps_graph
from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin._torch.operators import aten, find
from recomp_plugin._torch.tensors import Deferred, tensors_in, tree_map_only
from recomp_plugin.loss_head.cell import Cell, begin_pass
from recomp_plugin.loss_head.head import Head
from recomp_plugin.loss_head.rows import Map, Node, Pass, PerRow, Placed, Runs, View, block_rows
from recomp_plugin.loss_head.trials import passes_trial
from recomp_plugin.planning.cache import touch
from recomp_plugin.planning.placement import BLOCKS, DEFERRED, HELD_SOFTMAX, PLAIN
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import blank_layout, geometry_of, is_plain, layout_of

_DEEPEST = 64
# What code that has taken a piece commonly holds at once, in pieces.
_PIECES_HELD = 4
_IGNORED = -100
# The layouts of recent calls' results. Torch works many of them out in Python, in milliseconds.
_LAYOUTS: OrderedDict[Hashable, Any] = OrderedDict()
_MOST_LAYOUTS = 256


class Call(NamedTuple):
    # Makes a deferred tensor from a cell, and a tensor with the sizes and strides that it has.
    wrap: Callable[[Cell, Tensor], Tensor]
    op: Operator
    args: Any
    kwargs: Any
    # Its deferred arguments, and whether autograd records it.
    own: list[Any]
    has_graph: bool

    @property
    def head(self) -> Head:
        head: Head = self.own[0].cell.head
        return head


def follow(call: Call) -> Any:
    op = call.op
    if op.only_views and op.base:
        return _view(call)
    if op.base.startswith("new_"):  # These read no values.
        blank = torch.empty(0, dtype=call.args[0].dtype, device=call.args[0].device)
        return op.func(blank, *call.args[1:], **call.kwargs)
    rule, tensors = _RULES.get(op.base), tensors_in((call.args, call.kwargs))
    if rule is None or tensors_in(call.kwargs) or (op.writes and rule is not _pointwise):
        return None
    device = call.head.torch_device
    for tensor in tensors:
        if isinstance(tensor, Deferred):
            if view_of(tensor) is None or tensor.device != device:
                return None
        elif not is_plain(tensor) or (tensor.dim() and tensor.device != device):
            return None
    if call.kwargs.get("device") not in (None, device):
        return None
    options = {key: value for key, value in call.kwargs.items() if key != "device"}
    try:
        like = _layout_of_result(op, call.args, options)
    except (RuntimeError, IndexError, TypeError, ValueError):  # Torch's kernel says why.
        return None
    if not all(tensor.is_contiguous() and tensor.numel() for tensor in tensors_in(like)):
        return None
    scratch = 0
    if call.head.notes.is_tracing:
        layouts = tree_map_only(Tensor, layout_of, call.args)
        scratch = call.head.notes.expected_workspace(op.func, layouts, like)
    result = rule(call, like, scratch)
    if result is not None:
        call.head.notes.passing(scratch, PLAIN)
    return result


def _layout_of_result(op: Operator, args: Any, options: Any) -> Any:
    given = [geometry_of(item) if isinstance(item, Tensor) else item for item in args]
    # Tensors in a list are rare, and the default type decides what a number promotes to.
    is_flat = len(tensors_in(args)) == sum(isinstance(item, Tensor) for item in args)
    key = (op, repr((given, options)), torch.get_default_dtype()) if is_flat else None
    if key is None or key not in _LAYOUTS:
        layouts = tree_map_only(Tensor, layout_of, args)
        with no_dispatch_modes():
            _LAYOUTS[key] = op.func(*layouts, **options)
    return touch(_LAYOUTS, key, _MOST_LAYOUTS)


def _is_exact_in_blocks(call: Call, node: Map, least_rows: int = 0) -> bool:
    operands = [(t.dtype, t.shape[-1:]) for t in tensors_in(call.args)]
    kind = call.op, call.head.torch_device, node.dtype, *operands
    return passes_trial(kind, partial(node.trials, least_rows))


def view_of(tensor: Any) -> View | None:
    node = tensor.cell.content
    runs = Runs.of(tensor, node.columns) if node.depth < _DEEPEST else None
    return None if runs is None else View(node, runs)


def covers(tensor: Any) -> bool:
    """Whether it is all of its cell, row for row."""
    node, view = tensor.cell.content, view_of(tensor)
    return view is not None and view.runs == Runs([0], node.rows, slice(0, node.columns))


def _rows(tensor: Tensor) -> int:
    return tensor.numel() // tensor.shape[-1]


def _view(call: Call) -> Any:
    source = call.args[0]
    if not isinstance(source, Deferred):
        return None
    cell = call.own[0].cell
    whole = blank_layout((cell.content.rows, cell.content.columns), source.dtype)
    with no_dispatch_modes():
        layout = whole.as_strided(source.shape, source.stride(), source.storage_offset())
        like = call.op.func(layout, *call.args[1:], **call.kwargs)
    if not all(t.dtype is source.dtype and is_plain(t) for t in tensors_in(like)):
        return None
    return tree_map_only(Tensor, partial(call.wrap, cell), like)


def _deferred(call: Call, like: Tensor, node: Node) -> Tensor:
    """A small piece that is taken for a log is made at once, or it would keep all the rest."""
    is_piece = 2 * node.rows * node.columns < max(s.rows * s.columns for s in node.sources)
    is_logged = not call.has_graph and not all(source.is_constant for source in node.sources)
    if is_piece and is_logged and current_pass() == -1:
        call.head.make_room(_PIECES_HELD * like.nbytes)
        result = torch.empty(like.shape, dtype=like.dtype, device=call.head.torch_device)
        begin_pass(call.head, node, beside=result.nbytes).into(result.view(node.rows, -1))
        return result
    return call.wrap(Cell(call.head, node, tuple(like.shape), _shared_in_blocks(call, node)), like)


def _shared_in_blocks(call: Call, node: Node) -> object:
    """``blocked`` writes both of cross-entropy's gradients over its log-probabilities."""
    if call.op.base not in ("nll_loss_backward", "_log_softmax_backward_data"):
        return None
    log_p = call.args[1]
    if not (isinstance(log_p, Deferred) and log_p.cell.is_blockable) or pass_keeps_graph():
        return None
    call.head.notes.passing(min(node.rows, block_rows(node.rows)) * node.row_bytes, BLOCKS)
    return log_p.cell.notes[1]


def _operands(call: Call, like: Tensor, takes_gradients: bool) -> list[Any] | None:
    """Ordinary tensors are copied, since they may change. So they must be small, or gradients."""
    operands = []
    for item in call.args:
        if isinstance(item, Deferred):
            if item.shape != like.shape:
                return None
            item = view_of(item)
        elif isinstance(item, Tensor) and item.dim():
            spread = item.expand(like.shape)
            narrow = spread[..., :1] if spread.stride(-1) == 0 else spread
            if not any(
                step
                for size, step in zip(like.shape[:-1], spread.stride(), strict=False)
                if size > 1
            ):
                item = narrow[(0,) * (like.dim() - 1)].clone()
            elif narrow is not spread:
                item = PerRow(narrow.reshape(-1, 1).clone())
            elif takes_gradients and current_pass() != -1 and item.is_contiguous():
                item = PerRow(spread.reshape(-1, like.shape[-1]))
                call.head.notes.keep_gradient(item.tensor)
            else:
                return None
        elif isinstance(item, Tensor):
            item = item.clone()
        operands.append(item)
    return operands


def _pointwise(call: Call, like: Tensor, scratch: int) -> Any:
    op, func = call.op, call.op.func
    # With another factor, a vector is multiplied and added in one step, and its remainder in two.
    if len(call.args) > 2 and op.base in ("add", "sub", "rsub") and call.args[2] != 1:
        return None
    if call.kwargs.get("alpha", 1) != 1 or call.kwargs.get("rounding_mode") is not None:
        return None
    if op.writes:
        func = find(f"aten::{op.base}", op.identity.rpartition(".")[2])
        target = call.args[0]
        if not (op.in_place and func and isinstance(target, Deferred) and covers(target)):
            return None
        if any(t.dim() and t.dtype is not target.dtype for t in tensors_in(call.args)):
            return None
    operands = _operands(call, like, takes_gradients=op.base == "add")
    if operands is None or not like.is_floating_point():
        return None
    node = Map(like, _rows(like), partial(func, **call.kwargs), operands, scratch)
    if not _is_exact_in_blocks(call, node):
        return None
    if op.base in ("_to_copy", "clone"):
        node.call_into = Tensor.copy_
    if op.writes:
        call.args[0].cell.content = node
        return call.args[0]
    return _deferred(call, like, node)


def _is_last(dim: Any, tensor: Tensor) -> bool:
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    return dims in ([-1], [tensor.dim() - 1])


def _softmax(call: Call, like: Tensor, scratch: int, dim_at: int) -> Any:
    operands = _operands(call, like, takes_gradients=True)
    if operands is None or not _is_last(call.args[dim_at], like):
        return None
    if any(isinstance(item, Tensor) for item in operands) or any(
        isinstance(item, PerRow) and item.tensor.shape[1] != like.shape[-1] for item in operands
    ):
        return None  # These kernels do not broadcast.
    operands[dim_at] = 1
    node = Map(like, _rows(like), call.op.func, operands, scratch, call.head.device.sums_by_address)
    kernel = call.op.func.overloadpacket.out
    name = "grad_input" if call.op.base == "_softmax_backward_data" else "out"
    node.call_into = lambda target, *given: kernel(*given, **{name: target})
    if not _is_exact_in_blocks(call, node):
        return None
    if call.has_graph and current_pass() == -1:
        _offer_to_hold(call.head, node, like)
    return _deferred(call, like, node)


def _offer_to_hold(head: Head, softmax: Map, like: Tensor) -> None:
    """Holding it spares backward a second one. A traced step only notes what that would take."""
    head.has_softmax = True
    softmax.note = head.notes.hold(like.nbytes, tuple(like.shape), HELD_SOFTMAX)
    if head.notes.is_tracing:
        head.notes.passing(Pass(softmax).workspace(True, is_written=True), HELD_SOFTMAX)
    elif head.way in HELD_SOFTMAX:
        shape, walk = (softmax.rows, softmax.columns), begin_pass(head, softmax)
        softmax.held = walk.into(torch.empty(shape, dtype=like.dtype, device=head.torch_device))


def note_loss(source: Any) -> None:
    """A loss takes ``source`` in blocks, so that deferring it has been worth while."""
    head = source.cell.head
    head.notes.offer(DEFERRED if head.has_softmax else DEFERRED - HELD_SOFTMAX)
    for node in source.cell.content.sources:
        node.has_loss = True


def _collect(call: Call, like: Any, node: Node, least_rows: int = 0) -> Any:
    """Work out a node that has few columns."""
    is_constant = all(source.is_constant for source in node.sources)
    if is_constant or (call.has_graph and tensors_in(like)[0].is_floating_point()):
        note_loss(call.args[0])
    device = call.head.torch_device
    results = tree_map_only(
        Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device=device), like
    )
    outputs = tensors_in(results)
    beside = sum(output.nbytes for output in outputs)
    for rows, block in begin_pass(call.head, node, least_rows, beside):
        for output, part in zip(outputs, tensors_in(block), strict=True):
            output.view(node.rows, -1)[rows] = part.view(len(part), -1)
    return results


def _reduction(call: Call, like: Any, scratch: int) -> Any:
    source, *rest = call.args
    if not rest or isinstance(rest[0], Tensor) or not _is_last(rest[0], source):
        return None
    if call.op.base == "sum" and not source.is_contiguous():
        return None
    rest[0] = [1] if isinstance(rest[0], list | tuple) else 1
    adds = call.op.base in ("sum", "logsumexp")
    func, operands = partial(call.op.func, **call.kwargs), [view_of(source), *rest]
    by_address = adds and call.head.device.sums_by_address
    node = Map(tensors_in(like)[0], _rows(source), func, operands, scratch, by_address)
    least = adds * call.head.device.least_summed_rows
    return _collect(call, like, node, least) if _is_exact_in_blocks(call, node, least) else None


def picks_from_rows(source: Tensor, dim: Any, index: Any) -> bool:
    return (
        isinstance(index, Tensor)
        and not isinstance(index, Deferred)
        and index.dim() == source.dim() > 0
        and index.shape[:-1] == source.shape[:-1]
        and index.numel() > 0
        and _is_last(dim, source)
    )


def _gather(call: Call, like: Tensor, scratch: int) -> Any:
    source, dim, index = call.args
    if not picks_from_rows(source, dim, index):
        return None
    operands = [view_of(source), 1, PerRow(index.reshape(_rows(source), -1))]
    return _collect(call, like, Map(like, _rows(source), call.op.func, operands, scratch))


def scattered(source: Tensor, index: Tensor, gradient: Tensor) -> tuple[Tensor, Node]:
    """The gradient of a gather, and a tensor of its size and type."""
    rows, columns = _rows(source), source.shape[-1]

    def scatter(where: Tensor, what: Tensor) -> Tensor:
        return what.new_zeros(len(what), columns).scatter_add_(1, where, what)

    like = blank_layout(source.shape, gradient.dtype)
    operands = [PerRow(tensor.reshape(rows, -1).clone()) for tensor in (index, gradient)]
    return like, Map(like, rows, scatter, operands, 0)


def _nll_loss(call: Call, like: Any, scratch: int) -> Any:
    """Torch's own reduction is given each row's log-probability of its target, and no others."""
    source, target, weight, reduction, ignored = call.args
    if source.dim() != 2 or len(call.own) != 1 or source is not call.own[0]:
        return None
    held = getattr(source.cell.content, "held", None)
    if held is not None and covers(source):
        note_loss(source)
        return call.op.func(held, *call.args[1:])
    rows, columns = source.shape
    if weight is not None and rows >= columns:
        return None
    column = blank_layout((rows, 1), source.dtype)

    def pick(block: Tensor, classes: Tensor) -> Tensor:
        return aten.nll_loss_forward(block, classes, None, 0, ignored)[0].neg_()

    picked = _collect(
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


def _nll_loss_backward(call: Call, like: Tensor, scratch: int) -> Any:
    gradient, source, target, weight, reduction, ignored, total = call.args
    if source.dim() != 2 or len(call.own) != 1 or source is not call.own[0]:
        return None
    gradient = PerRow(gradient.clone()) if reduction == 0 else gradient.clone()
    weight = None if weight is None else weight.clone()
    operands = [
        gradient,
        view_of(source),
        PerRow(target.clone()),
        weight,
        reduction,
        ignored,
        total,
    ]
    return _deferred(call, like, Map(like, len(source), call.op.func, operands, scratch))


def _placed(call: Call, like: Tensor, scratch: int) -> Any:
    """The gradient of a slice, or of the parts that a tensor was split into."""
    base, (first, *rest) = call.op.base, call.args
    with no_dispatch_modes():
        if base in ("slice_backward", "select_backward"):
            take = aten.slice if base == "slice_backward" else aten.select
            sources, places = [first], [take(like, *rest[1:])]
        elif base == "stack":
            sources, places = first, list(like.unbind(*rest))
        else:
            dim = rest[0] if rest else 0
            sources, places = first, like.split([part.shape[dim] for part in first], dim)
    parts = []
    for source, place in zip(sources, places, strict=True):
        runs = Runs.of(place, like.shape[-1])
        if runs is None or not isinstance(source, Deferred) or source.dtype is not like.dtype:
            return None
        view = view_of(source)
        assert view is not None
        parts.append((view, runs))
    return _deferred(call, like, Placed(like, call.head.torch_device, parts))


_RULES: dict[str, Callable[[Call, Any, int], Any]] = {
    # A sigmoid is absent: on a CPU, the end of a row goes through another exponential.
    **dict.fromkeys(
        ("_to_copy", "clone", "add", "sub", "mul", "div", "neg", "exp", "tanh", "masked_fill"),
        _pointwise,
    ),
    **dict.fromkeys(("rsub", "tanh_backward"), _pointwise),
    **dict.fromkeys(("_log_softmax", "_softmax"), partial(_softmax, dim_at=1)),
    **dict.fromkeys(
        ("_log_softmax_backward_data", "_softmax_backward_data"), partial(_softmax, dim_at=2)
    ),
    **dict.fromkeys(("logsumexp", "sum", "argmax", "amax", "max"), _reduction),
    "gather": _gather,
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
    **dict.fromkeys(("slice_backward", "select_backward", "stack", "cat"), _placed),
}
