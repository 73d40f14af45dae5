"""Trace and verify one call of one layer, while it is recorded.

Each value is fingerprinted when it is produced, read and saved. Invariant: one that changes with no
dispatched write is pinned there and then, and every rebuild of the step is checked against its
fingerprint.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from recomp_plugin._torch.autograd import innermost_hooks, is_last_read, next_node_number
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import unrecorded
from recomp_plugin._torch.modules import running_module
from recomp_plugin._torch.operators import schema_of
from recomp_plugin._torch.tensors import count_holders, is_weight, tensors_in
from recomp_plugin.devices import Work
from recomp_plugin.errors import ConfigError
from recomp_plugin.planning.program import CHECKPOINTED, Action, LayerProgram
from recomp_plugin.planning.trace import NEVER, Kind, Operation, Origin, Save, TracedCall
from recomp_plugin.tape.borrowed import TOO_LARGE, copied_bytes, is_worth_copying, region_of
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.placements import STORED_FORMS
from recomp_plugin.tape.placements.packed import PackedMask
from recomp_plugin.tape.pure_calls import has_drawn
from recomp_plugin.tape.rebinding import Source, source_of
from recomp_plugin.tape.recorder import (
    SHARED_GENERATOR,
    Recorder,
    Unreplayable,
    can_overwrite,
    generator_for,
)
from recomp_plugin.tape.saved import Dropped, Kept, Wrapped
from recomp_plugin.tape.storage import (
    covers_storage,
    fingerprint,
    geometry_of,
    is_plain,
    storage_of,
)
from recomp_plugin.tape.values import LayerRecord, Recipe
from recomp_plugin.tracing.ledger import Entry, Ledger
from recomp_plugin.tracing.notes import Notes
from recomp_plugin.tracing.repeats import can_try_draw

# Sharing a cast's result takes the host this part of a replay's time.
_SHARING_CALLS = 0.5
_FOREIGN = "given to a custom function or foreign kernel"


class TracedLayer(Recorder):
    """A recorder that the tracer drives, and whose saved tensors report their use."""

    def __init__(
        self, notes: Notes, call: TracedCall, program: LayerProgram, chained: bool
    ) -> None:
        super().__init__(notes.tape, LayerRecord(call.key[0]), program, chained)
        self._notes = notes
        self._ledger = notes.ledger
        self._call = call
        layer = running_module()
        self._names = (
            {id(m): name for name, m in layer.named_modules()} if layer is not None else {}
        )
        self._follows_hooks, self.uses_hooks = False, True
        # Under torch's checkpoint, its hooks, to which every save is passed on.
        self._checkpoint = innermost_hooks(True) if program is CHECKPOINTED else None
        call.was_checkpointed = self._checkpoint is not None
        # Here each call is judged alone, and this is what is held against the one that is running.
        self._kept_off_path = set()
        self._unrepeatable = ""
        self._may_have_drawn = True
        # The version that each cast has made, by all that decides its bits.
        self._casts: dict[Hashable, int] = {}
        # The running call's arguments that a recipe would copy.
        self._copied: list[Tensor] = []

    def start(self) -> None:
        self._notes.layer, self._may_have_drawn = self, True

    def stop(self) -> bool:
        self._notes.layer = None
        trace, self._call.has_functions = self._ledger.trace, self.layer.has_functions
        trace.last_layer_end = self._call.end = self._ledger.tick()
        trace.head_costs = len(trace.flops), len(trace.flops)
        return True

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = filter(None, map(self._ledger.find, tensors_in((args, kwargs))))
        self._call.arguments.update(entry.index for entry in given)
        output = super().run(forward, args, kwargs)
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(_resume, self._call, self._ledger))
        return output

    def set_function_depth(self, depth: int) -> None:
        self._may_have_drawn = True
        super().set_function_depth(depth)

    def why_pinned(self, op: Operator, args: Any, kwargs: Any) -> str:
        if op.base == "_grouped_mm" and _leaves_rows_unwritten(*args[:3]):
            return "leaves rows unwritten"
        return super().why_pinned(op, args, kwargs)

    def _recipe(self, op: Operator, args: Any, kwargs: Any, copies: int) -> Recipe:
        if self._unrepeatable:
            raise Unreplayable
        return super()._recipe(op, args, kwargs, copies)

    def trace_call(self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        try:
            self._running = op  # For the calls that try it and time it, too.
            return self._trace_call(op, args, kwargs, inputs)
        finally:
            self._running = None
            self._notes.forget_peak()

    def _trace_call(self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        notes, ledger, call = self._notes, self._ledger, self._call
        self.end_saving()
        if notes.is_real and self.tape.hazards.draws:
            notes.repeats.watch_generator(self._may_have_drawn)
        self._may_have_drawn = op.random or op.foreign or op.is_pure or self.function_depth > 0
        pin = op.pin or self.why_pinned(op, args, kwargs)
        if self.function_depth and not op.foreign:
            pin = "inside a custom autograd function"
        elif not all(map(is_plain, inputs)):
            pin = pin or "reads an unusual tensor"
            notes.needs_python("it uses sparse, nested or other unusual tensors")
        if torch.is_inference_mode_enabled():
            notes.needs_python("part of it runs in inference mode")
        if schema_of(op.func) is None:
            notes.needs_python(f"it calls {op.name}, a higher-order operator")
        written = op.written(args, kwargs) if op.writes else []
        blank = not pin and op.fills and covers_storage(args[0])
        unread = written if blank or op.batch_norm else []
        self._copied.clear()
        with notes.own_work():
            versions = [self._read(t) for t in inputs if not any(t is u for u in unread)]
            if not pin and op.draws(args):
                self.draw_length(generator_for(args, kwargs), op, args, kwargs)

        def run() -> Any:
            return self.__torch_dispatch__(op.func, (), args, kwargs)

        key = (op, *((t.dtype, *t.shape, *t.stride()) for t in inputs if not pin))
        repeats, is_tried = notes.repeats, (notes.is_real or op.is_function) and not pin
        self._unrepeatable = repeats.known_reason(op, args, key) if is_tried else ""
        result, scratch = notes.call(op, args, kwargs, inputs, run)
        if op.is_pure and notes.is_real:
            self._check_unwritten(op, inputs)
        if is_tried:
            pin = self._unrepeatable or self._try_again(op, args, kwargs, result, key)
        if pin == SHARED_GENERATOR or (pin and is_tried):
            self._keep_results(op, result, is_mask=pin == SHARED_GENERATOR)
            self.tape.hazards.unrepeatable.add(op.identity)
        if self._copied and not (pin or is_worth_copying(self._copied, result)):
            pin = TOO_LARGE
        self._copied.clear()
        if op.is_pure and not notes.is_counted:
            size, now = repeats.scratch_bytes.get(key, 0), ledger.time
            scratch.append(ledger.allocate(size, Origin.STEP, now, now + 0.25))
        for entry in notes.entries(written):
            ledger.overwrite(entry, _FOREIGN if op.foreign else "")
        outputs, cost = tensors_in(result), len(ledger.trace.flops) - 1
        if op.foreign or self.function_depth:
            name = op.identity.rpartition(".")[0] if op.foreign else self.function_name
            self._blame([*written, *outputs], name)
        if not pin:
            notes.timings.note_time(key, notes.call_seconds)
            notes.timings.note_call(cost, key, op, inputs + outputs, ledger.trace.flops[cost])
            if notes.is_real and self.tape.device.is_asynchronous:
                notes.timings.time_on_device(self.tape.device, key, op, args, kwargs)

        operation = Operation(
            op.name,
            op.kind,
            ledger.time,
            cost,
            len(call.path),
            [version for version in versions if version >= 0],
            [v for i, t in enumerate(outputs) if (v := self._produced(op, i, t, key)) >= 0],
            scratch if op.replay is op.call else [],
            pin,
            in_place=op.in_place and not blank,
            reusable=not pin and op.twin is not None and can_overwrite(args[0], result),
        )
        operation.module = self._names.get(id(running_module()), "")
        recipe = self._recipe_of(outputs)
        operation.was_dropped = recipe is not None and (op.casts or recipe.operator is not None)
        if op.casts and not pin and self.can_be_shared(op, args, kwargs, result):
            self._note_cast(operation, args[0], result)
        if self.is_on_path(op):
            call.path.append(op)
        if not self.hooks.are_innermost:
            call.has_hooks, hooks = True, innermost_hooks(True)
            call.has_checkpoint |= (
                bool(hooks) and getattr(hooks[0], "__module__", "") == checkpoint.__module__
            )
        call.operations.append(operation)
        if not pin and (op.draws(args) or (op.is_function and has_drawn(args[1]))):
            size = self.tape.device.generator_state_bytes
            operation.generator_state = ledger.allocate(size, Origin.PLAN, ledger.time, ledger.time)
        if pin in ("", SHARED_GENERATOR) and operation.outputs and is_plain(outputs[-1]):
            self._offer_stored_form(operation, op, outputs[-1])
        return result

    def _note_cast(self, operation: Operation, source: Tensor, result: Tensor) -> None:
        """One that repeats another is rebuilt from that one's result, for nothing."""
        key = self.tape.casts.round, *operation.inputs, geometry_of(source), geometry_of(result)
        first = self._casts.setdefault(key, operation.outputs[0])
        if first != operation.outputs[0]:
            operation.inputs, operation.repeats, operation.scratch = [first], True, []
            operation.cost = self._extra_cost(Work(0, 0, None, 0.0), _SHARING_CALLS)

    def _extra_cost(self, work: Work, host_calls: float) -> int:
        trace = self._ledger.trace
        cost = len(trace.flops)
        trace.flops.append(work.flops)
        trace.extra_costs.append(cost)
        trace.host_calls[cost] = host_calls
        self._notes.timings.note_work(cost, work)
        return cost

    def _check_unwritten(self, op: Operator, inputs: list[Tensor]) -> None:
        for entry, tensor in zip(map(self._ledger.find, inputs), inputs, strict=True):
            if entry and entry.digest not in (None, fingerprint(tensor.untyped_storage())):
                raise ConfigError(
                    f"{op.name} has written to one of its inputs in layer '{self.layer.name}', so "
                    "it cannot be called again. Take it out of replayable."
                )

    def _blame(self, tensors: list[Tensor], kernel: str) -> None:
        for entry in filter(None, map(self._ledger.find, tensors)):
            entry.buffer.kernel = kernel

    def keeping_identities(self, function: Any, tensors: list[Tensor]) -> Any:
        self._call.has_checkpoint |= function.__name__ == "CheckpointFunction"
        return super().keeping_identities(function, [] if self._checkpoint else tensors)

    def _try_again(self, op: Operator, args: Any, kwargs: Any, result: Any, key: Hashable) -> str:
        repeats = self._notes.repeats
        if not repeats.races(op, args, kwargs):
            return repeats.try_kernel(op, args, kwargs, result, key, self._notes.is_counted)
        recipe = self._recipe_of(tensors_in(result))
        if recipe is None or recipe.random is None:
            return ""
        if can_try_draw(op, args):
            return repeats.try_draw(op, args, kwargs, result, recipe.random[1])
        # Its replay would use the common generator, and this step has yet to show that to be safe.
        self._keep_results(op, result)
        return ""

    def _recipe_of(self, outputs: list[Tensor]) -> Recipe | None:
        storage = storage_of(outputs[-1]) if outputs else None
        value = None if storage is None else self.tape.dropped(storage)
        return None if value is None else value.recipe

    def _keep_results(self, op: Operator, result: Any, is_mask: bool = False) -> None:
        """Take back their recipe, before autograd has saved any. A mask can still go into bits."""
        outputs = tensors_in(result)
        for tensor in outputs:
            self.tape.values.pop(id(storage_of(tensor)), None)
        if is_mask and self.program.default is not None:
            self._store(op, Action(PackedMask.placement), outputs[-1])

    def _offer_stored_form(self, operation: Operation, op: Operator, tensor: Tensor) -> None:
        """Put the stored form between the operator and its last result, as a value of its own."""
        offers = ((form, form.offer(op, tensor)) for form in STORED_FORMS.values())
        form, offer = next((pair for pair in offers if pair[1] is not None), (None, None))
        if form is None or offer is None:
            return
        ledger, now, shape = self._ledger, operation.time, tuple(tensor.shape)
        stored = ledger.new_version(ledger.allocate(offer.bytes, Origin.PLAN, now, now, shape))
        scratch = ledger.allocate(offer.scratch_bytes, Origin.PLAN, NEVER, NEVER, shape)
        cost = self._extra_cost(Work(offer.bytes_moved, offer.flops, None, 0.0), offer.kernels)
        value, operation.outputs[-1] = operation.outputs[-1], stored
        self._call.operations.append(
            Operation(
                form.placement.restoring,
                Kind.ELEMENTWISE,
                now,
                cost,
                operation.position,
                [stored],
                [value],
                [scratch],
                placement=form.placement,
                module=operation.module,
                was_dropped=self._recipe_of([tensor]) is not None,
            )
        )

    def _verify(self, tensor: Tensor, is_own: bool = False) -> Entry | None:
        """Note that the layer reads ``tensor``, and pin it if it changed behind the dispatcher."""
        trace = self._ledger.trace
        entry, storage = self._notes.entry(tensor, is_own), storage_of(tensor)
        if entry is None or storage is None:
            return None
        if not is_weight(tensor):
            digest = fingerprint(storage)
            if entry.digest not in (None, digest):
                # Filling an ``empty`` tensor, as most foreign kernels do, misleads no recipe.
                self.tape.hazards.hidden_writes |= self.tape.dropped(storage) is not None
                self._notes.write(tensor, "changed with no dispatched write")
            entry.digest = digest
        entry.in_layer = True
        trace.versions[entry.version].readers.add(len(trace.calls) - 1)
        return entry

    def _read(self, tensor: Tensor) -> int:
        entry = self._verify(tensor)
        if entry is None:
            return -1
        ledger, borrowed = self._ledger, self.tape.borrowed
        if self._notes.is_real and self.can_change_unseen(tensor, tensor.untyped_storage()):
            ledger.trace.versions[entry.version].overwritten = True
        elif is_plain(tensor) and not tensor.is_inference() and borrowed.includes(tensor):
            self._copied.append(tensor)
            if (key := (borrowed.round, region_of(tensor))) not in entry.copies:
                size = copied_bytes(tensor) * (tensor.device == self.tape.device.torch_device)
                now, shape = ledger.time + 1, tuple(tensor.shape)
                copy = ledger.allocate(size, Origin.PLAN, now, now, shape)
                entry.copies[key] = ledger.new_version(copy)
            ledger.trace.versions[entry.copies[key]].readers.add(len(ledger.trace.calls) - 1)
            return entry.copies[key]
        return entry.version

    def _produced(self, op: Operator, index: int, tensor: Tensor, key: Hashable) -> int:
        storage = storage_of(tensor)
        entry = None if storage is None else self._ledger.find(tensor)
        if storage is None or entry is None:
            return -1
        entry.in_layer, entry.digest = True, fingerprint(storage)
        value = self.tape.dropped(storage)
        if value is not None and value.recipe is not None:
            value.digest = entry.digest if op.defines(index, tensor) else None
            if value.recipe.operator is not None:
                self._notes.recipe_keys.setdefault(value.recipe.order, key)
        return entry.version

    @never_compile
    def pack(self, tensor: Tensor) -> Any:
        with unrecorded():
            # What a custom function was given has been entered already.
            with self._notes.own_work():
                entry = self._verify(tensor, is_own=self.function_depth > 0)
            if self._checkpoint is None:
                packed = super().pack(tensor)
            else:
                packed = _Checkpointed(self._checkpoint[0](tensor), self._checkpoint[1])
            if self.function_depth:
                self._blame([tensor], self.function_name)
            if isinstance(packed, Kept) and entry is not None and not is_weight(tensor):
                packed.tensor = packed.tensor.detach()  # Not to count as a natural holder.
        if entry is None or isinstance(packed, Wrapped):
            return packed
        save = Save(entry.version, len(self._call.path), next_node_number())
        self._call.saves.append(save)
        return _TracedSave(packed, source_of(tensor), save, self._notes)

    @never_compile
    def note_hidden_writes(self, tensors: list[Tensor]) -> None:
        with unrecorded(), torch.no_grad():
            for tensor in tensors:
                self._notes.write(tensor, _FOREIGN)
            self._blame(tensors, self.function_name)


