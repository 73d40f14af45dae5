"""Watch one whole step, forward and backward, and write down its ``Trace``.

Invariant: every tensor that a dispatched operator makes is entered with its birth and its death,
and none is kept alive by being watched. ``layer`` adds what happens inside the layers.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import BackwardPass, next_node_number
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import Mode, under_fake_tensors
from recomp_plugin._torch.tensors import Deferred, has_own_dispatch, tensors_in
from recomp_plugin.devices.meter import Meter
from recomp_plugin.planning.checkpoint import pins_much
from recomp_plugin.planning.placement import STAYS, Trip
from recomp_plugin.planning.program import LayerProgram
from recomp_plugin.planning.trace import NEVER, Origin, Trace, TracedCall
from recomp_plugin.planning.unexplained import stretches
from recomp_plugin.tape.operators import Operator, operator
from recomp_plugin.tape.recorder import Recorder
from recomp_plugin.tape.storage import is_plain
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Recipe
from recomp_plugin.tracing.layer import TracedLayer
from recomp_plugin.tracing.ledger import Ledger
from recomp_plugin.tracing.nodes import NodeWatch
from recomp_plugin.tracing.notes import Notes
from recomp_plugin.tracing.signature import Signature

_SELECTS = ("index", "masked_select", "nonzero")


class Tracer(Mode):
    def __init__(self, tape: Tape, static: Container[int], meter: Meter | None = None) -> None:
        """``static`` holds the storage ids of weights and buffers. With no ``meter``, the step is
        taken to be on fake tensors."""
        self.tape = tape
        self.trace = Trace()
        self.ledger = Ledger(self.trace, tape.device, static)
        self.nodes = NodeWatch(self, self.ledger, meter, lambda: self.notes.read_allocator())
        self.notes = Notes(tape, self.ledger, self.nodes, meter)
        self._is_real = meter is not None
        self._gap: tuple[float, int] | None = None
        tape.run = self.notes.timed_replay

    @property
    def layer(self) -> TracedLayer | None:
        layer: TracedLayer | None = self.notes.layer
        return layer

    def begin_forward(self) -> None:
        """Begin a stretch of forward code. Between two stretches only the allocator is read."""
        patches.COMPOSITE_OVERRIDES.hold(self)
        self.close_gap()
        # Open-ended for now, since backward may run inside the stretch.
        self.nodes.traced.append(range(next_node_number(), sys.maxsize))
        self.start()

    def end_forward(self) -> None:
        self.stop()
        if self.nodes.traced:
            self.nodes.traced[-1] = range(self.nodes.traced[-1].start, next_node_number())
        self.nodes.gap_start = self.ledger.tick()
        self._gap = self.nodes.gap_start, self._level()

    def offer_checkpoint(self, kind: type, output: Any) -> bool:
        """The layer that has just returned ``output`` may be checkpointed. Is that its leanest?"""
        call, size = self.trace.calls[-1], self.tape.device.generator_state_bytes
        call.can_checkpoint, call.kind = True, kind.__name__
        call.random_state = self.ledger.allocate(size, Origin.PLAN, NEVER, NEVER)
        entries = filter(None, map(self.ledger.find, tensors_in(output)))
        call.needs_checkpoint = pins_much(self.trace, call, {entry.index for entry in entries})
        return call.needs_checkpoint

    def note_offload(self, data: Tensor, trip: Trip) -> None:
        """The last layer call's next largest storage, that of ``data``, is on this trip."""
        self.trace.calls[-1].offloaded += (trip,)
        if trip != STAYS and (entry := self.ledger.find(data)) is not None:
            entry.was_offloaded = True
            entry.unreferenced = min(entry.unreferenced, self.ledger.time + 0.5)

    def _level(self) -> int:
        """Activations, had nothing that the ledger knows of been freed."""
        return self.notes.read_allocator() + self.ledger.freed if self.notes.is_counted else 0

    def close_gap(self) -> None:
        if self._gap is not None:
            (born, before), self._gap = self._gap, None
            growth = max(0, self._level() - before)
            self.trace.gaps.append(self.ledger.allocate(growth, Origin.STEP, born, NEVER))

    def recorder(
        self,
        key: tuple[str, int],
        signature: Signature,
        program: LayerProgram,
        chained: bool = False,
        forward: int = 0,
    ) -> Recorder:
        return TracedLayer(self.notes, self.begin_call(key, signature, forward), program, chained)

    def begin_call(self, key: tuple[str, int], signature: Signature, forward: int) -> TracedCall:
        inputs = [self.ledger.allocate(size, Origin.PLAN, NEVER, NEVER) for size in signature.sizes]
        call = TracedCall(key, signature.form, self.ledger.tick(), inputs, forward=forward)
        call.rows = signature.rows
        call.on_side_stream = self.tape.device.stream() != self.tape.stream
        self.trace.calls.append(call)
        self.notes.read_allocator()
        return call

    @contextmanager
    def backward(self, backward: BackwardPass) -> Iterator[None]:
        self.close_gap()
        self.trace.backward_start = self.ledger.tick()
        self.trace.retains_graph = backward.keeps_graph
        if backward.keeps_graph:
            self.trace.kept_passes.add(backward.is_last)
        with self.nodes.watching(backward):
            yield
        # The step may go on. What later code saves was not made before this pass.
        self.nodes.gap_start = self.ledger.tick()

    def finish(self) -> Trace:
        trace = self.trace
        trace.end, trace.has_side_streams = self.ledger.tick(), self.tape.hazards.has_side_streams
        self.notes.end_collective(trace.end)
        self.notes.read_allocator()
        for born, died in stretches(trace) if self._is_real else ():
            trace.unexplained.append(self.ledger.allocate(0, Origin.STEP, born, died))
        trace.rest = self.ledger.allocate(
            0, Origin.STEP, trace.backward_start - 0.2, trace.backward_start - 0.1
        )
        # Growth in a gap that backward did not account for is held by the caller's variables.
        explained = self.nodes.found_late
        for index in reversed(trace.gaps):
            buffer = trace.buffers[index]
            rest, explained = buffer.size - explained, max(0, explained - buffer.size)
            buffer.size = max(0, rest) if self.nodes.found_late >= 1024 else 0
        self.close()
        # On fake tensors no kernel ran, so spans are priced in FLOPs.
        trace.seconds = [0.0] * len(trace.flops)
        if self._is_real:
            # Measuring the device may take what the step's largest tensor has given back.
            gone = (b.size for b in trace.buffers if b.origin is Origin.STEP and b.died < NEVER)
            self.notes.timings.fill(trace, self.tape.device, max(gone, default=0))
        return trace

    def close(self) -> None:
        self.stop()
        self.ledger.close()
        self.tape.run = Recipe.run
        patches.COMPOSITE_OVERRIDES.release(self)

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        notes = self.notes
        if types and any(map(self._runs_first, types)):
            notes.needs_python("it uses a tensor subclass")
            return NotImplemented
        op, kwargs = operator(func), kwargs or {}
        if op.foreign and self.layer is not None and not self.nodes.active:
            op = self.tape.hazards.kernels.facts(op)
        if self._is_real and under_fake_tensors():
            return op.call(*args, **kwargs)  # DTensor works out shapes on fake tensors.
        start, notes.call_seconds = time.perf_counter(), 0.0
        result = self._trace_call(op, args, kwargs)
        self.nodes.note_level()
        self.tape.work.recording_seconds += time.perf_counter() - start - notes.call_seconds
        return result

    def _runs_first(self, kind: type[Tensor]) -> bool:
        """Whether a subclass turns the call into others, which come back here."""
        is_head = issubclass(kind, Deferred) and (self.layer is None or self.nodes.active)
        return has_own_dispatch(kind) and not is_head

    def _trace_call(self, op: Operator, args: Any, kwargs: Any) -> Any:
        notes, ledger, in_forward = self.notes, self.ledger, not self.nodes.active
        inputs = tensors_in((args, kwargs))
        if not in_forward:
            self.nodes.note_uses()
            self.nodes.note_inputs(inputs)
        elif op.name != "lift_fresh":  # Its input is a new constant, made behind the dispatcher.
            notes.entries(inputs)
        if op.is_view:
            self.trace.views += in_forward
            if op.reshapes and in_forward:
                self.tape.before_reshape(args[0])
            result = op.call(*args, **kwargs)
            notes.outputs(inputs, tensors_in(result), ledger.time)
            return result
        if in_forward and self.layer is not None:
            result = self.layer.trace_call(op, args, kwargs, inputs)
        else:
            for entry in notes.entries(inputs) if in_forward else ():
                self.trace.versions[entry.version].readers.add(-1)
            is_written = in_forward and op.writes and not op.foreign
            for tensor in op.written(args, kwargs) if is_written else ():
                notes.write(tensor)
            result, _ = notes.call(op, args, kwargs, inputs, lambda: op.call(*args, **kwargs))
        stream = self.tape.stream if self.layer is None else self.layer.stream
        if in_forward and stream is not None and stream != self.tape.device.stream():
            notes.note_side_stream([*inputs, *tensors_in(result)])
        if op.base in _SELECTS and self._is_real and in_forward:
            self._note_selection(inputs[-1] if op.base == "nonzero" else _mask(inputs[1:]))
        return result

    def _note_selection(self, mask: Tensor | None) -> None:
        if mask is not None and is_plain(mask):
            taken = int(mask.count_nonzero())
            self.trace.selections.append((self.ledger.time, taken, mask.numel()))

    def note_unseen_result(self, result: Any) -> None:
        self.tape.hazards.notices_modes = True
        if not self.nodes.active:
            self.notes.needs_python(
                "one of its operators takes another course under a dispatch mode"
            )
            self.notes.outputs([], tensors_in(result), self.ledger.tick())


def _mask(indices: list[Tensor]) -> Tensor | None:
    return next((index for index in indices if index.dtype is torch.bool), None)
