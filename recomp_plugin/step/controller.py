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
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from recomp_plugin._torch import patches
from recomp_plugin._torch.tensors import Deferred
from recomp_plugin.budget.headroom import Headroom, is_out_of_memory
from recomp_plugin.budget.limits import Budget
from recomp_plugin.budget.overruns import Overruns
from recomp_plugin.budget.statics import Statics
from recomp_plugin.budget.updates import Updates
from recomp_plugin.budget.usage import usage_of
from recomp_plugin.compiled.plans import Setting
from recomp_plugin.config import Options
from recomp_plugin.devices.meter import Meter
from recomp_plugin.engines.choice import Engines
from recomp_plugin.errors import BudgetError, ConfigError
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
from recomp_plugin.sizes import MIB
from recomp_plugin.step import feedback
from recomp_plugin.step.clock import Clock
from recomp_plugin.step.context import StepContext
from recomp_plugin.step.forwards import outstanding_bytes
from recomp_plugin.step.reporter import Reporter
from recomp_plugin.step.step import Equipment
from recomp_plugin.step.threads import Threads
from recomp_plugin.tape.borrowed import weights_of
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tape.storage import storage_of
from recomp_plugin.tape.tape import ObservedHazards, Tape
from recomp_plugin.tracing.repeats import generator_digest, note_other_draws
from recomp_plugin.tracing.signature import Signature
from recomp_plugin.tracing.tracer import Tracer

_SETTLED_ENTRIES = 64
# With no budget, a learning step takes the loss in blocks if the three tensors of the logits' size
# that it would hold need a tenth of the device.
_LARGE_LOGITS = 0.1 / 3
# And of the activations that a budget allows.
_LARGE_IN_A_BUDGET = 0.002
_LOGIT_BYTES = 4


