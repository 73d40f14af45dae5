"""Run one call of a compiled graph, and in a traced step enter all of its variants in the trace.

No operator within it can be watched. The graph itself says what each variant keeps. The peak of a
pass is modelled, and measured for every variant that has run.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from recomp_plugin._torch.autograd import next_node_number
from recomp_plugin._torch.modes import no_dispatch_modes, unrecorded
from recomp_plugin._torch.tensors import is_weight, local, tensors_in
from recomp_plugin.compiled.compiler import FLOPS_PER_BYTE
from recomp_plugin.compiled.dataflow import Phase
from recomp_plugin.compiled.sized import Sized
from recomp_plugin.compiled.variants import Picks, Variant
from recomp_plugin.devices import Work
from recomp_plugin.engines.executor import LayerCall
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.planning.trace import (
    NEVER,
    PREFERRED,
    Kind,
    Operation,
    Origin,
    Save,
    TracedCall,
    TracedVariant,
)
from recomp_plugin.tape.saved import Kept, Parkable
from recomp_plugin.tape.storage import is_plain
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tracing.tracer import Tracer

# Until a variant has run, its passes are allowed this share of a layer's saved bytes beyond their
# model. Inductor orders kernels in its own way, and keeps dead buffers to use them again.
_DOUBT = 0.35
# By buffer.
Shapes = dict[int, tuple[int, ...]]


class GraphCall:
    """Takes the place of a layer's wrapper, and of its executor."""

    buffers = None

    def __init__(self, name: str, variant: Variant, traced: TracedGraphs | None) -> None:
        self.name, self.original = name, variant.function
        self._variant, self._traced = variant, traced

    def run_layer(self, call: LayerCall, tape: Tape, result: StepResult) -> Any:
        start = time.perf_counter()

        def pack(tensor: Tensor) -> Kept:
            with no_dispatch_modes():
                if not (tape.offloads and type(tensor) is Tensor and is_plain(tensor)):
                    return Kept(tensor.detach(), self.name, None)
                kept = Parkable(tensor, self.name, None)
            tape.note_held(tensor.untyped_storage(), kept)
            return kept

        def run() -> Any:
            # In a traced step, what is saved must not count as held by the program.
            is_hooked = tape.offloads or self._traced is not None
            with saved_tensors_hooks(pack, _unpack) if is_hooked else nullcontext():
                return self.original(*call.args)

        output = run() if self._traced is None else self._traced.trace(self._variant, call, run)
        result.graph_seconds += time.perf_counter() - start
        return output


def _unpack(kept: Kept) -> Tensor:
    return kept.unpack()


class TracedGraphs:
    """The calls of compiled graphs in one traced step."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._models: dict[Any, Sized] = {}
        self._calls: list[_TracedGraph] = []

    def trace(self, variant: Variant, call: LayerCall, run: Callable[[], Any]) -> Any:
        family, symbols = variant.family, {s: call.args[at] for s, at in variant.symbols.items()}
        if (key := (family.key, *symbols.values())) not in self._models:
            self._models[key] = Sized(family, symbols)
        self._calls.append(traced := _TracedGraph(self._tracer, variant, self._models[key], call))
        with unrecorded():
            return traced.forward(run, tensors_in(call.args))

    def finish(self) -> None:
        """A kernel's first launch may try out others, so the lowest of several calls counts."""
        for call in self._calls:
            call.note_errors()
        for call in self._calls:
            model, picks = call.model, call.variant.picks
            forward, backward = (min(each, default=0) / model.scale for each in model.errors[picks])
            call.variant.family.errors[picks] = forward, backward
        for call in self._calls:
            call.size_peaks()


