"""Plan each step from what earlier ones measured, and report on it when it ends.

Invariant: the controller hears of a step through its ``StepResult`` alone, and changes plans and
engines only between steps.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recomp_plugin._torch import patches
from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.settings import autocast_dtype
from recomp_plugin.budget.guard import Finished, Guard
from recomp_plugin.budget.headroom import is_out_of_memory
from recomp_plugin.budget.watch import StepWatch
from recomp_plugin.config import Options
from recomp_plugin.devices.meter import Peak
from recomp_plugin.engines.choice import Engines
from recomp_plugin.errors import BudgetError, ConfigError
from recomp_plugin.loss_head.step import HeadRules
from recomp_plugin.model.wrapper import Wrapper
from recomp_plugin.offload.links import Link, can_wait_for_device, open_link
from recomp_plugin.parallel.notices import Notices
from recomp_plugin.parallel.parallelism import Parallelism
from recomp_plugin.planning.cache import PlanCache, touch
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.planner import Prediction, segment_length
from recomp_plugin.planning.shapes import Dims
from recomp_plugin.planning.step_plan import StepPlan, StepResult, learning_plan
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.planning.trace import Trace
from recomp_plugin.step import feedback
from recomp_plugin.step.clock import Clock
from recomp_plugin.step.context import StepContext
from recomp_plugin.step.forwards import outstanding_bytes
from recomp_plugin.step.reporter import Reporter
from recomp_plugin.step.step import Equipment
from recomp_plugin.step.threads import Threads
from recomp_plugin.tape.borrowed import weights_of
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tape.tape import ObservedHazards, Tape
from recomp_plugin.tiles.need import LayerCall, Need
from recomp_plugin.tiles.tiling import Tiling
from recomp_plugin.tracing.repeats import generator_digest, note_other_draws
from recomp_plugin.tracing.signature import Signature
from recomp_plugin.tracing.tracer import Tracer

_SETTLED_ENTRIES = 64
_LOGIT_BYTES = 4


class Controller:
    def __init__(
        self,
        model: nn.Module,
        options: Options,
        list_optimizers: Callable[[], Sequence[Optimizer]],
        parallel: Parallelism,
        layers: Named,
        holds_gradients: bool = False,
    ) -> None:
        self.model = model
        self.options = options
        self.notices = Notices()
        self._parallel = parallel
        self._segment = segment_length(len(layers)) if options.rules.has_segments else 1
        self._plans = PlanCache(options, self._segment)
        self.engines, self.reporter = Engines(options), Reporter()
        guard = self.guard = Guard(
            model, options, list_optimizers, parallel, self._plans, self.notices
        )
        guard.budget.holds_gradients, guard.on_update = holds_gradients, self.reporter.note_peak
        self._clock = Clock(guard.statics.device)
        self._plans.reprice(self.engines.current.host_seconds)
        self._first_plans = {traces: learning_plan(options, traces) for traces in (False, True)}
        self._hazards = ObservedHazards(
            kernels=KnownKernels(options.vouched), weights=weights_of(model)
        )
        self.tiles = Need(model, layers, options, self._hazards.kernels)
        guard.budget.tile_saving = self.tiles.saving
        guard.budget.kept_without_tiles = self.tiles.kept_without
        self._link: Link | None = None
        self.vocabulary = 0
        device = self.guard.statics.device
        if options.offloads and (device.is_asynchronous or not can_wait_for_device(options)):
            self._link = open_link(options, device)
        self._threads = Threads()
        # Whether the plans were made while random operators could still be replayed.
        self._plans_redraw = True
        # The plan of the step that has begun and not ended; and the dims of the last to be planned.
        self._unfinished: Prediction | None = None
        self._dims: Dims | None = None
        # Input signatures that need no tracing. Off for good once one hides two layer shapes.
        self._settled: OrderedDict[Hashable, None] = OrderedDict()
        self._entries_mislead = False
        self._release_overrides = weakref.finalize(
            self, patches.COMPOSITE_OVERRIDES.release, id(self)
        )
        self._change_engine()
        self._raise(self.guard.budget.check_setup(self.guard.statics))

    def close(self) -> None:
        self._parallel.close()
        self.guard.close()
        self._release_overrides()
        self.reporter.on_step = self._link = None

    def _change_engine(self) -> None:
        try:
            if self.engines.change_over():
                self._plans.reprice(self.engines.current.host_seconds)
                self.reporter.note_change_of_engine()
        except ConfigError as error:
            way_out = "Pass engine='python' to do without."
            rough = self.guard.counting.shortfall * (not self.options.has_budget)
            message = f"Training goes on with the slower Python engine. {error} {way_out} {rough}"
            self.notices.warn("build", message.strip())

    def _take_census(self) -> None:
        before = self.guard.statics.form
        self.guard.take_census()
        self._hazards.weights, statics = weights_of(self.model), self.guard.statics
        if statics.form != before:
            self._settled.clear()
        if statics.device is not self._clock.device:
            self._clock = Clock(statics.device)

    def open_step(
        self, entry: str, signature: Signature
    ) -> tuple[StepContext, Equipment, Tracer | None]:
        """Start measuring. The step's plan comes later, from ``plan_step``."""
        guard, options = self.guard, self.options
        if self.engines.is_building:
            self._change_engine()
        if guard.counting.has_news or guard.statics.is_stale(guard.updates.optimizers()):
            self._take_census()
        self._clock.start()
        statics, device, outstanding = guard.statics, guard.statics.device, outstanding_bytes()
        guard.headroom.note_start(device.read(), self._unfinished)
        self._unfinished, guard.budget.inputs = None, signature
        if outstanding:
            outstanding = _round_up(outstanding) * options.has_budget
        limits = guard.begin_step(outstanding)
        if self._plans.is_empty:
            self._settled.clear()
        # Only a learning step makes sure of each draw.
        must_learn = self._threads.are_more() and self._hazards.draws and not device.is_asynchronous
        if options.offloads and (self._link is None or self._link.device is not device):
            self._link = open_link(options, device)
        tape = Tape(device, self._parallel.regathers_weights, self._hazards)
        traces = must_learn or self._entries_mislead or (entry, signature) not in self._settled
        device_limit = None if options.has_budget else guard.budget.device_limit
        assert guard.watch is not None
        equipment = Equipment(
            tape,
            self.engines.current,
            guard.watch,
            self._clock,
            HeadRules.of(self.vocabulary, limits, device_limit, options.exact),
            self.engines.python_layers,
            self._segment,
            self._parallel.allows_checkpoints and self._segment == 1,
            self._link,
            self.tiles.tiling,
            self._make_room_to_learn,
            self._parallel.after_layer,
        )
        plan = self._first_plans[traces]
        fields = entry, signature, limits, plan, traces, outstanding, must_learn
        tracer = Tracer(tape, statics.storage_ids(), guard.meter) if traces else None
        return StepContext(*fields), equipment, tracer

    def _make_room_to_learn(self, layer: Signature) -> None:
        guard, logits = self.guard, _LOGIT_BYTES * layer.rows * self.vocabulary
        guard.headroom.make_room_to_learn(
            guard.meter, guard.budget.device_limit, layer.size, logits
        )

    def note_failure(self, context: StepContext, error: BaseException) -> None:
        if context.plan.prediction is not None and is_out_of_memory(error):
            self.guard.headroom.note_failure(context.plan.prediction)

    def _with_room(self, context: StepContext, limits: MemoryLimits) -> MemoryLimits:
        return self.guard.surprises.applied(limits, context.dims, context.signature.size)

    def plan_step(
        self,
        context: StepContext,
        first: Wrapper | None,
        signature: Signature,
        args: Any,
        kwargs: Any,
    ) -> StepPlan:
        """The plan for a step whose ``first`` layer is being called with these arguments.

        There is none if the compiler takes the layers in from outside.
        """
        statics, budget = self.guard.statics, self.guard.budget
        flags, autocast = statics.device.kernel_flags(), autocast_dtype(statics.device.torch_device)
        modes = (first.module if first else self.model).training, autocast, flags, statics.form
        place = first and (first.name, first.uncompiled is None)
        context.form = context.entry, context.signature.form, place, signature.form, modes
        context.dims = context.signature.dims + signature.dims
        limits = self.guard.surprises.applied(context.limits, context.dims, context.signature.size)
        call = args, kwargs, statics.device, autocast
        may_tile = self.tiles.tiling is not None and first is not None
        tiles = may_tile and self._needs_tiles(context, limits, LayerCall(*call))
        if tiles:  # Steps with tiles are traced and planned apart from those without.
            context.form = context.form, Tiling
            self.tiles.prepare(LayerCall(*call))
        plan = self._plans.plan(context.form, context.dims, limits)
        if plan.traces and first is not None:
            self.tiles.note_example(LayerCall(*call))
        shapes_change, self._dims = self._dims != context.dims, context.dims
        if context.must_learn:
            plan = self._first_plans[True]
        elif plan.prediction is not None and plan.is_constrained:
            peak = budget.predicted(plan.prediction, statics)
            if self.guard.headroom.make_room(
                statics.device, peak, budget.device_limit, shapes_change
            ):
                context.limits = self._limits_now(context)
                plan = self._plans.lookup(context.form, context.dims, context.limits)
        plan = replace(plan, tiles=True) if tiles else plan
        context.plan, self._unfinished = plan, plan.prediction
        entry = context.entry, context.signature
        if plan.traces:
            self._entries_mislead |= not (context.can_trace or plan.is_exact)
            self._settled.pop(entry, None)
        else:
            self._settled[entry] = None
            touch(self._settled, entry, _SETTLED_ENTRIES)
        if plan.prediction is not None and not plan.prediction.fits and not self._parallel.agrees:
            self._raise(self.guard.budget.check_step(plan.prediction, statics))
        return plan

    def _needs_tiles(self, context: StepContext, limits: MemoryLimits, call: LayerCall) -> bool:
        whole = self._plans.lookup(context.form, context.dims, limits).prediction
        if whole is not None:
            return not whole.fits
        # What fits by a trace must fit by the estimate too, which is a little higher.
        room = (1 + MemoryLimits.margin / 2) * limits.for_activations() - self.guard.meter.read()
        first = call.first
        if first.dim() and math.prod(first.shape[:-1]) * self.vocabulary * first.itemsize > room:
            # Logits that are never made change bits anyway, so allow for what may come: copies of
            # the projection's factors if the caller holds them, and a tied weight's gradient.
            room -= first.nbytes + 2 * self.vocabulary * first.shape[-1] * first.itemsize
        return self.tiles.are_needed(context.form, call, room)

    def learn(self, context: StepContext, result: StepResult) -> None:
        """Take in a finished step, report on it, and raise if no plan can meet the budget."""
        start, guard = time.perf_counter() - result.closing_seconds, self.guard
        watch, device, self._unfinished = guard.end_step(), guard.statics.device, None
        guard.updates.note_backward(
            not context.limits.fresh_gradients, context.gradients_at_backward > 0
        )
        self.engines.learn(result)
        if result.offload_failure is not None:
            self._raise(None)  # The other ranks are waiting to hear.
            raise ConfigError(f"{result.offload_failure} This step's gradients are whole.")
        if self._hazards.notices_modes:
            patches.COMPOSITE_OVERRIDES.hold(id(self))
        if result.shrank:
            self._plans.note_variation(context.form)
        # Planning is the longest stretch in which this thread draws nothing.
        watches = result.trace is not None and self._hazards.draws
        digest = generator_digest(device, self._hazards) if watches else None
        planned, ran, refusal = self._review(context, result, watch)
        if digest is not None:
            note_other_draws(device, self._hazards, digest)
        if self._hazards.shares_generator and self._plans_redraw:
            self._plans_redraw = False
            guard.surprises.forget_traces()
        if self._plans.awaits_trace(context.form):
            self._settled.clear()
        if planned is not None:
            self.reporter.show(planned, self.engines.use(result), guard)
        spent = time.perf_counter() - start
        if device.is_asynchronous:  # The device may hide it, as the clock will find.
            self._clock.closing, spent = spent * (result.trace is None), 0.0
        self.reporter.log(feedback.metrics(result, spent, ran, guard, self.options))
        self._raise(refusal)

    def _review(
        self, context: StepContext, result: StepResult, watch: StepWatch
    ) -> tuple[Prediction | None, Prediction | None, BudgetError | None]:
        """What later steps of this shape will do, what this one did, and any refusal."""
        guard, plan, refusal = self.guard, context.plan, None
        planned = ran = plan.prediction
        usage = watch.usage()
        guard.peak = max(guard.peak, usage.peak.total)
        if result.outgrown:
            guard.budget.note_growth(usage.growth, guard.statics)
        if result.trace is not None and context.form is not None:
            ran = self._learn_trace(context, result.trace)
            lasting = guard.note_lasting(usage.left, ran)
            usage = watch.usage(lasting)
            guard.surprises.take_in_trace(context.form)
            planned, ran, refusal = self._plan_from_trace(context, ran, usage.peak, lasting)
        elif planned is not None:
            if result.lean_calls:
                ran = planned.planner.leaner(planned, result.lean_calls)
            if not (planned.fits and guard.budget.is_checked):
                refusal = guard.budget.check_step(planned, guard.statics)
            if result.departed:
                self._plans.request_retrace(context.form, result.outgrown and plan.is_constrained)
        if ran is not None:
            fields = context.form, context.dims, context.signature.size, ran
            is_short = result.calls < len(plan.calls)
            kept = max(0, min(usage.kept, ran.kept_bytes)) if is_short else ran.kept_bytes
            flags = result.trace is not None, plan.prediction is None, context.is_preparing
            refusal = refusal or guard.review(Finished(*fields, kept, *flags), usage)
        return planned, ran, refusal

    def note_later_backward(self) -> None:
        """Another backward has run through the graph that the last step kept."""
        refusal = self.guard.review_later_backward()
        self.reporter.note_peak(self.guard.peak)
        self._raise(refusal)

    def _limits_now(self, context: StepContext) -> MemoryLimits:
        old, guard = context.limits, self.guard
        passing = old.fresh_gradients, old.leftover_bytes, old.stale_gradients
        limits = guard.budget.limits(guard.statics, *passing, context.outstanding_bytes)
        return self._with_room(context, limits)

    def _learn_trace(self, context: StepContext, trace: Trace) -> Prediction:
        """Return the course that the traced step took."""
        self._take_census()
        guard = self.guard
        guard.budget.follow_device(guard.statics, guard.meter)
        limits, untraced = self._limits_now(context), guard.statics.communication
        return self._plans.learn(
            context.form, context.dims, trace, limits, untraced, guard.lasting_recurs
        )

    def _plan_from_trace(
        self, context: StepContext, ran: Prediction, peak: Peak, lasting: int
    ) -> tuple[Prediction, Prediction, BudgetError | None]:
        before, limits = context.plan.prediction, self._limits_now(context)
        budget, statics = self.guard.budget, self.guard.statics
        planned = self._plans.lookup(context.form, context.dims, limits).prediction
        assert planned is not None
        ran = ran.planner.same_choices(ran, ran.costs, limits if before else limits.for_leanest())
        if before is not None and context.plan.is_exact:
            feedback.check_drift(self.notices, before, planned)
        # A learning step that held its logits could have done without, so it sets no minimum.
        had_choice = not self.options.exact and ran.loss_head is LossHead.RESIDENT
        binds = before is None and not had_choice
        is_over = not planned.fits or (binds and budget.overrun(peak) is not None)
        if is_over and not context.plan.tiles and self.tiles.would_help(context.form, ran):
            self._settled.clear()
            return planned, ran, None
        refusal = budget.check_step(planned, statics, *((ran, peak, lasting) if binds else ()))
        if refusal is None:
            feedback.warn_of_layers(self.notices, planned)
        if refusal is None and not planned.fits:
            feedback.warn_of_device(self.notices, budget, planned, statics)
        return planned, ran, refusal

    def _raise(self, refusal: BudgetError | None) -> None:
        if refusal is not None and not self.options.rules.recomputes:
            self.notices.warn("none", f"policy='{self.options.policy}' drops nothing. {refusal}")
            refusal = None
        device = self.guard.statics.device.torch_device
        if (
            agreed := self._parallel.agree(refusal, self.guard.budget.minimums, device)
        ) is not None:
            self.guard.was_refused = True
            raise agreed


def _round_up(size: int) -> int:
    """By 3 to 6%, which also leaves the step that holds these bytes its own margin."""
    shift = max(0, size.bit_length() - 6)
    return (size >> shift) + 2 << shift
