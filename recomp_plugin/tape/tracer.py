"""Watch one whole step, forward and backward, and write down its ``Trace``.

The tracer also verifies: it fingerprints each value of a layer when it is produced, read and
saved. A change with no dispatched write pins the value there and then, and every rebuild of the
step is checked against the fingerprint.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from recomp_plugin.planning.program import Program
from recomp_plugin.planning.trace import NEVER, Call, Kind, Operation, Origin, Save, Trace
from recomp_plugin.tape import composites, foreign, narrow
from recomp_plugin.tape.backward import Pass
from recomp_plugin.tape.internals import C, Mode, never_compile, unrecorded
from recomp_plugin.tape.kernels import Timings, Workspace
from recomp_plugin.tape.ledger import Entry, Ledger
from recomp_plugin.tape.nodes import NodeWatch
from recomp_plugin.tape.operators import Operator, is_weight, operator, tensors_in
from recomp_plugin.tape.rebinding import Source, source_of
from recomp_plugin.tape.recorder import Recorder, can_overwrite, generator_for
from recomp_plugin.tape.storage import (
    address_of,
    covers_storage,
    fingerprint,
    has_own_dispatch,
    is_plain,
    storage_of,
)
from recomp_plugin.tape.tape import Kept, Tape, Wrapped
from recomp_plugin.tape.values import Recipe

# Noting an operator and calling it again from Python, on top of its kernel.
_HOST_SECONDS = 40e-6
_WIDEN_FLOPS = 2
# Below this, growth between forward and backward is the interpreter's and not a tensor's.
_GAP_NOISE = 1 << 18
_SELECTS = ("index", "masked_select", "nonzero")
_FOREIGN = "given to a custom function or foreign kernel"


class Tracer(Mode):
    def __init__(
        self,
        tape: Tape,
        device: torch.device,
        static: Container[int],
        allocated: Callable[[], int] | None = None,
    ) -> None:
        """``allocated`` reads the allocator. Without it the step is taken to be on fake tensors."""
        self.tape = tape
        self.trace = Trace()
        self.ledger = Ledger(self.trace, device, static)
        self.layer: _TracedLayer | None = None
        self.nodes = NodeWatch(self, self.ledger)
        self._allocated = allocated
        self._timings = Timings(device if allocated else torch.device("cpu"))
        self._workspace = Workspace(device, allocated is not None)
        self._cost_keys: dict[int, Hashable] = {}
        self._recipe_keys: dict[int, Hashable] = {}
        self._gap: tuple[float, int] | None = None
        self._gaps: list[int] = []
        self._lingering: int | None = None
        tape.run = self._timed_replay
        composites.SHIELD.hold(self)

    def enter_scope(self) -> None:
        """Begin a stretch of forward code. Between two stretches only the allocator is read."""
        self._close_gap()
        # Open-ended for now, since backward may run inside the stretch.
        self.nodes.traced.append(range(C._autograd._get_sequence_nr(), sys.maxsize))
        self.start()

    def exit_scope(self) -> None:
        self.stop()
        self.nodes.traced[-1] = range(self.nodes.traced[-1].start, C._autograd._get_sequence_nr())
        self.nodes.gap_start = self.ledger.tick()
        self._gap = self.nodes.gap_start, self._unexplained()

    def _unexplained(self) -> int:
        return self._allocated() + self.ledger.freed if self._allocated else 0

    def _close_gap(self) -> None:
        if self._gap is not None:
            (born, before), self._gap = self._gap, None
            growth = max(0, self._unexplained() - before)
            self._gaps.append(self.ledger.allocate(growth, Origin.STEP, born, NEVER))

    def recorder(
        self,
        key: tuple[str, int],
        form: Hashable,
        sizes: Sequence[int],
        program: Program,
        chained: bool = False,
        forward: int = 0,
    ) -> Recorder:
        inputs = [self.ledger.allocate(size, Origin.PLAN, NEVER, NEVER) for size in sizes]
        call = Call(key, form, self.ledger.tick(), inputs, forward=forward)
        self.trace.calls.append(call)
        return _TracedLayer(self, call, program, chained)

    @contextmanager
    def backward(self, backward: Pass) -> Iterator[None]:
        self._close_gap()
        self.trace.turn = self.ledger.tick()
        self.trace.retains_graph = backward.keeps_graph
        with self.nodes.watching(backward):
            yield

    def finish(self) -> Trace:
        trace = self.trace
        trace.end = self.ledger.tick()
        if self._lingering is not None:
            trace.buffers[self._lingering].died = trace.end
        # Growth in a gap that backward did not account for is held by the caller's variables.
        explained = self.nodes.found_late
        for index in reversed(self._gaps):
            buffer = trace.buffers[index]
            rest, explained = buffer.size - explained, max(0, explained - buffer.size)
            buffer.size = rest if self.nodes.found_late >= 1024 and rest > _GAP_NOISE else 0
        self._fill_seconds()
        self.close()
        return trace

    def close(self) -> None:
        self.stop()
        self.ledger.close()
        self.tape.run = Recipe.run
        composites.SHIELD.release(self)
        self.tape.watch(False)
        foreign.unguard(self.tape)

    def _fill_seconds(self) -> None:
        trace, least = self.trace, self._timings.least()
        trace.seconds = [0.0] * len(trace.flops)
        rates = [0.0]
        for cost, key in self._cost_keys.items():
            trace.seconds[cost] = least[key] + _HOST_SECONDS
        for op in (op for call in trace.calls for op in call.operations):
            if op.name in ("mul", "add", "div_") and trace.flops[op.cost]:
                rates.append(trace.seconds[op.cost] / trace.flops[op.cost])
        # Packing and unpacking a mask are each about one elementwise pass.
        rate = statistics.median_high(rates)
        for cost in trace.extra_costs:
            trace.seconds[cost] = trace.flops[cost] * rate + 2 * _HOST_SECONDS

    def _timed_replay(self, recipe: Recipe, consume: bool) -> Any:
        start = self._timings.now()
        results = recipe.run(consume)
        self._timings.add(self._recipe_keys.get(recipe.order), start)
        return results

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented
        op, kwargs, ledger = operator(func), kwargs or {}, self.ledger
        if self._allocated and C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE):
            return op.call(*args, **kwargs)  # DTensor works out shapes on fake tensors.
        inputs = list(tensors_in((args, kwargs)))
        if self.nodes.active:
            self.nodes.note_inputs(inputs)
        elif op.name != "lift_fresh":  # Its input is a new constant, made behind the dispatcher.
            for tensor in inputs:
                ledger.entry(tensor, Origin.INPUT)
        if op.is_view:
            if op.reshapes and not self.nodes.active:
                self.tape.before_reshape(args[0])
            result = op.call(*args, **kwargs)
            self._note_outputs(inputs, list(tensors_in(result)), ledger.time)
            return result
        if self.layer is not None and not self.nodes.active:
            return self._layer_operator(self.layer, op, args, kwargs, inputs)
        if not self.nodes.active:
            for entry in self._entries(inputs):
                self.trace.versions[entry.version].readers.add(-1)
            for tensor in op.written(args, kwargs) if op.writes and not op.foreign else ():
                self.note_write(tensor)
        self._workspace.before()
        result = op.call(*args, **kwargs)
        self._note_result(op, args, kwargs, inputs, result)
        if op.base in _SELECTS and self._allocated and not self.nodes.active:
            self._note_selection(inputs[-1] if op.base == "nonzero" else _mask(inputs[1:]))
        return result

    def _note_selection(self, mask: Tensor | None) -> None:
        if mask is not None and is_plain(mask):
            taken = int(mask.count_nonzero())
            self.trace.selections.append((self.ledger.time, taken, mask.numel()))

    def _entries(self, tensors: Any) -> list[Entry]:
        entries = (self.ledger.entry(tensor, Origin.INPUT) for tensor in tensors)
        return [entry for entry in entries if entry is not None]

    def note_write(self, tensor: Tensor, pin: str = "") -> None:
        storage = storage_of(tensor)
        if storage is not None and not (
            self.tape.sharded and self.layer is None and _is_static(self, tensor)
        ):
            (entry,) = self._entries([tensor])
            if self.layer is None and any(r() for r in self.tape.anchors.get(id(storage), ())):
                readers = self.trace.versions[entry.version].readers - {-1}
                self.tape.quirks.overwritten.update(self.trace.calls[i].key[0] for i in readers)
            self.tape.before_write(storage)
            self.ledger.overwrite(entry, pin)

    def note_shielded(self, result: Any) -> None:
        if not self.nodes.active:
            self._note_outputs([], list(tensors_in(result)), self.ledger.tick())

    def _note_outputs(self, inputs: list[Tensor], outputs: list[Tensor], time: float) -> None:
        ledger = self.ledger
        for tensor in outputs:
            if not self.nodes.active:
                if (entry := ledger.entry(tensor, Origin.STEP, time)) is not None:
                    ledger.watch(tensor, entry)
            # In backward an old storage need not be in the ledger: it may have been rebuilt.
            elif ledger.find(tensor) or address_of(tensor) not in map(address_of, inputs):
                ledger.gradient(tensor, time)

    def _note_result(
        self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor], result: Any
    ) -> list[int]:
        """Enter an operator's outputs, FLOPs and workspace; return the workspace's buffers."""
        ledger, outputs = self.ledger, list(tensors_in(result))
        dense = all(map(is_plain, (*inputs, *outputs)))
        terms = self._workspace.after(op, args, kwargs, result) if dense else []
        time = ledger.tick()
        self._note_outputs(inputs, outputs, time)
        if op.collective:
            self._note_collective(sum(tensor.nbytes for tensor in outputs), time)
        self.trace.flops.append(op.flops(args, inputs, outputs) if dense else 0.0)
        return [ledger.allocate(size, Origin.STEP, time, time + 0.25) for size in terms]

    def _note_collective(self, size: int, time: float) -> None:
        """The backend's thread lets go of a result when it pleases, at worst at the next call."""
        if self._lingering is not None:
            self.trace.buffers[self._lingering].died = time
        self._lingering = self.ledger.allocate(size, Origin.STEP, time, NEVER)

    def verify(self, tensor: Tensor) -> Entry | None:
        """Note that a layer reads ``tensor``, and pin it if it changed behind the dispatcher."""
        entry, storage = self.ledger.entry(tensor, Origin.INPUT), storage_of(tensor)
        if entry is None or storage is None:
            return None
        if not is_weight(tensor):
            digest = fingerprint(storage)
            if entry.digest not in (None, digest):
                # Filling an ``empty`` tensor, as most foreign kernels do, misleads no recipe.
                self.tape.quirks.hidden_writes |= self.tape.dropped(storage) is not None
                self.note_write(tensor, "changed with no dispatched write")
            entry.digest = digest
        entry.in_layer = True
        self.trace.versions[entry.version].readers.add(len(self.trace.calls) - 1)
        return entry

    def _layer_operator(
        self, layer: _TracedLayer, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> Any:
        layer.end_saving()
        pin = op.pin or layer.why_pinned(op, args, kwargs)
        if layer.function_depth and not op.foreign:
            pin = "inside a custom autograd function"
        elif not all(map(is_plain, inputs)):
            pin = pin or "reads an unusual tensor"
        written = op.written(args, kwargs) if op.writes else []
        blank = not pin and op.fills and covers_storage(args[0])
        unread = written if blank or op.batch_norm else []
        versions = [self._read(layer, t) for t in inputs if not any(t is u for u in unread)]

        key = (op, *((t.dtype, *t.shape, *t.stride()) for t in inputs if not pin))
        self._workspace.before()
        start = self._timings.now()
        result = layer.__torch_dispatch__(op.func, (), args, kwargs)
        self._timings.add(key, start)
        for entry in self._entries(written):
            self.ledger.overwrite(entry, _FOREIGN if op.foreign else "")
        scratch = self._note_result(op, args, kwargs, inputs, result)
        cost = len(self.trace.flops) - 1
        self._cost_keys[cost] = key

        outputs = list(tensors_in(result))
        operation = Operation(
            op.name,
            op.kind,
            self.ledger.time,
            cost,
            len(layer.call.path),
            [version for version in versions if version >= 0],
            [v for i, t in enumerate(outputs) if (v := self._produced(op, i, t, key)) >= 0],
            scratch if op.replay is op.call else [],
            pin,
            in_place=op.in_place and not blank,
            reusable=not pin and op.twin is not None and can_overwrite(args[0], result),
        )
        layer.call.path.append(op)
        layer.call.has_hooks |= not layer.hooks.are_innermost
        layer.call.operations.append(operation)
        if not pin and op.draws(args):
            self._note_draw(layer, operation, op, generator_for(args, kwargs), outputs[-1])
        return result

    def _read(self, layer: _TracedLayer, tensor: Tensor) -> int:
        entry = self.verify(tensor)
        if entry is None:
            return -1
        if self._allocated and layer.can_change_unseen(tensor, tensor.untyped_storage()):
            self.trace.versions[entry.version].overwritten = True
        return entry.version

    def _produced(self, op: Operator, index: int, tensor: Tensor, key: Hashable) -> int:
        storage = storage_of(tensor)
        entry = None if storage is None else self.ledger.find(tensor)
        if storage is None or entry is None:
            return -1
        entry.in_layer, entry.digest = True, fingerprint(storage)
        value = self.tape.dropped(storage)
        if value is not None and value.recipe is not None:
            value.digest = entry.digest if op.defines(index, tensor) else None
            self._recipe_keys.setdefault(value.recipe.order, key)
        return entry.version

    def _note_draw(
        self, layer: _TracedLayer, draw: Operation, op: Operator, generator: Any, mask: Tensor
    ) -> None:
        """Price the generator's state, and offer a mask's packed form as a value of its own."""
        ledger, time = self.ledger, draw.time
        # A CPU generator's state is 5,056 bytes; a CUDA generator's lives on the host.
        size = 5056 if generator.device.type == ledger.device.type == "cpu" else 0
        draw.generator_state = ledger.allocate(size, Origin.PLAN, time, time)
        if op.draws_mask and mask.numel() and covers_storage(mask):
            size, shape = narrow.packed_bytes(mask.numel()), tuple(mask.shape)
            bits = ledger.new_version(ledger.allocate(size, Origin.PLAN, time, time, shape))
            planes = ledger.allocate(
                0 if mask.itemsize == 1 and mask.dtype is torch.bool else 8 * size,
                Origin.PLAN,
                NEVER,
                NEVER,
                shape,
            )
            self.trace.extra_costs.append(len(self.trace.flops))
            self.trace.flops.append(_WIDEN_FLOPS * mask.numel())
            cost, wide = self.trace.extra_costs[-1], draw.outputs[-1]
            draw.outputs[-1] = bits
            layer.call.operations.append(
                Operation(
                    "unpack_mask", Kind.WIDEN, time, cost, draw.position, [bits], [wide], [planes]
                )
            )


def _mask(indices: list[Tensor]) -> Tensor | None:
    return next((index for index in indices if index.dtype is torch.bool), None)


def _is_static(tracer: Tracer, tensor: Tensor) -> bool:
    entry = tracer.ledger.entry(tensor, Origin.INPUT)
    return entry is not None and entry.buffer.origin is Origin.STATIC


def _leaves_rows_unwritten(left: Tensor, right: Tensor, ends: Tensor | None = None) -> bool:
    """Rows past the last group hold whatever was in memory, so no fingerprint would match."""
    if type(ends) is not Tensor or ends.is_meta or not len(ends) or left.dim() == right.dim():
        return False
    return int(ends[-1]) < (left.shape[0] if left.dim() == 2 else right.shape[1])


class _TracedLayer(Recorder):
    """A recorder that the tracer drives, and whose saved tensors report their use."""

    def __init__(self, tracer: Tracer, call: Call, program: Program, chained: bool) -> None:
        super().__init__(tracer.tape, call.key[0], program, chained)
        self.tracer = tracer
        self.call = call
        self._follows_hooks = False

    def why_pinned(self, op: Operator, args: Any, kwargs: Any) -> str:
        if op.base == "_grouped_mm" and _leaves_rows_unwritten(*args[:3]):
            return "leaves rows unwritten"
        return super().why_pinned(op, args, kwargs)

    def start(self) -> None:
        self.tracer.layer = self

    def stop(self) -> bool:
        self.tracer.layer = None
        self.tracer.trace.head = self.tracer.ledger.tick()
        return True

    @never_compile
    def pack(self, tensor: Tensor) -> Any:
        with unrecorded():
            entry = self.tracer.verify(tensor)
            packed = super().pack(tensor)
            if isinstance(packed, Kept) and entry is not None and not is_weight(tensor):
                packed.tensor = packed.tensor.detach()  # Not to count as a natural holder.
        if entry is None or isinstance(packed, Wrapped):
            return packed
        self.call.saves.append(Save(entry.version, len(self.call.path)))
        return _TracedSave(packed, source_of(tensor), self.call.saves[-1], self.tracer.ledger)

    @never_compile
    def note_hidden_writes(self, tensors: list[Tensor]) -> None:
        with unrecorded(), torch.no_grad():
            for tensor in tensors:
                self.tracer.note_write(tensor, _FOREIGN)


class _TracedSave:
    def __init__(self, packed: Any, source: Source, save: Save, ledger: Ledger) -> None:
        self._source = source
        self._packed = packed
        self._save = save
        self._ledger = ledger

    def unpack(self) -> Any:
        if self._ledger.trace.end == NEVER:
            self._save.unpacked.append(self._ledger.tick())
        tensor = self._packed.unpack()
        return tensor if self._source.rebound is None else self._source.rebound

    def __del__(self) -> None:
        if self._ledger.trace.end == NEVER:
            self._save.released = self._ledger.time + 0.5
