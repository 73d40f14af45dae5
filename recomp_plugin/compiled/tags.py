"""Tell the compiler what to replay in a layer, through selective checkpoint tags.

The checkpoint here never runs Python twice. Dynamo traces the layer once, and the partitioner
copies the tagged operators into the backward graph. Where either is missing, the layer is run as
it is, or recorded on a tape.
"""

from __future__ import annotations

import math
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

from recomp_plugin._torch import compiler
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import under_fake_tensors, under_functorch
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.compiled.levels import LEVELS, NONE, level_replays
from recomp_plugin.devices import likely_device
from recomp_plugin.engines.executor import LayerCall
from recomp_plugin.planning.program import DROP_ALL, Action
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.planning.trace import Kind
from recomp_plugin.tape.operators import Operator, operator
from recomp_plugin.tape.recorder import Recorder
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import LayerRecord

# Part of the key of the compiler's caches on disk. Raise it whenever ``_Policy`` changes.
_POLICY_VERSION = 1
_BATCHED_MATMULS = ("bmm", "baddbmm")
# In a functional graph, these repeat exactly though the tape has no need to know them.
_FUNCTIONAL = ("_native_batch_norm_legit_functional", "empty", "empty_like", "lift_fresh_copy")


class Counts:
    """Of layers that dynamo traced, and of calls in which it could not tag one."""

    traced = untagged = 0


class CompiledExecutor:
    """A compiled layer has its plan in its graph, so nothing is left to do around it."""

    def run_layer(self, call: LayerCall, tape: Tape, result: StepResult) -> Any:
        return call.forward(*call.args, **call.kwargs)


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
        return compiler.call_with_side_effects(_call, forward, args, kwargs)

    return checkpoint(layer, use_reentrant=False, context_fn=_CONTEXTS[level])


never_compile(_checkpointed, callees=False)


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@compiler.constant_while_tracing
def _may_tag() -> bool:
    """Not in an export, a ``torch.func`` transform, or a checkpoint that the model has already."""
    Counts.traced += 1
    is_transformed = torch.compiler.is_exporting() or under_functorch()
    return not is_transformed and compiler.traces_outermost_graph()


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
        if level_replays(self._level, op.kind, self._in_attention(op.base, op.kind, args)):
            return CheckpointPolicy.PREFER_RECOMPUTE
        return CheckpointPolicy.MUST_SAVE if op.multiplies else CheckpointPolicy.PREFER_SAVE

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
        super().__init__(Tape(likely_device()), LayerRecord("a compiled layer"), DROP_ALL)
        self._policy = _Policy(level)

    def _record(self, op: Operator, action: Action, args: Any, kwargs: Any) -> Any:
        if self._policy(None, op.func, *args) is CheckpointPolicy.PREFER_RECOMPUTE:
            return super()._record(op, action, args, kwargs)
        if op.writes:
            self._before_operator_writes(op, args, kwargs)
        return op.call(*args, **kwargs)


@contextmanager
def _recorded(level: str) -> Iterator[None]:
    recorder, outer = _RecorderAtLevel(level), current.layer
    try:
        recorder.begin()
        yield
    finally:
        recorder.end(outer)
        recorder.tape.close()


def _contexts(level: str) -> tuple[Any, Any]:
    if not under_fake_tensors():
        # The backend has no partitioner and runs the graph as it is. Its checkpoint would draw
        # other random numbers and update buffers twice, so the tape takes the saved tensors.
        return _recorded(level), nullcontext()
    return create_selective_checkpoint_contexts(_Policy(level), allow_cache_entry_mutation=True)


_CONTEXTS = {level: partial(_contexts, level) for level in LEVELS}
for _level, _context in _CONTEXTS.items():
    vars(_context)["cache_hash"] = f"{__name__} {_POLICY_VERSION} {_level}"
