"""Run one call of a compiled graph, and in a traced step enter all of its variants in the trace.

No operator within it can be watched. The graph itself says what each variant keeps. The peak of a
pass is modelled, and measured for every variant that has run.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from recomp_plugin._torch.autograd import next_node_number
from recomp_plugin._torch.modes import no_dispatch_modes, unrecorded
from recomp_plugin._torch.tensors import is_weight, local, tensors_in
from recomp_plugin.compiled.compiler import FLOPS_PER_BYTE
from recomp_plugin.compiled.dataflow import Course, Phase, Sizes
from recomp_plugin.compiled.variants import Family, Picks, Variant
from recomp_plugin.devices import Work
from recomp_plugin.engines.executor import LayerCall
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.planning.tiers import dearest, tier_of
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


@dataclass
class _Model:
    """A family at one shape."""

    sizes: list[Sizes]
    courses: dict[Picks, list[Course]]
    # What its richest variant keeps.
    scale: int = 1
    # By variant, how far above the model each call's forward, and each call's backward, has been.
    errors: dict[Picks, tuple[list[int], list[int]]] = field(default_factory=dict)


class TracedGraphs:
    """The calls of compiled graphs in one traced step."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._models: dict[Any, _Model] = {}
        self._calls: list[_TracedGraph] = []

    def trace(self, variant: Variant, call: LayerCall, run: Callable[[], Any]) -> Any:
        family, symbols = variant.family, {s: call.args[at] for s, at in variant.symbols.items()}
        if (key := (family.key, *symbols.values())) not in self._models:
            self._models[key] = _model_of(
                family, [part.shapes.at(symbols) for part in family.parts]
            )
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


def _model_of(family: Family, sizes: list[Sizes]) -> _Model:
    model = _Model(sizes, {})
    for picks in family.shares():
        parts = zip(family.parts, family.by_part(picks), sizes, strict=True)
        model.courses[picks] = [part.flow.course(part.choice(own), at) for part, own, at in parts]
    model.scale += sum(_kept_bytes(family, model, family.picks(1.0)))
    return model


def _kept_bytes(family: Family, model: _Model, picks: Picks) -> list[int]:
    """For each part, its inputs aside."""
    return [
        sum(sizes.bytes[value] for value in course.kept if part.flow.producers[value] >= 0)
        for part, sizes, course in zip(family.parts, model.sizes, model.courses[picks], strict=True)
    ]


def _peaks(family: Family, model: _Model, picks: Picks) -> tuple[int, int]:
    kept, courses = _kept_bytes(family, model, picks), model.courses[picks]
    forward = (sum(kept[:at]) + each.forward_peak for at, each in enumerate(courses))
    backward = (each.backward_peak - sum(kept[at + 1 :]) for at, each in enumerate(courses))
    return max(forward, default=0), max(backward, default=0)


