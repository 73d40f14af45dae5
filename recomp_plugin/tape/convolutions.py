"""Make sure that cuDNN replays a convolution with the engine that it used in forward.

When an engine's workspace cannot be allocated, torch falls back on another, which may round
otherwise, and stays with that on this thread. So once the allocator has ever failed, the threads of
forward and of backward may disagree. Invariant: from then on, a convolution is only replayed if
both have given the same bits for its sizes since the last failure.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import unpatched_backward
from recomp_plugin._torch.modes import kernels_only
from recomp_plugin.devices import Device, device_for
from recomp_plugin.errors import engine_changed
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import fingerprint

FELL_BACK = "cuDNN has run short of workspace, and backward's thread uses another engine"


class EngineTrials:
    def __init__(self) -> None:
        self._differ: set[Hashable] = set()
        # Calls that the threads have agreed on since the allocator failed so many times.
        self._agree: set[Hashable] = set()
        self._failures = 0

    def agree(self, op: Operator, args: Sequence[Any]) -> bool:
        """Call before the convolution runs."""
        device = device_for(args[0].device)
        if not (failures := device.failures()):
            return True
        if failures != self._failures:
            self._agree, self._failures = set(), failures
        key = repr([(a.dtype, a.shape, a.stride()) if isinstance(a, Tensor) else a for a in args])
        if key not in self._agree and key not in self._differ:

            def digest() -> int | None:
                with kernels_only(), suppress(torch.OutOfMemoryError):
                    return fingerprint(op.call(*args).untyped_storage())
                return None

            here = digest()
            is_alike = here is not None and here == _on_backward_thread(device, digest)
            (self._agree if is_alike else self._differ).add(key)
        return key in self._agree


class FailureWatch:
    """Made as a convolution is recorded. ``engines/csrc/convolutions.h`` does the same."""

    def __init__(self, device: Device, is_transposed: bool) -> None:
        self._device, self._failures = device, device.failures()
        # A transposed one has the engine of another's gradient, which backward's thread runs.
        self._thread = None if is_transposed else threading.get_ident()

    def saw_none(self) -> bool:
        return self._device.failures() == self._failures

    def begin_replay(self) -> None:
        """Failures since forward were in calls that cannot have changed this thread's engine."""
        if self._thread not in (None, threading.get_ident()):
            self._failures = self._device.failures()

    def end_replay(self, layer: str) -> None:
        if not self.saw_none():
            raise torch.OutOfMemoryError(engine_changed(layer))


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor, call: Callable[[], None]) -> Tensor:
        ctx.call = call
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.call()
        return None, None


def _on_backward_thread(device: Device, call: Callable[[], int | None]) -> int | None:
    """A third thread makes the graph, since a thread's count of nodes orders its backward."""
    results: list[int | None] = []
    stream = device.current_stream()

    def run() -> None:
        device.make_current()
        with stream:
            leaf = torch.zeros((), device=device.torch_device, requires_grad=True)
            unpatched_backward(_InBackward.apply(leaf, lambda: results.append(call())), [leaf])

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
    return results[0]