class Controller:
    def __init__(
        self,
        model: nn.Module,
        options: Options,
        list_optimizers: Callable[[], Sequence[Optimizer]],
        parallel: Parallelism,
        layer_count: int,
        holds_gradients: bool = False,
    ) -> None:
        self.model = model
        self.options = options
        self.notices = Notices()
        self._parallel = parallel
        self.updates = Updates(model, list_optimizers)
        self.statics = Statics(model, self.updates.optimizers(), parallel)
        self._headroom = Headroom(self.notices)
        self.budget = Budget(options, self.statics, self._headroom)
        self.budget.holds_gradients = holds_gradients
        self.engines = Engines(options)
        self.reporter = Reporter()
        self._meter, self._clock = Meter(self.statics.device), Clock(self.statics.device)
        self._segment = segment_length(layer_count) if options.rules.has_segments else 1
        self._plans = PlanCache(options, self._segment)
        self._plans.reprice(self.engines.current.host_seconds)
        self._first_plans = {traces: learning_plan(options, traces) for traces in (False, True)}
        self._hazards = ObservedHazards(
            kernels=KnownKernels(options.vouched), weights=weights_of(model)
        )
        self._overruns = Overruns(self.budget, self.notices, self._plans)
        self._link: Link | None = None
        self._offloads = options.offloads
        self.vocabulary = 0
        device = self.statics.device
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
        self._outputs: list[weakref.ref[UntypedStorage]] = []
        self._release_overrides = weakref.finalize(
            self, patches.COMPOSITE_OVERRIDES.release, id(self)
        )
        self._change_engine()
        self._raise(self.budget.check_setup(self.statics))

    def close(self) -> None:
        self._parallel.close()
        self.updates.remove()
        self._release_overrides()
        self.reporter.on_step = self._link = None

    def _change_engine(self) -> None:
        try:
            if self.engines.change_over():
                self._plans.reprice(self.engines.current.host_seconds)
                self.reporter.note_change_of_engine()
        except ConfigError as error:
            self.notices.warn("build", f"Training goes on with the slower Python engine. {error}")

    def _take_census(self) -> Statics:
        before = self.statics.form
        self.statics = Statics(self.model, self.updates.optimizers(), self._parallel)
        self._hazards.weights = weights_of(self.model)
        if self.statics.form != before:
            self._settled.clear()
        if self.statics.device is not self._meter.device:
            self._meter, self._clock = Meter(self.statics.device), Clock(self.statics.device)
            self.budget.measure_device(self.statics)
        return self.statics

    def note_outputs(self, outputs: list[Tensor]) -> None:
        """The caller may hold these through the next step's forward."""
        self._outputs = [weakref.ref(s) for s in map(_memory_of, outputs) if s is not None]

    def open_step(
        self, entry: str, signature: Signature, is_compiled: bool
    ) -> tuple[StepContext, Equipment]:
        """Start measuring. The step's plan comes later, from ``plan_step``."""
        if self.engines.is_building:
            self._change_engine()
        if self.statics.is_stale(self.updates.optimizers()):
            self._take_census()
        self._clock.start()
        statics, meter, device = self.statics, self._meter, self.statics.device
        gradients, leftovers = statics.gradients_present(), _bytes_alive(self._outputs)
        known = statics.weights + statics.optimizer_present + statics.communication_present()
        reading = meter.start_step(
            known + signature.size, gradients + leftovers, self._clock.seconds
        )
        self.budget.holds_gradients |= gradients > 0
        self._headroom.note_start(reading, self._unfinished)
        self._unfinished = None
        if device.counts_only_tensors:
            self.budget.note_other(reading.allocated - known - gradients - leftovers)
        # Both are rounded, so that a retained loss does not make every limit a new one.
        outstanding = outstanding_bytes()
        if outstanding:  # A compiled layer's level never comes down again.
            outstanding = _round_up(outstanding) * (self.options.has_budget and not is_compiled)
        stale = self.updates.gradients_are_stale
        limits = self.budget.limits(
            statics, not gradients, leftovers >> 12 << 12, stale, outstanding
        )
        # Only a learning step makes sure of each draw.
        must_learn = self._threads.are_more() and self._hazards.draws and not device.is_asynchronous

        if self._offloads and (self._link is None or self._link.device is not device):
            self._link = open_link(self.options, device)
        tape = Tape(device, self._parallel.regathers_weights, self._hazards, meter.sample)
        # A tracer would see compiled code as one opaque operator.
        traces = not is_compiled and (
            must_learn or self._entries_mislead or (entry, signature) not in self._settled
        )
        equipment = Equipment(
            tape,
            self.engines.current,
            meter,
            Tracer(tape, statics.storage_ids(), meter) if traces else None,
            self.engines.python_layers,
            self._segment,
            _LARGE_LOGITS * self.budget.device_limit
            if not self.options.has_budget
            else _LARGE_IN_A_BUDGET * limits.for_activations(signature.size),
            is_compiled,
            statics.communication,
            self._link,
            math.inf if self.options.exact else limits.for_activations(signature.size),
            self._clock,
            self._make_room_to_learn,
            self._parallel.after_layer,
            self._parallel.allows_checkpoints and self._segment == 1,
            self.vocabulary,
        )
        plan = self._first_plans[traces]
        context = StepContext(
            entry,
            signature,
            limits,
            plan,
            traces,
            is_compiled,
            self._outputs,
            outstanding,
            must_learn,
        )
        return context, equipment

    def _make_room_to_learn(self, layer: Signature) -> None:
        logits = _LOGIT_BYTES * layer.rows * self.vocabulary
        self._headroom.make_room_to_learn(self._meter, self.budget.device_limit, layer.size, logits)

    def passing_bytes(self, context: StepContext) -> tuple[int, int]:
        """The gradients now; and those with what is left of the last step's outputs."""
        gradients = self.statics.gradients_present()
        return gradients, gradients + _bytes_alive(context.leftovers)

    def note_failure(self, context: StepContext, error: BaseException) -> None:
        if context.plan.prediction is not None and is_out_of_memory(error):
            self._headroom.note_failure(context.plan.prediction)

    def autocast_dtype(self) -> torch.dtype | None:
        kind = self.statics.device.torch_device.type
        autocasts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if autocasts else None

    def setting(self, context: StepContext) -> Setting:
        statics = self.statics
        return Setting(statics.device, self.autocast_dtype(), statics.form, context.limits)

    def plan_step(self, context: StepContext, first: Wrapper, signature: Signature) -> StepPlan:
        """The plan for a step whose ``first`` layer is being called with ``signature``."""
        statics, budget = self.statics, self.budget
        flags = statics.device.kernel_flags()
        modes = first.module.training, self.autocast_dtype(), flags, statics.form
        context.form = context.entry, context.signature.form, first.name, signature.form, modes
        context.dims = context.signature.dims + signature.dims
        plan = self._plans.plan(context.form, context.dims, context.limits)
        shapes_change, self._dims = self._dims != context.dims, context.dims
        if context.must_learn:
            plan = self._first_plans[True]
        elif plan.prediction is not None and plan.is_constrained:
            peak = budget.predicted(plan.prediction, statics)
            if self._headroom.make_room(statics.device, peak, budget.device_limit, shapes_change):
                context.limits = self._limits_now(context)
                plan = self._plans.lookup(context.form, context.dims, context.limits)
        context.plan, self._unfinished = plan, plan.prediction
        entry = context.entry, context.signature
        if plan.traces:
            self._entries_mislead |= not (context.can_trace or plan.is_exact)
            self._settled.pop(entry, None)
        else:
            self._settled[entry] = None
            touch(self._settled, entry, _SETTLED_ENTRIES)
        if plan.prediction is not None and not plan.prediction.fits and not self._parallel.agrees:
            self._raise(self.budget.check_step(None, plan.prediction, self.statics))
        return plan

    def learn(self, context: StepContext, result: StepResult) -> None:
        """Take in a finished step, report on it, and raise if no plan can meet the budget."""
        start, plan = time.perf_counter() - result.closing_seconds, context.plan
        context.output_bytes, self._unfinished = _bytes_alive(self._outputs), None
        self.updates.note_backward(
            not context.limits.fresh_gradients, context.gradients_at_backward > 0
        )
        self.engines.learn(result)
        if result.offload_failure is not None:
            self._raise(None)  # The other ranks are waiting to hear.
            raise ConfigError(f"{result.offload_failure} This step's gradients are whole.")
        if self._hazards.notices_modes:
            patches.COMPOSITE_OVERRIDES.hold(id(self))
        if result.outgrown:
            self.budget.note_growth(result.growth, self.statics)
        if result.shrank:
            self._plans.note_variation(context.form)
        # What later steps of this shape will do, and what this one did.
        planned = ran = plan.prediction
        refusal = None
        # Planning is the longest stretch in which this thread draws nothing.
        watches = result.trace is not None and self._hazards.draws
        digest = generator_digest(self.statics.device, self._hazards) if watches else None
        if result.trace is not None and context.form is not None:
            ran = self._learn_trace(context, result.trace)
        elif planned is not None and result.lean_calls:
            ran = planned.planner.leaner(planned, result.lean_calls)
        usage = usage_of(context, result, ran, self.statics)
        if result.trace is not None and ran is not None:
            if self.statics.device.counts_only_tensors:
                self.budget.note_other(self.budget.other_allocated_bytes + usage.lasting)
            planned, ran, refusal = self._plan_from_trace(context, ran)
        elif planned is not None:
            if not planned.fits:
                refusal = self.budget.check_step(None, planned, self.statics)
            if result.departed:
                self._plans.request_retrace(context.form, result.outgrown and plan.is_constrained)
        if refusal is None and ran and self.budget.sizes and self.options.rules.recomputes:
            refusal = self._overruns.review(context, result, ran, usage, self.statics)
        note_other_draws(self.statics.device, self._hazards, digest)
        if self._hazards.shares_generator and self._plans_redraw:
            self._plans_redraw = False
            self._plans.forget()
        if self._plans.awaits_trace(context.form):
            self._settled.clear()
        if planned is not None:
            self.reporter.show(planned, self.engines.use(result, context.is_compiled))
        spent = time.perf_counter() - start
        if self.statics.device.is_asynchronous:  # The device may hide it, as the clock will find.
            self._clock.closing, spent = spent * (result.trace is None), 0.0
        metrics = feedback.metrics(result, usage.total, spent, ran, self.budget, self.statics)
        if self.options.offload is not None:
            metrics["recompute/offloaded_mib"] = result.offloaded_bytes / MIB
        self.reporter.log(metrics)
        self._raise(refusal)

    def _limits_now(self, context: StepContext) -> MemoryLimits:
        old = context.limits
        passing = old.fresh_gradients, old.leftover_bytes, old.stale_gradients
        return self.budget.limits(self.statics, *passing, context.outstanding_bytes)

    def _learn_trace(self, context: StepContext, trace: Trace) -> Prediction:
        """Return the course that the traced step took."""
        statics = self._take_census()
        self.budget.measure_device(statics)
        noise = statics.device.noise(trace.records([call.offloaded for call in trace.calls]))
        limits = self._limits_now(context)
        return self._plans.learn(
            context.form, context.dims, trace, limits, noise, statics.communication
        )

    def _plan_from_trace(
        self, context: StepContext, ran: Prediction
    ) -> tuple[Prediction, Prediction, BudgetError | None]:
        """The plan for this shape from now on, the traced step's own course, and any refusal."""
        before, limits = context.plan.prediction, self._limits_now(context)
        planned = self._plans.lookup(context.form, context.dims, limits).prediction
        assert planned is not None
        ran = ran.planner.same_choices(ran, ran.costs, limits if before else limits.for_leanest())
        if before is not None and context.plan.is_exact:
            feedback.check_drift(self.notices, before, planned)
        # A learning step that held its logits could have done without, so it sets no minimum.
        had_choice = not self.options.exact and ran.loss_head is LossHead.RESIDENT
        binds = before is None and not had_choice
        refusal = self.budget.check_step(ran if binds else None, planned, self.statics)
        if refusal is None and before is None and had_choice:
            feedback.warn_of_guess(self.notices, ran)
        if refusal is None:
            feedback.warn_of_layers(self.notices, planned)
        if refusal is None and not planned.fits:
            feedback.warn_of_device(self.notices, self.budget, planned, self.statics)
        return planned, ran, refusal

    def _raise(self, refusal: BudgetError | None) -> None:
        if refusal is not None and not self.options.rules.recomputes:
            self.notices.warn("none", f"policy='{self.options.policy}' drops nothing. {refusal}")
            refusal = None
        device = self.statics.device.torch_device
        if (agreed := self._parallel.agree(refusal, self.budget.minimums, device)) is not None:
            raise agreed


def _memory_of(tensor: Tensor) -> Any:
    return tensor.cell if isinstance(tensor, Deferred) else storage_of(tensor)


def _bytes_alive(storages: Sequence[weakref.ref[UntypedStorage]]) -> int:
    alive = set(map(weakref.ref.__call__, storages)) - {None}
    return sum(map(methodcaller("nbytes"), alive))


def _round_up(size: int) -> int:
    """By 3 to 6%, which also leaves the step that holds these bytes its own margin."""
    shift = max(0, size.bit_length() - 6)
    return (size >> shift) + 2 << shift