class _TracedGraph:
    def __init__(self, tracer: Tracer, variant: Variant, model: Sized, call: LayerCall) -> None:
        self.variant, self.model = variant, model
        self._notes, self._ledger, self._nodes = tracer.notes, tracer.ledger, tracer.nodes
        self._notes.forget_peak()  # The compiler may have tried out kernels.
        self._call: TracedCall = tracer.begin_call(call.key, call.signature, call.forward_number)
        self._call.path.append(variant.family.key)
        self._save = Save(self._ledger.new_version(self._buffer(0)), 0, next_node_number())
        self._call.saves.append(self._save)
        self._buffers: dict[tuple[int, int], int] = {}
        # For each pass, the level when it began and the most since.
        self._levels = [[0, 0], [0, 0]]

    def _buffer(self, size: int, shape: tuple[int, ...] = ()) -> int:
        return self._ledger.allocate(size, Origin.PLAN, NEVER, NEVER, shape)

    def _begin_pass(self, which: int) -> None:
        self._levels[which] = [self._notes.read_allocator()] * 2

    def _read_peak(self, which: int) -> None:
        self._notes.read_allocator()
        for _, _, peak in self._ledger.trace.readings[-1:]:
            self._levels[which][1] = max(self._levels[which][1], peak)

    def forward(self, run: Callable[[], Any], inputs: list[Tensor]) -> Any:
        ledger, call, trace = self._ledger, self._call, self._ledger.trace
        given = self._shapes_of(inputs)
        self._begin_pass(0)
        first, start = next_node_number(), time.perf_counter()
        output = run()
        seconds, now = time.perf_counter() - start, ledger.tick()
        self._nodes.graphs.append((range(first, next_node_number()), self))
        self._notes.outputs(inputs, outputs := list(map(local, tensors_in(output))), now)
        self._read_peak(0)
        cost = self._note_work(Phase.FORWARD)
        self._notes.timings.note_time(self.variant.family.key, seconds)
        why = "compiled"
        call.operations.append(Operation(why, Kind.ELEMENTWISE, now, cost, 0, [], [], [], why))
        self._enter_variants(given, self._shapes_of(outputs))
        trace.last_layer_end = call.end = ledger.tick()
        trace.head_costs = len(trace.flops), len(trace.flops)
        return output

    def _shapes_of(self, tensors: list[Tensor]) -> Shapes:
        found = {}
        for tensor in map(local, tensors):
            if (entry := self._notes.entry(tensor)) is not None and not is_weight(tensor):
                entry.in_layer, found[entry.index] = True, tuple(tensor.shape)
        return found

    def _note_work(self, *phases: Phase) -> int:
        """Enter what plain training runs in these phases."""
        flops, moved = self.model.work(phases)
        rate = FLOPS_PER_BYTE[self._ledger.device.is_asynchronous]
        key = self.variant.family.key if Phase.FORWARD in phases else None
        return self._cost(flops, flops + rate * moved, key)

    def _cost(self, flops: float, as_matmul: float, key: Any = None) -> int:
        trace, work = self._ledger.trace, Work(0, as_matmul, self.model.dtype, 0.0)
        self._notes.timings.note_work(len(trace.flops), work, key=key)
        trace.flops.append(flops)
        return len(trace.flops) - 1

    def _enter_variants(self, inputs: Shapes, outputs: Shapes) -> None:
        family, call, trace = self.variant.family, self._call, self._ledger.trace
        shares = family.shares()
        for picks, share in shares.items():
            made, held = self._saved(picks, inputs, outputs)
            flops, tier = self.model.replays(picks)
            pairs = zip(family.menus, picks, strict=True)
            cost = self._cost(flops, sum(menu.entries[pick].cost for menu, pick in pairs))
            trace.extra_costs.append(cost)
            trace.host_calls[cost] = 0
            peaks = self._buffer(0), self._buffer(0)
            call.variants[share] = TracedVariant(made, held, peaks, cost, tier)
            trace.estimates += peaks
        call.share, call.preferred = shares[self.variant.picks], shares[family.picks(PREFERRED)]

    def _saved(self, picks: Picks, inputs: Shapes, outputs: Shapes) -> tuple[list[int], list[int]]:
        """Buffers for what a variant makes and saves, and those of the program's that it saves.

        These are known by their sizes, since the compiler may reorder, unwrap and reshape them.
        """
        made, given, returned, draws = [], set(), set(), 0
        for at, (flow, sizes, course) in enumerate(self.model.parts(picks)):
            for value in sorted(course.kept):
                shape = sizes.shapes[value]
                if flow.producers[value] < 0:
                    given.add(math.prod(shape))
                elif value in flow.outputs and at + 1 == len(self.model.sizes):
                    returned.add(math.prod(shape))
                else:
                    if (at, value) not in self._buffers:
                        self._buffers[at, value] = self._buffer(sizes.bytes[value], shape)
                    made.append(self._buffers[at, value])
            draws += sum(flow.nodes[index].draws for index in course.replayed)
        made.append(self._buffer(draws * self._ledger.device.generator_state_bytes))
        held = [
            b for b, shape in inputs.items() if math.prod(shape) in given or not self.model.sizes
        ]
        return made, held + [b for b, shape in outputs.items() if math.prod(shape) in returned]

    def enter_node(self) -> None:
        call, trace = self._call, self._ledger.trace
        if not self._save.unpacked:
            call.resumed = self._ledger.before_next
            if call is trace.calls[-1]:
                trace.head_costs = trace.head_costs[0], len(trace.flops)
            self._begin_pass(1)
            self._save.unpacked.append(self._ledger.tick())
            self._note_work(Phase.EITHER, Phase.BACKWARD)

    def exit_node(self) -> None:
        self._read_peak(1)
        self._save.released = self._ledger.time + 1

    def note_errors(self) -> None:
        picks = self.variant.picks
        errors = self.model.errors.setdefault(picks, ([], []))
        modelled = self.model.peaks(picks)
        for found, (start, peak), own in zip(errors, self._levels, modelled, strict=True):
            found += [peak - start - own] * (peak > start)

    def size_peaks(self) -> None:
        family, model, trace = self.variant.family, self.model, self._ledger.trace
        doubt = _DOUBT / max(1, len(family.menus))
        unmeasured = [max(0, *each) + doubt for each in zip(*family.errors.values(), strict=True)]
        for picks, share in family.shares().items():
            variant, errors = self._call.variants[share], family.errors.get(picks, unmeasured)
            variant.is_measured = picks in family.errors
            for buffer, own, error in zip(variant.peaks, model.peaks(picks), errors, strict=True):
                trace.buffers[buffer].size = max(0, own + round(error * model.scale))
