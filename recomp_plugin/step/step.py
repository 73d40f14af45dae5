"""One step: the forwards that are outstanding together, and the backward that ends them.

A step is opened, is given its ``StepPlan`` at its first layer, runs forwards and backwards, and is
finished or closed. It gives a ``StepResult``, and knows nothing of who planned it.
Invariant: once it is closed, by any route, it has left no patch, hook or mode behind.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin._torch.tensors import is_weight, tensors_in
from recomp_plugin.budget.watch import StepWatch
from recomp_plugin.compiled.run import GraphCall, TracedGraphs
from recomp_plugin.compiled.variants import Variant
from recomp_plugin.engines.calibration import plain_call_seconds
from recomp_plugin.engines.checkpoint import CheckpointExecutor
from recomp_plugin.engines.executor import Engine, Executor, LayerCall
from recomp_plugin.engines.python import TracingExecutor
from recomp_plugin.loss_head.step import HeadRules, StepHead
from recomp_plugin.model.takeover import Takeover
from recomp_plugin.model.wrapper import Wrapper
from recomp_plugin.offload.links import Link
from recomp_plugin.offload.offloader import Offloader
from recomp_plugin.planning.placement import ALL
from recomp_plugin.planning.program import CHECKPOINTED
from recomp_plugin.planning.step_plan import StepPlan, StepResult
from recomp_plugin.step.clock import Clock, phases_of
from recomp_plugin.step.course import Course
from recomp_plugin.step.forwards import Forwards
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tiles.tiling import Tiling
from recomp_plugin.tracing.repeats import generator_digest, note_other_draws
from recomp_plugin.tracing.signature import Signature, signature_of
from recomp_plugin.tracing.tracer import Tracer

_ALL_MEMORY = 1 << 50
_PYTHON_ONLY = attrgetter("python_only")
_IN_SEGMENT = "the layers of a sqrt segment share one engine"


class Equipment(NamedTuple):
    """What a step runs on."""

    tape: Tape
    engine: Engine
    watch: StepWatch
    clock: Clock
    head_rules: HeadRules
    # By layer, why the native engine leaves it to Python, beyond what the plan says.
    python_layers: Mapping[str, str]
    # Layers to a ``sqrt`` segment.
    segment: int
    allows_checkpoints: bool
    # Where to offload to, if anywhere.
    link: Link | None
    # None under ``exact=True``.
    tiling: Tiling | None
    # Is told of each layer call's inputs in a step with no plan, before it runs.
    make_room: Callable[[Signature], None]
    # A parallel strategy's work after each layer.
    after_layer: Callable[[Tape, nn.Module, Any], None] | None


class Step:
    def __init__(self, plan: StepPlan, equipment: Equipment, tracer: Tracer | None) -> None:
        """``plan`` holds until ``follow``. ``tracer`` is there if the step may be traced."""
        self.is_open, self.is_planned = True, False
        self.tape, self.watch, self._kit = equipment.tape, equipment.watch, equipment
        self.course, self.forwards = Course(plan, self.watch), Forwards(self.close)
        self.result = self.course.result
        self._loss = StepHead(equipment.head_rules, self.tape, self.watch.meter, self.result)
        # How many modules that have entered the compiler are running.
        self._in_compiler = 0
        self._offloader: Offloader | None = None
        self._tiling: Tiling | None = None
        self._python_only = ""
        self._level_at_forward = 0
        self._trace_with(tracer)
        self.tape.offloads = equipment.after_layer is not None

    @property
    def offloader(self) -> Offloader | None:
        return self._offloader

    def _trace_with(self, tracer: Tracer | None) -> None:
        self._tracer = self._loss.tracer = tracer
        self._executor: Executor = self._kit.engine if tracer is None else TracingExecutor(tracer)
        self._graphs = None if tracer is None else TracedGraphs(tracer)

    def follow(self, plan: StepPlan) -> None:
        self.course.plan, self.is_planned = plan, True
        kit = self._kit
        if self._tracer is not None and not plan.traces:
            self._tracer.close()
            self._trace_with(None)
        self.watch.follow(plan)
        # Recipes reach across a segment, but not from one engine's tape into the other's.
        if kit.segment > 1 and (kit.python_layers or any(map(_PYTHON_ONLY, plan.calls.values()))):
            self._python_only = _IN_SEGMENT
        if self._loss.is_on:  # For a pass that came before the plan.
            self._loss.stop()
            self._loss.room = None
        if plan.tiles and kit.tiling is not None:
            self._tiling = kit.tiling
            self._tiling.begin_step(self._tracer is not None)
            self._tiling.start()
        # A step that outgrows its plan can only offload if its layers are recorded for that.
        if (plan.offloads or plan.is_constrained) and kit.link is not None:
            self._offloader = Offloader(kit.link, self.tape, self._tracer)
        self._loss.follow(self.course.plan)

    def begin_forward(self) -> None:
        """Begin the outermost call into the model, or a whole ``training_step``."""
        patches.BACKWARD_ENTRY.hold(self)
        self.forwards.begin()
        if self._tracer is not None:
            self._tracer.begin_forward()
        if self._tiling is not None:
            self._tiling.start()
        if self.is_planned:
            self._loss.follow(self.course.plan)
            self._loss.begin_later_forward()
            self._level_at_forward = self.watch.meter.read()

    def end_forward(self) -> None:
        if self.forwards.running is not None:
            start, plan = time.perf_counter(), self.course.plan
            if self._tiling is not None:
                self._tiling.stop()
            if self._loss.is_on:
                self._loss.end_forward()
            if self._tracer is not None:
                self._tracer.end_forward()
            self.tape.end_forward()
            if plan.prediction is None and self._tracer is not None:
                # A learning step sets the lowest budget, so other models must be lean within it.
                self.forwards.note_held(_ALL_MEMORY)
            elif plan.is_constrained or plan.prediction is None:
                self.forwards.note_held(self.watch.meter.read() - self._level_at_forward)
            self.tape.work.recording_seconds += time.perf_counter() - start
            self.forwards.running = None

    def run_compiled(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        """A module that enters the compiler. Its graphs come to ``run_graph`` as they run."""
        if self._loss.defers:
            self._loss.enter_layer()
        try:
            self._in_compiler += 1
            output = wrapper.original(*args, **kwargs)
        finally:
            self._in_compiler -= 1
        if self._loss.defers and not self._in_compiler:
            self._loss.leave_layer()
        return output

    def run_graph(self, name: str, variant: Variant, args: Any, start: float) -> Any:
        """Each call of a compiled graph is planned as a layer."""
        signature = signature_of([t for t in tensors_in(args) if not is_weight(t)], {})
        call = GraphCall(name, variant, self._graphs)
        return self.run_layer(call, signature, args, {}, None, start)

    def run_layer(
        self,
        wrapper: Wrapper | GraphCall,
        signature: Signature,
        args: Any,
        kwargs: Any,
        takeover: Takeover | None,
        start: float,
    ) -> Any:
        """The plugin's own time for this call began at ``start``."""
        kit, course, result, tape, name = (
            self._kit,
            self.course,
            self.result,
            self.tape,
            wrapper.name,
        )
        plan, number, was_outgrown = course.plan, result.calls, result.outgrown
        key = name, course.counts.get(name, 0)
        course.counts[name], result.calls, planned = key[1] + 1, number + 1, plan.calls.get(key)
        forward, can_checkpoint = wrapper.original, False
        executor: Executor | None = self._executor
        program = course.program(key, planned, signature)
        if isinstance(wrapper, GraphCall):
            executor = wrapper
        else:
            module = wrapper.module
            if self._tiling is not None:
                forward = partial(self._tiling.run_layer, module, forward)
            if takeover is not None:
                forward = partial(takeover.as_layer, module, forward)
                can_checkpoint = kit.allows_checkpoints and takeover.was_checkpointed(
                    module, args, kwargs
                )
                program = course.with_checkpoint(program, planned, type(module), can_checkpoint)
            # With anchors about, keep recording: this layer might modify one.
            if program.keeps_everything and self._tracer is None and not tape.has_anchors():
                executor = executor if plan.offloads or kit.after_layer else None
            if program is CHECKPOINTED:
                executor = CheckpointExecutor(executor)
        if self._loss.defers:
            self._loss.enter_layer()
        if plan.prediction is None:
            kit.make_room(signature)
        tape.work.recording_seconds += time.perf_counter() - start
        if self._offloader is not None:
            self._offloader.before_layer((args, kwargs))

        if executor is None:
            output = forward(*args, **kwargs)
        else:
            why = (planned and planned.python_only) or kit.python_layers.get(
                name, self._python_only
            )
            chained, later = number % kit.segment != 0, course.later_forwards
            buffers = () if wrapper.buffers is None else wrapper.buffers()
            fields = key, forward, args, kwargs, signature, program, why, chained, later, buffers
            output = executor.run_layer(tuple.__new__(LayerCall, fields), tape, result)
            if can_checkpoint and self._tracer is not None:
                kind = type(module)
                course.pins_much[kind] = self._tracer.offer_checkpoint(kind, output)

        if self._offloader is not None:
            trips = ALL if planned is None or program is plan.leanest else planned.offloads
            if trips is ALL:
                self._offloader.hurry()
            self._offloader.after_layer(output, trips)
        if result.outgrown and not was_outgrown:
            self._loss.follow(self.course.plan)
        if kit.after_layer is not None and not isinstance(wrapper, GraphCall):
            kit.after_layer(tape, module, output)
        if self._loss.defers and not self._in_compiler:
            self._loss.leave_layer()
        # Hooks cost time, so they go where the graph begins and where the layers end.
        is_told_apart = plan.is_constrained or tape.device.is_asynchronous
        if result.calls == len(plan.calls) and self._tracer is None and is_told_apart:
            self._enter_head(output)
        elif result.outgrown or plan.prediction is None or not self.forwards.is_hooked:
            self.forwards.hook(output)
        return output

    def _enter_head(self, output: Any) -> None:
        start, watch, clock = time.perf_counter(), self.watch, self._kit.clock
        is_split = watch.meter.device.is_asynchronous

        def leave_head(_: Any) -> None:
            watch.leave_head()
            if is_split:
                clock.split(2)

        watch.enter_head()
        if is_split:
            clock.split(1)
        self.forwards.hook(output, leave_head)
        self.tape.work.recording_seconds += time.perf_counter() - start

    def run_pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A forward without gradients within one of the step's, such as DPO's reference."""
        if self._loss.vocabulary:
            if not self.is_planned:
                self._loss.follow(self.course.plan)
            self._loss.leave_layer()
        if self._tracer is None:
            return forward(*args, **kwargs)
        notes = self._tracer.notes
        was_guarded = notes.is_guarded
        try:
            notes.is_guarded = True
            return forward(*args, **kwargs)
        finally:
            notes.is_guarded = was_guarded

    def run_backward(
        self, backward: BackwardPass, run: Callable[[], Any], passing: int, arriving: int
    ) -> Any:
        """``passing`` is the bytes of gradients and old outputs now, and ``arriving`` those of the
        gradients that have no buffer yet."""
        start, tracer = time.perf_counter(), self._tracer
        self.tape.end_forward()
        hooks = self.forwards.begin_backward(backward)
        if tracer is not None:  # It sees each gradient arrive.
            tracer.close_gap()
            arriving = 0
        self.result.outgrown |= self.watch.begin_backward(backward, passing, arriving)
        device, hazards = self.tape.device, self.tape.hazards
        digest = generator_digest(device, hazards) if hazards.draws else None
        try:
            if tracer is not None:
                with tracer.backward(backward):
                    return run()
            self.tape.work.recording_seconds += time.perf_counter() - start
            return run()
        except BaseException:
            self.close()
            raise
        finally:
            for hook in hooks if backward.keeps_graph else ():
                hook.remove()
            if tracer is not None:
                tracer.notes.read_allocator()
            self.watch.end_backward()
            if digest is not None:
                note_other_draws(device, hazards, digest)

    @property
    def is_reached(self) -> bool:
        """Whether the last backward pass ran through this step's forwards."""
        forwards = self.forwards
        is_reached = forwards.is_reached or forwards.unhooked is not None
        return self.is_open and is_reached and not forwards.stops_short

    def finish(self) -> StepResult:
        """Call after the last backward."""
        start, result, kit, tracer = time.perf_counter(), self.result, self._kit, self._tracer
        plan, device = self.course.plan, self.tape.device
        added = *kit.engine.added_seconds(self.tape), self._loss.host_seconds, result.graph_seconds
        phases = phases_of(plan.prediction, device, *added)
        result.seconds, result.overhead_seconds = kit.clock.stop(phases, tracer is not None)
        result.departed |= result.outgrown or 0 < result.calls < len(plan.calls)
        self.end_forward()
        if self._loss.head is not None:
            self._loss.close()
        if tracer is not None:
            assert self._graphs is not None
            self._graphs.finish()
            result.trace = tracer.finish()
            result.trace.call_seconds = device.is_asynchronous and plain_call_seconds()
            if self._tiling is not None:
                self._tiling.enter_in(result.trace)
            if kit.link is not None:
                result.trace.link = kit.link.facts()
            self.watch.end_backward()  # Measuring the device takes memory too.
        if self._offloader is not None:
            result.offloaded_bytes = self._offloader.sent_bytes
            result.offload_failure = self._offloader.failure
        self.close()
        result.closing_seconds = time.perf_counter() - start
        return result

    def close(self) -> None:
        if self.is_open:
            self.forwards.close()
            if self._tiling is not None:
                self._tiling.stop()
            if self._loss.is_on or self._loss.head is not None:
                self._loss.close()
            if self._tracer is not None:
                self._tracer.close()
                self._trace_with(None)
            self.tape.close()
            self.watch.is_open = False
            patches.BACKWARD_ENTRY.release(self)
            self.is_open, self._offloader, self._loss.tape = False, None, None
