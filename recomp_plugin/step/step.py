"""One step: the forwards that are outstanding together, and the backward that ends them.

A step follows a ``StepPlan`` and gives a ``StepResult``, and knows nothing of who planned it.
Invariant: once it is closed, by any route, it has left no patch, hook or mode behind.
"""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin.budget.growth import Growth
from recomp_plugin.compiled.tags import CompiledExecutor
from recomp_plugin.devices.meter import Meter
from recomp_plugin.engines.calibration import plain_call_seconds
from recomp_plugin.engines.checkpoint import CheckpointExecutor
from recomp_plugin.engines.executor import Engine, Executor, LayerCall
from recomp_plugin.engines.python import TracingExecutor
from recomp_plugin.loss_head.watch import LossWatch
from recomp_plugin.model.takeover import Takeover
from recomp_plugin.model.wrapper import Wrapper
from recomp_plugin.offload.links import Link
from recomp_plugin.offload.offloader import Offloader
from recomp_plugin.planning.placement import ALL, DEFERRED, LossHead
from recomp_plugin.planning.program import CHECKPOINTED, KEEP_ALL, LayerProgram
from recomp_plugin.planning.step_plan import CallKey, PlannedCall, StepPlan, StepResult
from recomp_plugin.step.clock import Clock, Phase
from recomp_plugin.step.forwards import Forwards
from recomp_plugin.step.passes import Passes
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tracing.peak_watch import PeakWatch
from recomp_plugin.tracing.repeats import generator_digest, note_other_draws
from recomp_plugin.tracing.signature import Signature
from recomp_plugin.tracing.tracer import Tracer

# The loss head's backward is often the peak, so memory is sampled at this many nodes from the loss.
_HEAD_NODES = 6
_SHRUNK = 0.95
_ALL_MEMORY = 1 << 50
_PYTHON_ONLY = attrgetter("python_only")
_COMPILED = CompiledExecutor()
_IN_SEGMENT = "the layers of a sqrt segment share one engine"


class Equipment(NamedTuple):
    """What a step runs on."""

    tape: Tape
    engine: Engine
    meter: Meter
    # There if the step may have to be traced.
    tracer: Tracer | None
    # By layer, why the native engine leaves it to Python, beyond what the plan says.
    python_layers: Mapping[str, str]
    # Layers to a ``sqrt`` segment.
    segment: int
    # Where the plan does not say, logits of this many bytes have their loss taken in blocks.
    large_logits: float
    is_compiled: bool
    # The most that a parallel strategy's buffers add to a reading.
    communication_bytes: int
    # Where to offload to, if anywhere.
    link: Link | None
    # Above these activations, an unplanned step's logits are never made; infinite if it is exact.
    inexact_above: float
    clock: Clock
    # Is told of each layer call's inputs in a step with no plan, before it runs.
    make_room: Callable[[Signature], None]
    # A parallel strategy's work after each layer.
    after_layer: Callable[[Tape, nn.Module, Any], None] | None
    allows_checkpoints: bool
    # The width of the model's logits; 0 if it has none that are wider than its layers.
    vocabulary: int


