"""Enter in a trace what the loss head would allocate under each of its ways.

Invariant: the entries do not depend on the way that runs, so one trace predicts them all.
"""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin._torch.operators import aten
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices import Device, Work, device_for
from recomp_plugin.planning.placement import DEFERRED, LossHead
from recomp_plugin.planning.trace import NEVER, Buffer, Origin
from recomp_plugin.tape.storage import is_plain, layout_of
from recomp_plugin.tracing.ledger import Ledger
from recomp_plugin.tracing.tracer import Tracer

Ways = frozenset[LossHead]


class _Held:
    """Its buffer is freed when it is."""

    def __init__(self, ledger: Ledger, buffer: Buffer) -> None:
        self._ledger, self._buffer = ledger, buffer

    def __del__(self) -> None:
        if self._ledger.trace.end == NEVER:
            self._buffer.died = self._ledger.time + 0.5


class LossNotes:
    """With no tracer, or once its trace is finished, nothing is entered."""

    def __init__(self, tracer: Tracer | None) -> None:
        # Logits may outlive their step, and must not keep its trace.
        self._notes = (lambda: None) if tracer is None else weakref.ref(tracer.notes)

    @property
    def _ledger(self) -> Ledger | None:
        notes = self._notes()
        return notes.ledger if notes is not None and notes.ledger.is_open else None

    @property
    def is_tracing(self) -> bool:
        return self._ledger is not None

    def own_work(self) -> AbstractContextManager[None]:
        """For a trial, whose memory later steps will not take."""
        notes = self._notes()
        return nullcontext() if notes is None or self._ledger is None else notes.own_work()

    def device_of(self, where: torch.device) -> Device:
        """A dry run may imagine another than its tensors are on."""
        own = None if self._ledger is None else self._ledger.device
        return own if own is not None and own.torch_device == where else device_for(where)

    def note_rows(self, rows: int) -> None:
        if self._ledger is not None:
            self._ledger.trace.logit_rows = max(rows, self._ledger.trace.logit_rows)

    def _allocate(self, size: int, shape: tuple[int, ...], ways: Ways, lasts: float) -> Buffer:
        ledger = self._ledger
        assert ledger is not None
        now = ledger.tick()
        buffer = ledger.trace.buffers[ledger.allocate(size, Origin.LOSS, now, now + lasts, shape)]
        buffer.loss_heads = ways
        return buffer

    def hold(self, size: int, shape: tuple[int, ...], ways: Ways) -> object:
        """Under ``ways``, so many bytes are allocated for as long as the result lives."""
        if self._ledger is None:
            return True
        return _Held(self._ledger, self._allocate(size, shape, ways, NEVER))

    def passing(self, size: int, ways: Ways) -> None:
        if self._ledger is not None:
            self._allocate(size, (), ways, 0.25)

    def adopt(self, tensor: Tensor) -> None:
        """From now on ``tensor`` is there under every way."""
        if self._ledger is not None:
            self._ledger.entry(tensor, Origin.STEP, self._ledger.tick())

    def keep_gradient(self, view: Tensor) -> None:
        """A deferred tensor holds ``view`` of an ordinary gradient."""
        if self._ledger is not None:
            self._ledger.gradient(view, self._ledger.time)

    def work(self, ways: Ways, flops: float, moved: int, dtype: torch.dtype | None = None) -> None:
        """What ``ways`` do beyond plain training. ``dtype`` is given for a matrix product."""
        notes = self._notes()
        if self._ledger is None or notes is None:
            return
        trace = self._ledger.trace
        cost = len(trace.flops)
        trace.flops.append(flops)
        trace.extra_costs.append(cost)
        trace.loss_costs[cost] = ways
        # On a CPU, a pass over blocks costs what the cache saves.
        notes.timings.note_work(cost, Work(moved, flops, dtype, 0.0), is_free_on_host=dtype is None)

    def offer(self, ways: Ways) -> None:
        if self._ledger is not None:
            self._ledger.trace.loss_heads |= ways

    def note_unfollowed(self, name: str) -> None:
        if self._ledger is not None:
            self._ledger.trace.unfollowed = self._ledger.trace.unfollowed or name

    def note_way(self, way: LossHead) -> None:
        """What the allocator has shown under another way says nothing of this one."""
        if self._ledger is not None:
            trace = self._ledger.trace
            if trace.loss_head in DEFERRED and trace.loss_head is not way:
                trace.readings.clear()
            trace.loss_head = way

    def run_plainly(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator on logits that were made for it."""
        notes = self._notes()
        if self._ledger is None or notes is None:
            return func(*args, **kwargs)
        result, size = notes.measure(func, args, kwargs, lambda: func(*args, **kwargs))
        if all(map(is_plain, tensors_in((args, kwargs, result)))):
            outputs = sum(tensor.nbytes for tensor in tensors_in(result))
            self.passing(size and size + outputs, frozenset(LossHead))
        return result

    def expected_workspace(self, func: Any, args: Any, result: Any) -> int:
        """Of a call that is not made, from its tensors' layouts."""
        if self._ledger is None:
            return 0
        with no_dispatch_modes():
            return self._ledger.device.temporary_bytes(func, args, result)


def product_workspace(device: Device, left: Tensor, right: Tensor) -> int:
    with no_dispatch_modes():
        factors = layout_of(left), layout_of(right)
        result = factors[0].new_empty(len(left), right.shape[1])
        return device.temporary_bytes(aten.mm.default, factors, result)
