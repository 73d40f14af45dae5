"""Cross-entropy whose backward takes a block of rows at a time, for logits that are not deferred.

Plain backward holds three tensors of the logits' size: the log-probabilities and two gradients.
Both gradient kernels work row by row, so running them on blocks, and writing each result over the
log-probabilities it came from, gives the same bits from one such tensor and recomputes nothing.
Label smoothing, soft targets and more than two dimensions are left to torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import innermost_hooks, pass_keeps_graph
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import under_forward_mode, under_functorch, unrecorded
from recomp_plugin._torch.operators import aten, log_softmax, log_softmax_backward
from recomp_plugin._torch.tensors import Deferred, has_own_dispatch, is_batched
from recomp_plugin.loss_head.rows import block_rows
from recomp_plugin.loss_head.trials import passes_trial
from recomp_plugin.planning.placement import BLOCKS, DEFERRED, WHOLE
from recomp_plugin.tape.storage import is_plain


class BlockedCrossEntropy(torch.autograd.Function):
    """Returns the log-probabilities too, so that a second derivative can flow through them."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore: int
    ) -> tuple[Tensor, Tensor]:
        log_p = log_softmax(logits, 1, False)
        loss, total = aten.nll_loss_forward(log_p, target, weight, reduction, ignore)
        ctx.save_for_backward(log_p, target, weight, total)
        ctx.reduction, ctx.ignore = reduction, ignore
        ctx.set_materialize_grads(False)
        # For the tracer: backward holds two gradients of the whole, or one of a block.
        rows, row_bytes = len(logits), logits.shape[1] * logits.itemsize
        ctx.loss_head_workspace = {
            WHOLE: (2 * rows * row_bytes, tuple(logits.shape)),
            DEFERRED | BLOCKS: (min(rows, block_rows(rows)) * row_bytes, ()),
        }
        return loss, log_p

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_log_p: Tensor | None) -> tuple[Any, ...]:
        log_p, target, weight, total = ctx.saved_tensors

        def gradient(rows: slice, into: Tensor | None = None) -> Tensor:
            """``into`` holds these rows of ``log_p``, and is overwritten."""
            inner = grad_log_p
            if grad is not None:
                part = grad[rows] if ctx.reduction == 0 else grad
                inner = aten.nll_loss_backward(
                    part, log_p[rows], target[rows], weight, ctx.reduction, ctx.ignore, total
                )
                inner = inner if grad_log_p is None else grad_log_p + inner
            if into is not None:
                log_softmax_backward(inner, into, 1, log_p.dtype, out=into)
            return (
                log_softmax_backward(inner, log_p[rows], 1, log_p.dtype) if into is None else into
            )

        def trial() -> Iterator[tuple[Tensor, Tensor]]:
            rows = slice(block_rows(1) * (len(log_p) > block_rows(1)), block_rows(1) + 2)
            yield gradient(slice(rows.stop))[rows], gradient(rows, log_p[rows].clone())

        if grad is None and grad_log_p is None:
            return (None,) * 5
        if torch.is_grad_enabled() or grad is None or grad_log_p is not None or is_batched(grad):
            return gradient(slice(None)), None, None, None, None
        # Hidden from the tracer, so that a trace has the same form for any number of blocks.
        with unrecorded():
            is_exact = passes_trial(("blocks", log_p.device, log_p.dtype, log_p.shape[1]), trial)
        if not is_exact:
            return gradient(slice(None)), None, None, None, None
        result = log_p.clone() if pass_keeps_graph() else log_p.detach()
        step = block_rows(len(log_p))
        with unrecorded():
            for start in range(0, len(log_p), step):
                rows = slice(start, start + step)
                gradient(rows, result[rows])
        return result, None, None, None, None


def _suits(logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> bool:
    tensors = [logits, target] if weight is None else [logits, target, weight]
    tensors = tensors[isinstance(logits, Deferred) :]
    return (
        not smoothing
        and logits.requires_grad
        and torch.is_grad_enabled()
        and all(is_plain(t) and not has_own_dispatch(type(t)) for t in tensors)
        and logits.dim() == 2
        and logits.numel() > 0
        and target.shape == logits.shape[:1]
        and target.dtype is torch.int64
        and (weight is None or (not weight.requires_grad and weight.dtype is logits.dtype))
        and not under_functorch()
        and not under_forward_mode()
        # A checkpoint around the loss runs it again in backward, and must find the same saves.
        and (current.layer is not None or innermost_hooks(False) is None)
    )


def cross_entropy(
    original: Callable[..., Tensor],
    least_bytes: float,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    rest = target, weight, reduction, ignore_index
    if input.dtype in (torch.float16, torch.bfloat16) and _autocasts(input):
        if not input.is_cpu:  # There the cast comes between the two halves.
            return original(input, *rest, label_smoothing)
        input = input.float()
    if not _suits(input, target, weight, label_smoothing):
        return original(input, *rest, label_smoothing)
    if isinstance(input, Deferred):  # A trace is told what blocks would have taken.
        head = input.cell.head
        head.notes.offer(BLOCKS)
        try:
            head.in_cross_entropy = True
            return original(input, *rest)
        finally:
            head.in_cross_entropy = False
    if input.nbytes < least_bytes:
        return original(input, *rest)
    # Torch's own makes two nodes. Their count decides the order of a backward that has been built
    # on two threads, as a gradient penalty's is on a GPU.
    loss: Tensor = BlockedCrossEntropy.apply(input.view_as(input), *rest)[0]
    return loss


def _autocasts(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