class Step:
    def __init__(self, plan: StepPlan, equipment: Equipment) -> None:
        """``plan`` holds until ``follow`` gives the one for the first layer's arguments."""
        self.plan = plan
        self.is_open = True
        self.is_planned = False
        self.result = StepResult()
        self.tape, self._engine, self.meter, self._tracer = equipment[:4]
        self._python_layers, self._segment, self._large_logits, self._is_compiled = equipment[4:8]
        self._beside_at_start = self._beside_at_backward = self.meter.beside
        self._growth = Growth(self.meter, equipment.communication_bytes)
        self._passes = Passes(self.meter)
        self._level_at_forward = 0
        self._executor: Executor = self._engine
        if self._tracer is not None:
            self._executor = TracingExecutor(self._tracer)
        self.forwards = Forwards(self.close)
        self._clock, self._make_room = equipment.clock, equipment.make_room
        # Calls into the model after the first, unless a batch has told the size of them all.
        self.later_forwards = 0
        self.calls = 0
        self._counts: dict[str, int] = {}
        self._python_only = ""
        self._loss = LossWatch()
        self._reaches_loss = True
        self._reads = 0
        self._link, self._inexact_above = equipment.link, equipment.inexact_above
        self._offloader: Offloader | None = None
        self._after_layer, self._allows_checkpoints, self._loss.vocabulary = equipment[-3:]
        # By class, whether the last traced layer would have held much without its checkpoint.
        self._pins_much: dict[type, bool] = {}
        self.tape.offloads = self._after_layer is not None
        # Whether it is unknown where memory will peak.
        self._is_unsure = self._samples = True

    def follow(self, plan: StepPlan, reaches_loss: bool = True) -> None:
        self.plan, self.is_planned, self._reaches_loss = plan, True, reaches_loss
        if self._tracer is not None and not plan.traces:
            self._tracer.close()
            self._tracer, self._executor = None, self._engine
        self._is_unsure = (
            self._tracer is not None or plan.prediction is None or self.result.outgrown
        )
        self.meter.is_sparing = not self._is_unsure
        if not self._is_compiled:
            self._growth.follow(plan)
        # Its trace gives the peak of a step that has memory to spare.
        self._samples = self._is_compiled or self._growth.reads_layers
        # Recipes reach across a segment, but not from one engine's tape into the other's.
        if self._segment > 1 and (
            self._python_layers or any(map(_PYTHON_ONLY, plan.calls.values()))
        ):
            self._python_only = _IN_SEGMENT
        if self._loss.is_on:  # For a pass that came before the plan.
            self._loss.stop()
            self._loss.room = None
        # A step that outgrows its plan can only offload if its layers are recorded for that.
        may_offload = (plan.offloads or plan.is_constrained) and not self._is_compiled
        if may_offload and self._link is not None:
            self._offloader = Offloader(self._link, self.tape, self._tracer)
        self._watch_loss()

    def begin_forward(self) -> None:
        """Begin the outermost call into the model, or a whole ``training_step``."""
        patches.BACKWARD_ENTRY.hold(self)
        self.forwards.begin(self._is_compiled)
        if self._tracer is not None:
            self._tracer.begin_forward()
        if self.is_planned:
            self._watch_loss()
            if self._loss.head is not None:
                self._loss.head.make_room(self.meter.activation_peak)
            if self._growth.reads_layers or self._is_unsure:
                self._level_at_forward = self.meter.read()

    def end_forward(self) -> None:
        if self.forwards.running is not None:
            start = time.perf_counter()
            if self._loss.is_on:
                self._loss.end_forward()
            if self._tracer is not None:
                self._tracer.end_forward()
            self.tape.end_forward()
            if self._growth.reads_layers or self._is_unsure:
                held = self.meter.read() - self._level_at_forward
                # A learning step sets the lowest budget, so other models must be lean within it.
                is_learning = self._tracer is not None and self.plan.prediction is None
                self.forwards.note_held(_ALL_MEMORY if is_learning else held)
            self.tape.work.recording_seconds += time.perf_counter() - start
            self.forwards.running = None

    def _watch_loss(self) -> None:
        plan, loss = self.plan, self._loss
        is_planned = plan.loss_head is not LossHead.WHOLE
        if (
            not self._reaches_loss
            or plan.leanest is KEEP_ALL
            or not (is_planned or self._is_unsure)
        ):
            return
        loss.way, loss.least_bytes = plan.loss_head, 0 if is_planned else self._large_logits
        if plan.prediction is not None and plan.prediction.planner.trace.loss_heads & DEFERRED:
            loss.least_bytes = (
                0  # A trace of this step must be like the one that it was planned by.
            )
        has_room = plan.prediction is not None and plan.prediction.is_preferred
        if self._is_compiled or (has_room and not self.result.outgrown):
            loss.way = LossHead.BLOCKS
        elif self._is_unsure and not (loss.way is LossHead.NEVER_MADE and plan.is_exact):
            loss.way = LossHead.RESIDENT
            if self._inexact_above < math.inf:
                loss.room = partial(_room, self.meter, self._inexact_above)
        loss.tape, loss.on_read = self.tape, weakref.WeakMethod(self._note_read)
        loss.tracer = self._tracer
        loss.start()

    def _note_read(self) -> None:
        """An operator that is not followed has had logits made for it."""
        self._reads += 1
        prediction = self.plan.prediction
        if self._tracer is not None:
            self._tracer.trace.logit_reads = self._reads
        elif prediction is not None and self._reads > prediction.planner.trace.logit_reads:
            self.meter.read()
            self._outgrow()

    def run_layer(
        self,
        wrapper: Wrapper,
        signature: Signature,
        args: Any,
        kwargs: Any,
        takeover: Takeover | None,
    ) -> Any:
        start, plan, result, name = time.perf_counter(), self.plan, self.result, wrapper.name
        key = name, self._counts.get(name, 0)
        self._counts[name] = key[1] + 1
        number, planned = self.calls, plan.calls.get(key)
        self.calls += 1
        forward, can_checkpoint = wrapper.original, False
        if wrapper.enters_compiler:
            executor: Executor | None = _COMPILED
            program = KEEP_ALL
        else:
            executor, program = self._executor, self._program(key, planned, signature)
            if takeover is not None:
                forward = partial(takeover.as_layer, wrapper.module, forward)
                can_checkpoint = self._allows_checkpoints and takeover.was_checkpointed(
                    wrapper.module
                )
                program = self._with_checkpoint(program, planned, wrapper, can_checkpoint)
            # With anchors about, keep recording: this layer might modify one.
            if program.keeps_everything and self._tracer is None and not self.tape.has_anchors():
                executor = executor if plan.offloads or self._after_layer else None
            if program is CHECKPOINTED:
                executor = CheckpointExecutor(executor)
        if self._loss.defers:
            self._loss.enter_layer()
        if plan.prediction is None:
            self._make_room(signature)
        if self._offloader is not None:
            self.tape.work.recording_seconds += time.perf_counter() - start
            self._offloader.before_layer((args, kwargs))
            start = time.perf_counter()
        is_watched = self._is_unsure or (self._samples and number == plan.peak_call)

        if executor is None:
            self.tape.work.recording_seconds += time.perf_counter() - start
            output = forward(*args, **kwargs)
        else:
            fields = (
                key,
                forward,
                args,
                kwargs,
                signature,
                program,
                (planned and planned.python_only)
                or self._python_layers.get(name, self._python_only),
                number % self._segment != 0,
                is_watched,
                self.later_forwards,
            )
            was_outgrown = result.outgrown
            self.tape.work.recording_seconds += time.perf_counter() - start
            output = executor.run_layer(tuple.__new__(LayerCall, fields), self.tape, result)
            if result.outgrown and not was_outgrown:
                self._outgrow()
            if can_checkpoint and self._tracer is not None:
                kind = type(wrapper.module)
                self._pins_much[kind] = self._tracer.offer_checkpoint(kind, output)

        if self._offloader is not None:
            trips = ALL if planned is None or program is plan.leanest else planned.offloads
            if trips is ALL:
                self._offloader.hurry()
            self._offloader.after_layer(output, trips)
        start = time.perf_counter()
        if self._after_layer is not None:
            self._after_layer(self.tape, wrapper.module, output)
        if self._loss.defers:
            self._loss.leave_layer()
        if self.calls == len(plan.calls) and self.meter.device.is_asynchronous:
            self._clock.split(1)
            self.forwards.hook(output, partial(self._clock.split, 2))
        # Hooks cost time, so they go where the graph begins and around the predicted peak.
        if self._is_unsure:
            self.forwards.hook(output, self.meter.sample)
            if result.outgrown:
                result.after_layer = max(result.after_layer, (self.meter.read(), signature.size))
            self.meter.sample()
        elif is_watched or (self._samples and number + 1 == plan.peak_call):
            self.forwards.hook(output, self.meter.sample)
        elif not self.forwards.is_hooked:
            self.forwards.hook(output)
        self.tape.work.recording_seconds += time.perf_counter() - start
        return output

    def _program(
        self, key: CallKey, planned: PlannedCall | None, signature: Signature
    ) -> LayerProgram:
        plan, result = self.plan, self.result
        if plan.prediction is None:
            return plan.leanest
        if planned is None:
            self._outgrow()
            planned = plan.calls.get((key[0], 0))
            if planned is None:
                return plan.leanest
        if signature.form != planned.form or signature.size > planned.most_input_bytes:
            self._outgrow()
        elif self.later_forwards and signature.size < _SHRUNK * planned.most_input_bytes:
            result.shrank = True
        reads = self._growth.reads_layers and not result.outgrown
        if reads and self._growth.will_overrun(self.meter.read(), planned.level):
            result.grows_with_plan = True
            self._outgrow()
        if result.outgrown and plan.is_constrained and planned.program is not plan.leanest:
            if key in plan.calls:
                result.lean_calls.add(planned.number)
            return plan.leanest
        return planned.program

    def _with_checkpoint(
        self, program: LayerProgram, planned: PlannedCall | None, wrapper: Wrapper, is_safe: bool
    ) -> LayerProgram:
        """A layer stays checkpointed until it is known to be as lean without."""
        if not is_safe:
            return self.plan.leanest if program is CHECKPOINTED else program
        if program is not self.plan.leanest:
            return program
        unknown = self._pins_much.get(type(wrapper.module), True)
        return (
            CHECKPOINTED if (unknown if planned is None else planned.needs_checkpoint) else program
        )

    def _outgrow(self) -> None:
        self.result.departed = self.result.outgrown = self._is_unsure = True
        self.meter.is_sparing = False
        if self.forwards.running is not None:
            self._watch_loss()

    @property
    def takes_passes(self) -> bool:
        """Whether a forward without gradients that begins now adds to this step's memory."""
        return self.is_open and not self._is_compiled and self._passes.takes_another

    def run_pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        passes, plan = self._passes, self.plan
        if self.forwards.running is not None and self._loss.vocabulary:
            if not self.is_planned:
                self._watch_loss()
            self._loss.leave_layer()
        if self._tracer is not None:
            return passes.trace(self._tracer, forward, args, kwargs, self.forwards.running is None)
        is_new = plan.prediction is not None and not passes.is_expected(plan.passes, args, kwargs)
        if is_new:
            self._outgrow()
        return passes.run(forward, args, kwargs, watched=is_new)

    def run_backward(
        self, backward: BackwardPass, run: Callable[[], Any], passing: int, arriving: int
    ) -> Any:
        """``passing`` is the bytes of gradients and old outputs now, and ``arriving`` those of the
        gradients that have no buffer yet."""
        start, meter = time.perf_counter(), self.meter
        self.tape.end_forward()
        result, hooks = self.result, self.forwards.begin_backward(backward)
        result.at_backward, self._beside_at_backward = meter.read(passing=passing), meter.beside
        result.kept_graph = backward.keeps_graph
        growth, level = self._growth, result.at_backward
        keeps_more = growth.keeps_more_graph(backward)
        result.grows_with_plan |= keeps_more
        if keeps_more or growth.starts_backward_higher(level):
            self._outgrow()
        result.was_watched = result.outgrown and self._tracer is None and not self._is_compiled
        device, hazards = self.tape.device, self.tape.hazards
        digest = generator_digest(device, hazards) if hazards.draws else None
        try:
            if self._tracer is not None or result.was_watched:
                with (self._tracer or PeakWatch(meter)).backward(backward):
                    return run()
            meter.beside += arriving
            peaks_first = self._samples and self.plan.peak_call is None
            head = backward.nodes() if self._is_unsure or peaks_first else ()
            for node in itertools.islice(head, _HEAD_NODES):
                if not hasattr(node, "variable"):
                    hooks.append(node.register_hook(meter.sample))
            self.tape.work.recording_seconds += time.perf_counter() - start
            return run()
        except BaseException:
            self.close()
            raise
        finally:
            for hook in hooks if backward.keeps_graph else ():
                hook.remove()
            note_other_draws(device, hazards, digest)

    @property
    def is_reached(self) -> bool:
        """Whether the last backward pass ran through this step's forwards."""
        forwards = self.forwards
        is_reached = forwards.is_reached or forwards.unhooked is not None
        return self.is_open and is_reached and not forwards.stops_short

    def finish(self, passing: int) -> StepResult:
        """Call after the last backward, with the bytes of gradients and old outputs then."""
        start, result, meter = time.perf_counter(), self.result, self.meter
        result.seconds, result.overhead_seconds = self._clock.stop(
            self._phases(), self._tracer is not None
        )
        prediction = self.plan.prediction
        if self._is_compiled and (prediction is None or any(prediction.choices)):
            result.overhead_seconds = math.nan  # Replays are fused into backward.
        # A device's high-water mark may have risen anywhere in backward.
        is_due = self._is_unsure or self._samples or meter.device.counts_only_tensors
        if is_due or not self._growth.is_on_course(result.at_backward):
            # A watched backward has seen every gradient arrive, an input's too.
            is_current = self._tracer is not None or result.was_watched
            result.at_end = meter.read(passing=None if is_current else passing)
            result.is_disturbed = meter.is_disturbed()
        result.beside = self._beside_at_start, self._beside_at_backward, meter.beside_with(passing)
        result.peak_bytes, result.activation_peak_bytes = meter.peak, meter.activation_peak
        result.calls, result.growth, result.has_mark = (
            self.calls,
            self._growth.ratio,
            meter.has_mark,
        )
        result.departed |= 0 < self.calls < len(self.plan.calls)
        self.end_forward()
        if self._loss.head is not None:
            self._loss.close()
        if self._tracer is not None:
            result.trace = self._tracer.finish()
            result.trace.call_seconds = meter.device.is_asynchronous and plain_call_seconds()
            if self._link is not None:
                result.trace.link = self._link.facts()
        if self._offloader is not None:
            result.offloaded_bytes = self._offloader.sent_bytes
            result.offload_failure = self._offloader.failure
        self.close()
        result.closing_seconds = time.perf_counter() - start
        return result

    def _phases(self) -> list[Phase]:
        prediction = self.plan.prediction
        recording, rebuilding = self._engine.added_seconds(self.tape)
        head = 0.0 if prediction is None else prediction.loss_seconds
        if prediction is None or not self.meter.device.is_asynchronous:
            return [Phase(recording), Phase(0.0, head), Phase(rebuilding)]
        # The device waits for the link about as long in either direction.
        plain, stalled = prediction.plain_seconds, prediction.stalled_seconds / 2
        return [
            Phase(recording, stalled, plain[0]),
            Phase(self._loss.host_seconds, head, plain[1]),
            Phase(rebuilding, prediction.replayed_seconds - head + stalled, plain[2]),
        ]

    def close(self) -> None:
        if self.is_open:
            self.forwards.close()
            if self._loss.is_on or self._loss.head is not None:
                self._loss.close()
            if self._tracer is not None:
                self._tracer.close()
            self.tape.close()
            patches.BACKWARD_ENTRY.release(self)
            self._tracer, self._executor, self.is_open = None, self._engine, False
            self._offloader = self._link = self._loss.tracer = self._loss.tape = None


def _room(meter: Meter, limit: float) -> float:
    return limit - meter.read()
