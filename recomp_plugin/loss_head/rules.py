"""The operators that a deferred tensor follows, and the rule for each.

A rule returns None for a call that it does not cover, and the call then gets real tensors.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import running_node
from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin._torch.tensors import Deferred, tensors_in, tree_map_only
from recomp_plugin.loss_head import elementwise, indexing, reductions
from recomp_plugin.loss_head.call import Call, layout_in_cell, view_of
from recomp_plugin.loss_head.cell import Cell
from recomp_plugin.loss_head.moved import Placed
from recomp_plugin.planning.cache import touch
from recomp_plugin.planning.placement import PLAIN
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import blank_layout, geometry_of, is_plain, layout_of

# The layouts of recent calls' results. Torch works many of them out in Python, in milliseconds.
_LAYOUTS: OrderedDict[Hashable, Any] = OrderedDict()
_MOST_LAYOUTS = 256
# Autograd's nodes that make a new tensor of their input's size, and write their gradient into it.
_WRITING_NODES = "AsStrided", "torch::autograd::CopySlices", "Index", "Gather", "Topk", "Max", "Min"

# Each takes the call, a layout of its result, and the bytes that its kernel needs for a moment.
_RULES: dict[str, Callable[[Call, Any, int], Any]] = {
    **dict.fromkeys((*elementwise.EXACT, *elementwise.BY_VECTOR), elementwise.elementwise),
    "copy": elementwise.copy,
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), elementwise.filled),
    **dict.fromkeys(("_log_softmax", "_softmax"), partial(elementwise.softmax, dim_at=1)),
    **dict.fromkeys(
        ("_log_softmax_backward_data", "_softmax_backward_data"),
        partial(elementwise.softmax, dim_at=2),
    ),
    **dict.fromkeys(
        (*reductions.ADDING, *reductions.UNORDERED, "argmax", "argmin"), reductions.reduction
    ),
    "topk": reductions.top_k,
    "gather": indexing.gather,
    **dict.fromkeys(("scatter", "scatter_add"), indexing.scatter),
    "nll_loss_forward": indexing.nll_loss,
    "nll_loss_backward": indexing.nll_loss_backward,
    **dict.fromkeys(("slice_backward", "select_backward", "stack", "cat"), indexing.joined),
}
# What these do depends on the values of a mask, so they work out their result's layout themselves.
_MASKING_RULES: dict[str, Callable[[Call], Any]] = {
    "index": indexing.index,
    "index_put": indexing.index_put,
    "masked_select": indexing.masked_select,
    "masked_scatter": indexing.masked_scatter,
}


def follow(call: Call) -> Any:
    op, device = call.op, call.head.torch_device
    if op.only_views and op.base:
        return _view(call)
    if op.base.startswith("new_"):
        return _new(call)
    if op.base not in _RULES and op.base not in _MASKING_RULES:
        return None
    if op.writes and not (op.in_place and isinstance(call.args[0], Deferred)):
        return None
    tensors = tensors_in(call.args)
    if tensors_in(call.kwargs) or not all(isinstance(t, Deferred) or is_plain(t) for t in tensors):
        return None
    if op.base in _MASKING_RULES:
        return _MASKING_RULES[op.base](call)
    if call.kwargs.get("device") not in (None, device):
        return None
    for tensor in tensors:
        is_deferred = isinstance(tensor, Deferred)
        if tensor.device != device and (is_deferred or tensor.dim()):
            return None
        if is_deferred and view_of(tensor) is None:
            return None
    options = {key: value for key, value in call.kwargs.items() if key != "device"}
    try:
        like = _layout_of_result(op, call.args, options)
    except (RuntimeError, IndexError, TypeError, ValueError):  # Torch's kernel says why.
        return None
    if not all((op.writes or t.is_contiguous()) and t.numel() for t in tensors_in(like)):
        return None
    scratch = 0
    if call.head.notes.is_tracing:
        layouts = tree_map_only(Tensor, layout_of, call.args)
        scratch = call.head.notes.expected_workspace(op.func, layouts, like)
    result = _RULES[op.base](call, like, scratch)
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


def _view(call: Call) -> Any:
    source = call.args[0]
    if not isinstance(source, Deferred):
        return None
    with no_dispatch_modes():
        like = call.op.func(layout_in_cell(source), *call.args[1:], **call.kwargs)
    if not all(t.dtype is source.dtype and is_plain(t) for t in tensors_in(like)):
        return None
    return tree_map_only(Tensor, partial(call.wrap, source.cell), like)


def _new(call: Call) -> Any:
    """``new_zeros`` and its kin read no values. The one that is to be a gradient is deferred."""
    (source, *rest), node, head = call.args, running_node(), call.head
    is_blank = call.op.base in ("new_zeros", "new_empty_strided")
    if is_blank and node is not None and node.name().startswith(_WRITING_NODES):
        with no_dispatch_modes():
            like = call.op.func(layout_of(source), *rest, dtype=call.kwargs.get("dtype"))
        # The gradient of a view that has been written starts from flat memory.
        widths = like.shape[-1:] if like.dim() > 1 else _widths(call)
        width = next((each for each in widths if like.numel() % each == 0), 0)
        if width and like.numel() and like.is_contiguous():
            zeros = Placed(blank_layout((like.numel() // width, width), like.dtype), source.device)
            return call.wrap(Cell(head, zeros, tuple(like.shape)), like)
    blank = torch.empty(0, dtype=source.dtype, device=source.device)
    return call.op.func(blank, *rest, **call.kwargs)


def _widths(call: Call) -> list[int]:
    """What a row may be in the tensor that the call's is a view of, the likeliest first."""
    source = call.args[0]
    own = source.shape[-1] if source.dim() else 1
    return [*sorted(width for width in call.head.widths if width >= own), own]
