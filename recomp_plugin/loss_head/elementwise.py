"""Rules for operators whose result is as large as their operands: elementwise ones, and softmax.

An operator is listed only if it gives an element the same bits wherever that lies in a vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import current_pass, pass_keeps_graph
from recomp_plugin._torch.tensors import Deferred, tensors_in
from recomp_plugin.loss_head.call import (
    Call,
    as_rows,
    broadcast_operands,
    covers,
    deferred,
    is_exact_in_blocks,
    is_last,
    rows_of,
    view_of,
)
from recomp_plugin.loss_head.cell import begin_pass
from recomp_plugin.loss_head.head import Head
from recomp_plugin.loss_head.moved import Placed
from recomp_plugin.loss_head.rows import Given, Map, Node, Pass, View, block_rows
from recomp_plugin.planning.placement import BLOCKS, HELD_SOFTMAX
from recomp_plugin.tape.storage import blank_layout

EXACT = """_to_copy clone add sub rsub mul div neg abs sgn reciprocal sqrt exp log log1p tanh
tanh_backward xlogy special_entr clamp clamp_min clamp_max minimum maximum relu threshold_backward
nan_to_num where masked_fill fill zero eq ne lt le gt ge isnan isinf isneginf isposinf logical_and
logical_or logical_not bitwise_and bitwise_or bitwise_not""".split()  # noqa: SIM905
# On a CPU these take the elements that do not fill a vector by another formula.
BY_VECTOR = "logaddexp", "lerp", "sigmoid", "sigmoid_backward", "pow"
# The most bytes that a CPU's kernel takes in one turn of its loop.
_VECTOR_BYTES = 128


def elementwise(call: Call, like: Tensor, scratch: int) -> Any:
    if like.is_complex() or not like.dim() or call.kwargs.get("rounding_mode") is not None:
        return None
    if _goes_by_vector(call) and not _fills_vectors(call.head, like):
        return None
    return apply(call, like, scratch, partial(call.op.func, **call.kwargs), call.args)


def _goes_by_vector(call: Call) -> bool:
    base, args = call.op.base, call.args
    if base in ("add", "sub", "rsub"):  # With a factor, a vector is multiplied and added at once.
        return bool(call.kwargs.get("alpha", args[2] if len(args) > 2 else 1) != 1)
    is_square = base == "pow" and not isinstance(args[1], Tensor) and args[1] in (1, 2)
    return base in BY_VECTOR and not is_square


def _fills_vectors(head: Head, like: Tensor) -> bool:
    """Whether any number of rows is a whole number of vectors, for each thread that shares them."""
    threads = 1 if head.device.is_asynchronous else torch.get_num_threads()
    return like.shape[-1] * like.itemsize % (_VECTOR_BYTES * math.lcm(*range(1, threads + 1))) == 0


def apply(call: Call, like: Tensor, scratch: int, func: Callable[..., Any], args: Any) -> Any:
    """The call's result is ``func(*args)``, which is elementwise, and in place if the call is."""
    operands = broadcast_operands(call, args, like.shape)
    if operands is None:
        return None
    func = partial(on_copy, func) if call.op.writes else func
    node = Map(like, rows_of(like), func, operands, scratch)
    if not is_exact_in_blocks(call, node):
        return None
    if call.op.base in ("_to_copy", "clone"):
        node.call_into = Tensor.copy_
    return written(call, node) if call.op.writes else deferred(call, like, node)


def on_copy(func: Callable[..., Any], block: Tensor, *rest: Any) -> Any:
    return func(block.clone(memory_format=torch.contiguous_format), *rest)


