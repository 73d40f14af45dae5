"""Tell the compiler what to replay in a layer, through selective checkpoint tags.

The checkpoint here never runs Python twice. Dynamo traces the layer once, and the partitioner
copies the tagged operators into the backward graph. Where either is missing, the layer is run as
it is, or recorded on a tape.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from recomp_plugin.planning.levels import LEVELS, NONE, replays
from recomp_plugin.planning.program import LEANEST
from recomp_plugin.planning.trace import Kind
from recomp_plugin.tape.internals import C, never_compile
from recomp_plugin.tape.operators import Operator, operator, tensors_in
from recomp_plugin.tape.recorder import Recorder
from recomp_plugin.tape.tape import Tape

# Part of the key of the compiler's caches on disk. Raise it whenever ``_Policy`` changes.
_POLICY_VERSION = 1
_BATCHED_MATMULS = ("bmm", "baddbmm")
# In a functional graph, these repeat exactly though the tape has no need to know them.
_FUNCTIONAL = ("_native_batch_norm_legit_functional", "empty", "empty_like", "lift_fresh_copy")


class Counts:
    """Of layers that dynamo traced, and of calls in which it could not tag one."""

    traced = untagged = 0


def run_tagged(level: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run ``forward`` from code that dynamo traces."""
    if level == NONE or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _checkpointed(level, forward, args, kwargs)


def _checkpointed(level: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        # The layer breaks the graph. An eager checkpoint would run it uncompiled, and twice.
        Counts.untagged += 1
        return forward(*args, **kwargs)
    if not _may_tag():
        return forward(*args, **kwargs)

    def layer() -> Any:
        # Dynamo applies side effects, such as a KV cache's, once: just what plain training does.
        allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        return allow(_call, forward, args, kwargs)

    return checkpoint(layer, use_reentrant=False, context_fn=_CONTEXTS[level])


never_compile(_checkpointed, callees=False)


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _may_tag() -> bool:
    """Not in an export, a ``torch.func`` transform, or a checkpoint that the model has already."""
    Counts.traced += 1
    converter = sys.modules["torch._dynamo.symbolic_convert"]
    frame = getattr(converter.tls, "current_tx", None)
    if frame is None or torch.compiler.is_exporting() or C._are_functorch_transforms_active():
        return False
    return frame.output.current_tracer.parent is None


# As ``torch.compiler.assume_constant_result`` does: dynamo calls it while tracing, and only then.
_may_tag._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Policy:
    """Tags the operators of one layer, which it is shown in order."""

    def __init__(self, level: str) -> None:
        self._level = level
        self._scores: set[tuple[int, int]] = set()

    def __call__(self, _: Any, func: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        op = operator(func)
        if op.is_view:
            return CheckpointPolicy.PREFER_RECOMPUTE
        if op.pin and op.name not in _FUNCTIONAL:
            return CheckpointPolicy.MUST_SAVE
        if replays(self._level, op.kind, self._in_attention(op.base, op.kind, args)):
            return CheckpointPolicy.PREFER_RECOMPUTE
        heavy = op.kind in (Kind.MATMUL, Kind.FUSED_ATTENTION)
        return CheckpointPolicy.MUST_SAVE if heavy else CheckpointPolicy.PREFER_SAVE

    def _in_attention(self, name: str, kind: Kind, args: Any) -> bool:
        """A batched matmul that gives more than it takes, and what works on tensors of that size.

        Tags are due before the softmax is seen, so the span is known by its sizes.
        """
        shapes = [_sizes(tensor) for tensor in tensors_in(args) if tensor.dim()]
        if name in _BATCHED_MATMULS:
            (batch, rows, depth), (_, _, columns) = shapes[-2:]
            if depth <= min(rows, columns) and (batch * rows * depth, depth) not in self._scores:
                self._scores.add((batch * rows * columns, columns))
                return True
        if kind in (Kind.MATMUL, Kind.FUSED_ATTENTION):
            return False
        return any((math.prod(shape), shape[-1]) in self._scores for shape in shapes)


def _sizes(tensor: Tensor) -> list[int]:
    """Symbolic sizes at their present values, read without making the graph depend on them."""
    return [n if isinstance(n, int) else n.node.hint or 0 for n in tensor.shape]


class _RecorderAtLevel(Recorder):
    """Drops what the partitioner would have been told to."""

    def __init__(self, level: str) -> None:
        super().__init__(Tape(), "a compiled layer", LEANEST)
        self._policy = _Policy(level)

    def _record(self, op: Operator, action: int, args: Any, kwargs: Any) -> Any:
        drops = self._policy(None, op.func, *args) is CheckpointPolicy.PREFER_RECOMPUTE
        return super()._record(op, action if drops else 0, args, kwargs)


@contextmanager
def _recorded(level: str) -> Iterator[None]:
    recorder = _RecorderAtLevel(level)
    outer = recorder.begin()
    try:
        yield
    finally:
        recorder.end(outer)
        recorder.tape.close()


def _contexts(level: str) -> tuple[Any, Any]:
    if C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE) is None:
        # The backend has no partitioner and runs the graph as it is. Its checkpoint would draw
        # other random numbers and update buffers twice, so the tape takes the saved tensors.
        return _recorded(level), nullcontext()
    return create_selective_checkpoint_contexts(_Policy(level), allow_cache_entry_mutation=True)


_CONTEXTS = {level: partial(_contexts, level) for level in LEVELS}
for _level, _context in _CONTEXTS.items():
    vars(_context)["cache_hash"] = f"{__name__} {_POLICY_VERSION} {_level}"
