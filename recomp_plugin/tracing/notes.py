"""Enter operator calls and writes in the ledger, inside layers and outside them."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.tensors import Deferred, base_of, is_weight, tensors_in
from recomp_plugin.devices import Work
from recomp_plugin.devices.meter import Meter
from recomp_plugin.planning.trace import NEVER, Origin
from recomp_plugin.tape.operators import Operator, call_of, operator
from recomp_plugin.tape.storage import address_of, is_plain, storage_of
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Recipe
from recomp_plugin.tracing.ledger import Entry, Ledger
from recomp_plugin.tracing.nodes import NodeWatch
from recomp_plugin.tracing.repeats import Repeats
from recomp_plugin.tracing.scratch import Scratch
from recomp_plugin.tracing.timings import Timings


class Notes:
    def __init__(self, tape: Tape, ledger: Ledger, nodes: NodeWatch, meter: Meter | None) -> None:
        """With no ``meter``, the step is on fake tensors."""
        self.tape = tape
        self.ledger = ledger
        self.trace = ledger.trace
        self.is_real = meter is not None
        # Whether the code that is running has its writes watched in planned steps too.
        self.is_guarded = False
        self.repeats = Repeats(tape)
        # The recorder of the layer that is running.
        self.layer: Any = None
        self.timings = Timings()
        # The timing key of each recipe, by its order.
        self.recipe_keys: dict[int, Hashable] = {}
        # How long the last call took, without the notes on it.
        self.call_seconds = 0.0
        self.nodes = nodes
        self._meter = None if meter is None or meter.is_blind else meter
        self.is_counted = self._meter is not None
        # The most that activations have been since the trace's last reading.
        self._peak = 0
        self._collective: int | None = None

    def needs_python(self, reason: str) -> None:
        """The running layer has done something that the native engine would see differently."""
        if self.layer is not None and not self.nodes.active:
            call = self.trace.calls[-1]
            call.python_only = call.python_only or reason

    def entries(self, tensors: list[Tensor]) -> list[Entry]:
        return [entry for entry in map(self.entry, tensors) if entry is not None]

    def entry(self, tensor: Tensor, is_own: bool = False) -> Entry | None:
        """A tensor that no operator made is older than the step, unless its node or the caller,
        with ``is_own``, says that code behind the dispatcher has just made it."""
        ledger = self.ledger
        if ledger.find(tensor) is None and not is_weight(tensor):
            node = base_of(
                tensor
            ).grad_fn  # A view would work its own out again, which may fail here.
            if is_own or (node is not None and self.nodes.is_of_this_step(node)):
                return ledger.entry(tensor, Origin.STEP, ledger.before_next)
        return ledger.entry(tensor, Origin.INPUT)

    def read_allocator(self) -> int:
        """Enter a reading in the trace, and return the activations."""
        if self._meter is None:
            return 0
        level = self._read(self._meter)
        self.trace.readings.append((self.ledger.time, level, self._peak))
        self._peak = 0
        return level

    def _read(self, meter: Meter) -> int:
        level = meter.read()
        self._peak = max(self._peak, meter.recent_peak)
        return level

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Fingerprints and trials take memory that planned steps will not."""
        if self._meter is not None:
            self._read(self._meter)
        yield
        self.forget_peak()

    def forget_peak(self) -> None:
        """Since the last reading there has been nothing but the tracer's own work."""
        if self._meter is not None:
            self._meter.read()

    def measure(self, func: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> tuple[Any, int]:
        """A call's result, and the bytes that it allocated and freed again."""
        meter = self._meter
        if meter is None and operator(func).is_function and self.layer is None:
            scratch = Scratch(self.tape.device)
            return scratch.run(func, args, kwargs), scratch.peak - scratch.level
        if meter is None:
            result = run()
            is_dense = all(map(is_plain, tensors_in((args, result))))
            return result, self.tape.device.temporary_bytes(func, args, result) if is_dense else 0
        self._read(meter)
        if meter.device.marks_trials() and func.name().startswith("aten::convolution"):
            # cuDNN's search takes what is free, and backs off when memory is short.
            try:
                meter.skips_peaks = True
                result = run()
                meter.read()
            finally:
                meter.skips_peaks = False
            return result, sum(tensor.nbytes for tensor in tensors_in((args, kwargs, result)))
        result = run()
        # A data loader's thread, or a collective's, lets go of its tensors when it pleases.
        level = self._read(meter) + meter.counter.freed_by_others()
        return result, max(0, meter.recent_peak - level) + meter.counter.doubt

    def write(self, tensor: Tensor, pin: str = "") -> None:
        """``tensor`` is about to be written by something that no recorder is watching."""
        tape, storage = self.tape, storage_of(tensor)
        if storage is None:
            return
        (entry,) = self.entries([tensor])
        if self.layer is None:
            if tape.regathers_weights and entry.buffer.origin is Origin.STATIC:
                return
            anchors = () if self.is_guarded else tape.anchors.get(id(storage), ())
            if any(anchor() for anchor in anchors):
                readers = self.trace.versions[entry.version].readers - {-1}
                tape.hazards.overwritten.update(self.trace.calls[i].key[0] for i in readers)
        tape.before_write(storage)
        self.ledger.overwrite(entry, pin)

    def outputs(self, inputs: list[Tensor], outputs: list[Tensor], born: float) -> None:
        ledger = self.ledger
        for tensor in outputs:
            if not self.nodes.active:
                if (entry := ledger.entry(tensor, Origin.STEP, born)) is not None:
                    ledger.watch(tensor, entry)
            # In backward an old storage need not be in the ledger: it may have been rebuilt.
            elif ledger.find(tensor) or address_of(tensor) not in map(address_of, inputs):
                ledger.gradient(tensor, born)

    def call(
        self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor], run: Callable[[], Any]
    ) -> tuple[Any, list[int]]:
        """Run an operator and enter its outputs and FLOPs. Return its result and its workspace."""
        ledger, device = self.ledger, self.tape.device

        def timed() -> Any:
            start = time.perf_counter()
            result = run()
            self.call_seconds = time.perf_counter() - start
            return result

        result, workspace = self.measure(op.func, args, kwargs, timed)
        outputs, now = tensors_in(result), ledger.tick()
        dense = all(map(is_plain, (*inputs, *outputs)))
        self.outputs(inputs, outputs, now)
        self.read_allocator()
        if op.collective:
            self.end_collective(now)
            size = sum(tensor.nbytes for tensor in outputs)
            self._collective = ledger.allocate(size, Origin.STEP, now, NEVER)
        counts = dense or all(isinstance(t, Deferred) or is_plain(t) for t in (*inputs, *outputs))
        cost, flops = len(self.trace.flops), op.flops(args, inputs, outputs) if counts else 0.0
        self.trace.flops.append(flops)
        if self.is_real and device.is_asynchronous:
            self.timings.note_call(cost, None, op, inputs + outputs, flops)
        if op.is_function and (again := call_of(args[1]).repeated_flops):
            self._note_tiles(again, inputs[0].dtype)
        return result, [ledger.allocate(workspace, Origin.STEP, now, now + 0.25)] if dense else []

    def _note_tiles(self, flops: float, dtype: torch.dtype) -> None:
        trace, cost = self.trace, len(self.trace.flops)
        trace.flops.append(flops)
        trace.extra_costs.append(cost)
        trace.tile_costs.append(cost)
        self.timings.note_work(cost, Work(0, flops, dtype, 0.0))

    def note_side_stream(self, tensors: list[Tensor]) -> None:
        self.tape.note_side_stream(tensors)
        for entry in filter(None, map(self.ledger.find, tensors)):
            entry.buffer.on_side_stream = True
            self.tape.hazards.has_side_streams |= self.layer is None

    def end_collective(self, now: float) -> None:
        """The backend's thread lets go of a result when it pleases, at worst at the next call."""
        if self._collective is not None:
            self.trace.buffers[self._collective].died = now

    def timed_replay(self, recipe: Recipe, overwrite: bool) -> Any:
        start = time.perf_counter()
        results = recipe.run(overwrite)
        self.timings.note_time(self.recipe_keys.get(recipe.order), time.perf_counter() - start)
        return results