def _resume(call: TracedCall, ledger: Ledger, _: Any) -> None:
    if ledger.trace.end == NEVER:
        call.resumed, trace = min(call.resumed, ledger.before_next), ledger.trace
        if call is trace.calls[-1]:
            trace.head_costs = trace.head_costs[0], len(trace.flops)


def _leaves_rows_unwritten(left: Tensor, right: Tensor, ends: Tensor | None = None) -> bool:
    """Rows past the last group hold whatever was in memory, so no fingerprint would match."""
    if type(ends) is not Tensor or ends.is_meta or not len(ends) or left.dim() == right.dim():
        return False
    return int(ends[-1]) < (left.shape[0] if left.dim() == 2 else right.shape[1])


class _Checkpointed(NamedTuple):
    packed: Any
    unpack_hook: Callable[[Any], Tensor]

    def unpack(self) -> Tensor:
        with unrecorded():  # The layer may run again here, which is the plan's doing.
            return self.unpack_hook(self.packed)


class _TracedSave:
    def __init__(self, packed: Any, source: Source, save: Save, notes: Notes) -> None:
        self._source = source
        self._packed = packed
        self._save = save
        self._ledger = notes.ledger
        self._unpacked, self._in_use = notes.nodes.unpacked, notes.nodes.in_use

    def unpack(self) -> Any:
        if self._ledger.trace.end == NEVER:
            self._save.unpacked.append(self._ledger.tick())
        tensor = self._packed.unpack()
        storage = storage_of(tensor)
        if torch.is_grad_enabled() and storage is not None:
            self._unpacked.add(storage)
        caller = sys._getframe().f_back  # noqa: SLF001
        if storage is not None and not is_weight(tensor) and is_last_read(caller):
            if isinstance(self._packed, Dropped):
                self._packed.let_go()
            elif isinstance(self._packed, Kept) and tensor is self._packed.tensor:
                with unrecorded():  # The node must be a holder of its own.
                    tensor = tensor.detach()
            self._in_use.append((self._save, weakref.ref(storage), count_holders(storage) - 1))
        return tensor if self._source.rebound is None else self._source.rebound

    def __del__(self) -> None:
        if self._ledger.trace.end == NEVER:
            self._save.released = self._ledger.time + 0.5