def written(call: Call, node: Node) -> Any:
    """From now on the call's first argument, which may be a view, has the rows of ``node``."""
    target, others = call.args[0], tensors_in(call.args[1:])
    view = view_of(target)
    if view is None or not view.runs.are_rising:
        return None
    # What torch makes of an operand that overlaps the target is for torch to say.
    if any(getattr(t, "cell", None) is target.cell and view_of(t) != view for t in others):
        return None
    if not covers(target):
        old = view.node
        under = None if isinstance(old, Placed) and old.is_zero else old
        matrix = blank_layout((old.rows, old.columns), old.dtype)
        node = Placed(matrix, call.head.torch_device, [(View.whole(node), view.runs)], under)
    target.cell.content = node
    return target


def copy(call: Call, like: Tensor, scratch: int) -> Any:
    source = call.args[1]
    if not (call.op.writes and isinstance(source, Tensor)):
        return None
    if source.is_complex() or source.device != call.head.torch_device:
        return None
    view = as_rows(call, source, like.shape) if source.dim() <= like.dim() else None
    if view is None or view.columns != like.shape[-1]:
        return None
    return written(call, copy_of(view, like))


def copy_of(view: View, like: Tensor) -> Map:
    cast = partial(Tensor.to, dtype=like.dtype, copy=True, memory_format=torch.contiguous_format)
    node = Map(like, view.rows, cast, [view], 0)
    node.call_into = Tensor.copy_
    return node


def filled(call: Call, like: Tensor, scratch: int) -> Any:
    """``zeros_like`` and its kin, which read no values."""
    source, device = call.args[0], call.head.torch_device
    if not isinstance(source, Deferred):
        return None
    if call.op.base == "zeros_like":
        return deferred(call, like, Placed(like, device))
    one = torch.empty(1, 1, dtype=source.dtype, device=device)
    value = call.op.func(one, *call.args[1:], **call.kwargs).expand(rows_of(like), like.shape[-1])
    return deferred(call, like, copy_of(View.whole(Given(value)), like))


def softmax(call: Call, like: Tensor, scratch: int, dim_at: int) -> Any:
    tensors, (dim, *rest) = call.args[:dim_at], call.args[dim_at:]
    if not is_last(dim, like) or any(tensor.shape != like.shape for tensor in tensors):
        return None
    views = [as_rows(call, tensor, like.shape) for tensor in tensors]
    if None in views:
        return None
    by_address = call.head.device.sums_by_address
    node = Map(like, rows_of(like), call.op.func, [*views, 1, *rest], scratch, by_address)
    kernel = call.op.func.overloadpacket.out
    name = "grad_input" if call.op.base == "_softmax_backward_data" else "out"
    node.call_into = lambda target, *given: kernel(*given, **{name: target})
    if not is_exact_in_blocks(call, node):
        return None
    if call.has_graph and call.head.is_open and current_pass() == -1:
        _offer_to_hold(call.head, node, like)
    is_blocked = call.op.base == "_log_softmax_backward_data"
    return deferred(call, like, node, shared_in_blocks(call, node) if is_blocked else None)


def shared_in_blocks(call: Call, node: Node) -> object:
    """``blocked`` writes both of cross-entropy's gradients over its log-probabilities."""
    log_p = call.args[1]
    if not (isinstance(log_p, Deferred) and log_p.cell.is_blockable) or pass_keeps_graph():
        return None
    call.head.notes.passing(min(node.rows, block_rows(node.rows)) * node.row_bytes, BLOCKS)
    return log_p.cell.notes[1]


def _offer_to_hold(head: Head, softmax: Map, like: Tensor) -> None:
    """Holding it spares backward a second one. A traced step only notes what that would take."""
    head.has_softmax = True
    softmax.note = head.notes.hold(like.nbytes, tuple(like.shape), HELD_SOFTMAX)
    if head.notes.is_tracing:
        head.notes.passing(Pass(softmax).workspace(True, is_written=True), HELD_SOFTMAX)
    elif head.way in HELD_SOFTMAX:
        shape, walk = (softmax.rows, softmax.columns), begin_pass(head, softmax)
        softmax.held = walk.into(torch.empty(shape, dtype=like.dtype, device=head.torch_device))
