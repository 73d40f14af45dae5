"""Cross-entropy whose backward takes a block of rows at a time.

Plain backward holds three tensors of the logits' size: the log-probabilities and two gradients.
Both gradient kernels work row by row, so running them on blocks, and writing each result over the
log-probabilities it came from, gives the same bits from one such tensor and recomputes nothing.
Label smoothing, soft targets and more than two dimensions are left to torch.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from recomp_plugin.tape.internals import C, Interposer, unrecorded
from recomp_plugin.tape.storage import has_own_dispatch, is_plain

aten = torch.ops.aten

_BLOCKS = 32
# Keeps every block at the alignment that its rows have in the whole, for any vocabulary.
_ROW_MULTIPLE = 16


class Head(Protocol):
    def take_in_blocks(self, logits: Tensor) -> bool: ...


class _Current(threading.local):
    head: Head | None = None


current = _Current()


def block_rows(rows: int) -> int:
    return -(-rows // (_BLOCKS * _ROW_MULTIPLE)) * _ROW_MULTIPLE


class BlockedCrossEntropy(torch.autograd.Function):
    """Returns the log-probabilities too, so that a second derivative can flow through them."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore: int
    ) -> tuple[Tensor, Tensor]:
        log_p = aten._log_softmax(logits, 1, False)
        loss, total = aten.nll_loss_forward(log_p, target, weight, reduction, ignore)
        ctx.save_for_backward(log_p, target, weight, total)
        ctx.reduction, ctx.ignore = reduction, ignore
        ctx.set_materialize_grads(False)
        return loss, log_p

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_log_p: Tensor | None) -> tuple[Any, ...]:
        log_p, target, weight, total = ctx.saved_tensors

        def gradient(rows: slice) -> Tensor:
            inner = grad_log_p
            if grad is not None:
                part = grad[rows] if ctx.reduction == 0 else grad
                inner = aten.nll_loss_backward(
                    part, log_p[rows], target[rows], weight, ctx.reduction, ctx.ignore, total
                )
                inner = inner if grad_log_p is None else grad_log_p + inner
            result: Tensor = aten._log_softmax_backward_data(inner, log_p[rows], 1, log_p.dtype)
            return result

        if grad is None and grad_log_p is None:
            return (None,) * 5
        if torch.is_grad_enabled() or grad_log_p is not None:
            return gradient(slice(None)), None, None, None, None
        # Hidden from the tracer, so that a trace has the same form for any number of blocks.
        read_again = C._autograd._get_current_graph_task_keep_graph()
        result = torch.empty_like(log_p) if read_again else log_p.detach()
        step = block_rows(len(log_p))
        with unrecorded():
            for start in range(0, len(log_p), step):
                rows = slice(start, start + step)
                result[rows] = gradient(rows)
        return result, None, None, None, None


def _suits(logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> bool:
    tensors = [logits, target] if weight is None else [logits, target, weight]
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
        and not C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
    )


def _cross_entropy(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def cross_entropy_loss(
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        reduction: int = 1,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        rest = target, weight, reduction, ignore_index
        head = None if torch.compiler.is_compiling() else current.head
        if head is None:
            return original(input, *rest, label_smoothing)
        if input.dtype in (torch.float16, torch.bfloat16) and _autocasts(input):
            if input.device.type != "cpu":  # There the cast comes between the two halves.
                return original(input, *rest, label_smoothing)
            input = input.float()
        if _suits(input, target, weight, label_smoothing) and head.take_in_blocks(input):
            loss: Tensor = BlockedCrossEntropy.apply(input, *rest)[0]
            return loss
        return original(input, *rest, label_smoothing)

    return cross_entropy_loss


def _autocasts(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


# ``F.cross_entropy`` looks this name up on every call, however it was imported.
WATCH = Interposer((C._nn, "cross_entropy_loss", _cross_entropy))
