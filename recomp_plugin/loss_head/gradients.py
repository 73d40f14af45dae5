"""Bring a deferred gradient to its projection's backward, which is torch's own node.

Resident logits are overwritten by their gradient, and the node multiplies that as it always does.
Logits that are never made have their gradient multiplied here, a block at a time, and the node's
three questions are answered from the results. Only that changes any bits.
"""

from __future__ import annotations

import time
import weakref
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import number_of, running_node
from recomp_plugin._torch.modes import kernels_only
from recomp_plugin._torch.tensors import Deferred
from recomp_plugin.loss_head.call import covers
from recomp_plugin.loss_head.cell import Cell, begin_pass
from recomp_plugin.loss_head.notes import product_workspace
from recomp_plugin.loss_head.projection import Projection, after_node
from recomp_plugin.loss_head.rows import Node, Pass, Stored
from recomp_plugin.planning.placement import (
    DEFERRED,
    HELD_SOFTMAX,
    NEVER_MADE,
    PLAIN,
    RESIDENT,
    LossHead,
)
from recomp_plugin.tape.operators import Operator

_BIAS, _HIDDEN, _WEIGHT = "bias", "hidden", "weight"
# The softmax is taken again. FLOPs for each logit, and bytes moved.
_SOFTMAX_FLOPS, _SOFTMAX_BYTES = 5, 16


def follow_backward(output: Tensor, projection: Projection) -> None:
    """``output`` is ``projection``, or a few operators on from it."""
    node: Any = output.grad_fn
    while node is not None and number_of(node) > projection.node_number:
        node = node.next_functions[0][0]
    if node is not None and number_of(node) == projection.node_number:
        reference = weakref.ref(projection)
        node.register_prehook(lambda gradients: _before_node(reference(), gradients[0]))


def _before_node(projection: Projection | None, gradient: Any) -> None:
    if projection is None:
        return
    node, builds_graph = running_node(), torch.is_grad_enabled()
    after_node(node, projection)
    with kernels_only():
        content = gradient.cell.content if isinstance(gradient, Deferred) else None
        is_deferred = isinstance(content, Node) and not isinstance(content, Stored | Projection)
        if not (is_deferred and covers(gradient)):
            return
        cell, head, count = gradient.cell, projection.head, projection.rows * projection.columns
        head.notes.work(DEFERRED - HELD_SOFTMAX, _SOFTMAX_FLOPS * count, _SOFTMAX_BYTES * count)
        is_intact = projection.can_be_remade()
        if projection.data is not None and not is_intact:
            projection.whole()
        if builds_graph or projection.is_lent or not is_intact:
            cell.read()
            return
        children = (child for child, _ in reversed(node.next_functions))
        wanted = [
            name for name, child in zip((_WEIGHT, _HIDDEN, _BIAS), children, strict=False) if child
        ]
        start = time.perf_counter()
        _multiply_or_write(cell, projection, wanted)
        head.host_seconds += time.perf_counter() - start


def _multiply_or_write(cell: Cell, projection: Projection, wanted: list[str]) -> None:
    """A trace is told what both ways would take."""
    head, notes = projection.head, projection.head.notes
    hidden, weight = projection.factors[-2:]
    wide = torch.promote_types(weight.dtype, torch.float32)
    shapes = {_BIAS: (1, projection.columns), _HIDDEN: hidden.shape, _WEIGHT: weight.T.shape}
    cell.answers = {"node": projection.node_number}
    for name in wanted:
        size = shapes[name][0] * shapes[name][1] * weight.itemsize
        cell.answers[name] = [None, notes.hold(size, tuple(shapes[name]), NEVER_MADE)]
    # In half precision, the weight's gradient is summed in single, from a product and its cast.
    is_widened = _WEIGHT in wanted and wide is not weight.dtype
    sums = notes.hold(2 * weight.numel() * wide.itemsize * is_widened, (), NEVER_MADE)
    assert isinstance(cell.content, Node)
    walk = begin_pass(head, cell.content, is_gradient=True)
    del sums
    note = projection.take_note(walk)
    if head.way is LossHead.NEVER_MADE and projection.data is None:
        for name, result in _multiply(walk, hidden, weight, wanted, wide).items():
            cell.answers[name][0] = result
        cell.answers["note"] = note
    else:
        cell.content = Stored(projection.write_gradient(walk), note)


def _multiply(
    walk: Pass, hidden: Tensor, weight: Tensor, wanted: list[str], wide: torch.dtype
) -> dict[str, Tensor]:
    columns = weight.shape[1]
    shapes = {_BIAS: (1, columns), _WEIGHT: (columns, len(weight))}
    sums = {name: weight.new_zeros(shapes[name], dtype=wide) for name in wanted if name in shapes}
    if _HIDDEN in wanted:
        sums[_HIDDEN] = hidden.new_empty(hidden.shape)
    for rows, block in walk:
        if _HIDDEN in sums:
            torch.mm(block, weight.T, out=sums[_HIDDEN][rows])
        if _WEIGHT in sums and wide is block.dtype:
            sums[_WEIGHT].addmm_(block.T, hidden[rows])
        elif _WEIGHT in sums:
            sums[_WEIGHT].add_(block.T @ hidden[rows])
        if _BIAS in sums:
            sums[_BIAS].add_(block.sum(0))
        del block
    return {name: total.to(weight.dtype) for name, total in sums.items()}


def answer(op: Operator, args: Any) -> Tensor | None:
    """The result of an operator that a projection's backward calls on its gradient."""
    if op.base not in ("mm", "sum"):
        return None
    is_left = isinstance(args[0], Deferred)
    gradient = args[0] if is_left else args[1]
    answers, node = gradient.cell.answers, running_node()
    if node is None or answers.get("node") != number_of(node):
        return None
    is_upright = gradient.stride(1) == 1
    name = _BIAS if op.base == "sum" else _HIDDEN if is_left == is_upright else _WEIGHT
    if name not in answers:
        return None
    result = answers.pop(name)[0]
    if result is None:
        real = gradient.cell.read().as_strided(gradient.shape, gradient.stride())
        result = op.func(*(real if item is gradient else item for item in args))
    elif not is_left:
        result = result.T
    head = gradient.cell.head
    if head.notes.is_tracing and op.base == "mm":
        scratch = product_workspace(head.device, *args)
        head.notes.passing(scratch + result.nbytes, PLAIN | RESIDENT)
    return result