class _TracedGraph:
    def __init__(self, tracer: Tracer, variant: Variant, model: _Model, call: LayerCall) -> None:
        self.variant, self.model = variant, model
        self._notes, self._ledger, self._nodes = tracer.notes, tracer.ledger, tracer.nodes
        self._notes.forget_peak()  # The compiler may have tried out kernels.
        self._call: TracedCall = tracer.begin_call(call.key, call.signature, call.forward_number)
        self._call.path.append(variant.family.key)
        self._save = Save(self._ledger.new_version(self._buffer(0)), 0, next_node_number())
        self._call.saves.append(self._save)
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
        given = {}
        for tensor in map(local, inputs):
            if (entry := self._notes.entry(tensor)) is not None and not is_weight(tensor):
                entry.in_layer, given[entry.index] = True, tuple(tensor.shape)
        self._begin_pass(0)
        first, start = next_node_number(), time.perf_counter()
        output = run()
        seconds, now = time.perf_counter() - start, ledger.tick()
        self._nodes.graphs.append((range(first, next_node_number()), self))
        self._notes.outputs(inputs, list(map(local, tensors_in(output))), now)
        self._read_peak(0)
        cost = self._note_work(Phase.FORWARD)
        self._notes.timings.note_time(self.variant.family.key, seconds)
        why = "compiled"
        call.operations.append(Operation(why, Kind.ELEMENTWISE, now, cost, 0, [], [], [], why))
        self._enter_variants(given)
        trace.last_layer_end = call.end = ledger.tick()
        trace.head_costs = len(trace.flops), len(trace.flops)
        return output

    def _note_work(self, *phases: Phase) -> int:
        """Enter what plain training runs in these phases."""
        flops = moved = 0.0
        for part, sizes in zip(self.variant.family.parts, self.model.sizes, strict=True):
            for node, own in zip(part.flow.nodes, sizes.flops, strict=True):
                if node.phase in phases:
                    written = (v for v in node.makes if part.flow.is_written(v, phases))
                    flops, moved = flops + own, moved + 2 * sum(sizes.bytes[v] for v in written)
        rate = FLOPS_PER_BYTE[self._ledger.device.is_asynchronous]
        key = self.variant.family.key if Phase.FORWARD in phases else None
        return self._cost(flops, flops + rate * moved, key)

    def _cost(self, flops: float, as_matmul: float, key: Any = None) -> int:
        trace, parts = self._ledger.trace, self.variant.family.parts
        products = (
            part.shapes.values[node.makes[0]].dtype
            for part in parts
            for node in part.flow.nodes
            if node.kind is Kind.MATMUL
        )
        work = Work(0, as_matmul, next(products, torch.float32), 0.0)
        self._notes.timings.note_work(len(trace.flops), work, key=key)
        trace.flops.append(flops)
        return len(trace.flops) - 1

    def _enter_variants(self, given: dict[int, tuple[int, ...]]) -> None:
        """``given`` are the buffers of the call's arguments, with their shapes."""
        family, model, call, trace = self.variant.family, self.model, self._call, self._ledger.trace
        buffers: dict[tuple[int, int], int] = {}
        shares, plain = family.shares(), model.courses[family.picks(1.0)]
        for picks, share in shares.items():
            made, shapes, flops, tiers = [], set(), 0.0, []
            for at, (part, sizes) in enumerate(zip(family.parts, model.sizes, strict=True)):
                course = model.courses[picks][at]
                for value in sorted(course.kept):
                    if part.flow.producers[value] < 0:
                        shapes.add(sizes.shapes[value])
                    elif value not in part.flow.outputs or at + 1 < len(family.parts):
                        if (at, value) not in buffers:
                            size, shape = sizes.bytes[value], sizes.shapes[value]
                            buffers[at, value] = self._buffer(size, shape)
                        made.append(buffers[at, value])
                for index in course.replayed - plain[at].replayed:
                    flops += sizes.flops[index]
                    tiers.append(tier_of(part.flow.nodes[index].kind, False))
                draws = sum(part.flow.nodes[index].draws for index in course.replayed)
                made.append(self._buffer(draws * self._ledger.device.generator_state_bytes))
            pairs = zip(family.menus, picks, strict=True)
            cost = self._cost(flops, sum(menu.entries[pick].cost for menu, pick in pairs))
            trace.extra_costs.append(cost)
            trace.host_calls[cost] = 0
            # An argument is known by its shape, since the compiler may reorder and unwrap them.
            held = [index for index, shape in given.items() if shape in shapes or not family.parts]
            peaks = self._buffer(0), self._buffer(0)
            call.variants[share] = TracedVariant(made, held, peaks, cost, dearest(tiers))
            trace.estimates += peaks
        call.share, call.preferred = shares[self.variant.picks], shares[family.picks(PREFERRED)]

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
        modelled = _peaks(self.variant.family, self.model, picks)
        for found, (start, peak), own in zip(errors, self._levels, modelled, strict=True):
            found += [peak - start - own] * (peak > start)

    def size_peaks(self) -> None:
        family, model, trace = self.variant.family, self.model, self._ledger.trace
        doubt = _DOUBT / max(1, len(family.menus))
        unmeasured = [max(0, *each) + doubt for each in zip(*family.errors.values(), strict=True)]
        for picks, share in family.shares().items():
            variant, errors = self._call.variants[share], family.errors.get(picks, unmeasured)
            variant.is_measured = picks in family.errors
            for buffer, own, error in zip(
                variant.peaks, _peaks(family, model, picks), errors, strict=True
            ):
                trace.buffers[buffer].size = max(0, own + round(error * model.scale))
