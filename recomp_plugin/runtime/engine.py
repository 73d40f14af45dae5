"""Follow a model's steps: open them, plan them, and report on them when they end."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import UntypedStorage, nn
from torch.optim import Optimizer

from recomp_plugin.config import Options
from recomp_plugin.errors import BudgetError, RecomputeWarning
from recomp_plugin.planning.planbook import Advice, Planbook
from recomp_plugin.planning.planner import Decision, segment_length
from recomp_plugin.planning.timeline import Room
from recomp_plugin.report.plan import Plan, paragraph
from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.runtime import feedback
from recomp_plugin.runtime.budget import Budget
from recomp_plugin.runtime.compiled import Compiled, CompiledStep, inside_compiler
from recomp_plugin.runtime.inspection import ONE_LAYER, announce, inspect_model
from recomp_plugin.runtime.layers import entry_points, find_layers, whole_model
from recomp_plugin.runtime.meter import Meter
from recomp_plugin.runtime.parallel import Parallelism
from recomp_plugin.runtime.signature import Signature, signature_of, tensors_within
from recomp_plugin.runtime.statics import Statics
from recomp_plugin.runtime.step import Step
from recomp_plugin.runtime.updates import Updates
from recomp_plugin.runtime.wrapper import Wrapper, owners_within
from recomp_plugin.tape import internals
from recomp_plugin.tape.storage import storage_of
from recomp_plugin.tape.tape import Quirks

_SETTLED_ENTRIES = 64


class Engine:
    def __init__(
        self,
        model: nn.Module,
        options: Options,
        optimizers: Sequence[Optimizer],
        parallel: Parallelism,
    ) -> None:
        self.model = model
        self.options = options
        self.optimizers = list(optimizers)
        self.parallel = parallel
        self.metrics: dict[str, float] = {}
        self.on_step: Callable[[dict[str, float]], None] | None = None
        self.list_optimizers: Callable[[], Sequence[Optimizer]] = tuple
        self.quirks = Quirks()
        self.in_layer = False
        self._depth = self._model_depth = 0
        self._thread = 0
        self._step: Step | None = None
        self._said: set[str] = set()
        # Entry signatures whose steps needed no trace, unless one ever proved to mean two things.
        self._settled: OrderedDict[Hashable, None] = OrderedDict()
        self._entries_mislead = False
        self._outputs: list[weakref.ref[UntypedStorage]] = []
        self._refusal: BudgetError | None = None
        self._overruns = feedback.Overruns()

        layers = parallel.fit_layers(model, find_layers(model, options.selectors))
        layers = inside_compiler(layers)
        self.statics = Statics(model, self.optimizers, parallel)
        self.budget = Budget(options, self.statics)
        self.meter = Meter(self.statics.device)
        self.segment = segment_length(len(layers)) if options.policy == "sqrt" else 1
        self.planbook = Planbook(options, self.segment)
        self._raise(self.budget.check_setup(self.statics))

        for owner in owners_within(model):
            owner.remove()
            self.warn("twice", "This model was already attached; the new options replace the old.")
        if not layers:
            self.warn("one layer", ONE_LAYER)
        self.plan: Plan | ProvisionalPlan = inspect_model(self, layers)
        announce(self.plan.summary())
        wrapped = layers or inside_compiler(whole_model(model))
        self._wrappers = [
            *(Wrapper(module, name, True, self) for name, module in wrapped),
            *(Wrapper(module, name, False, self) for name, module in entry_points(model, layers)),
        ]
        self.compiled = Compiled(self, self._wrappers, [name for name, _ in layers])
        self._updates = Updates(model)
        self._named = bool(optimizers)

    def remove(self) -> None:
        for wrapper in self._wrappers:
            wrapper.uninstall()
        self.parallel.close()
        self._updates.remove()
        if self._step is not None:
            self._step.close()
        self._wrappers, self._step, self.on_step = [], None, None

    def warn(self, topic: str, message: str) -> None:
        """Warn once on each topic."""
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, RecomputeWarning, stacklevel=2)

    @property
    def in_model(self) -> bool:
        return self._model_depth > 0

    @contextmanager
    def scope(self, entry: str = "", batch: Any = None) -> Iterator[None]:
        """A stretch of the user's code that belongs to one forward, the loss included."""
        if not self._depth:
            self._thread = threading.get_ident()
        self._depth += 1
        try:
            if entry and self._wrappers and not internals.why_not_record():
                self._join_step(entry, (batch,), {}).begin_forward(None, (batch,), {})
            yield
        except BaseException:
            # A traceback keeps the half-built graph alive, and the next forward would join it.
            if self._depth == 1 and self._step is not None and self._step.in_first_forward:
                self._step.close()
            raise
        finally:
            self._depth -= 1
            if not self._depth and self._step is not None:
                self._step.exit_scope()

    def run(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        """Run a wrapped module, with gradients on."""
        if self.in_layer or (self._depth and self._thread != threading.get_ident()):
            return wrapper.forward(*args, **kwargs)
        obstacle = internals.why_not_record()
        if internals.in_backward():
            obstacle = "the model already checkpoints or offloads its activations"
        if obstacle:
            self.warn(obstacle, f"Recomputation steps aside for '{wrapper.name}': {obstacle}.")
            return wrapper.forward(*args, **kwargs)
        if wrapper.enters_compiler:
            self.compiled.notice(wrapper)
        if self._depth:
            return self._run_in_scope(wrapper, args, kwargs)
        with self.scope():
            return self._run_in_scope(wrapper, args, kwargs)

    def _run_in_scope(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        step = self._join_step(wrapper.name, args, kwargs)
        if not self._model_depth:
            step.begin_forward(wrapper, args, kwargs)
        self._model_depth += 1
        self.in_layer = wrapper.is_layer
        try:
            if wrapper.is_layer:
                return step.run_layer(wrapper, args, kwargs)
            result = wrapper.forward(*args, **kwargs)
        finally:
            self.in_layer = False
            self._model_depth -= 1
        if not self._model_depth:
            step.mark(result)
            storages = map(storage_of, tensors_within(result))
            self._outputs = [weakref.ref(s) for s in storages if s is not None]
        return result

    def _join_step(self, entry: str, args: Any, kwargs: Any) -> Step:
        step = self._step
        if step is not None and step.is_open and step.in_scope:
            return step
        if step is not None and step.lost_first_forward:
            step.close()
        if step is None or not step.is_open:
            kind = CompiledStep if self.compiled.applies(step) else Step
            step = self._step = kind(self, entry, signature_of(args, kwargs))
        step.enter_scope()
        return step

    def take_census(self) -> Statics:
        self.statics = Statics(self.model, self.optimizers, self.parallel)
        if self.statics.device != self.meter.device:
            self.meter = Meter(self.statics.device)
            self.budget.measure_device(self.statics)
        return self.statics

    def start_step(self, entry: tuple[str, Signature]) -> tuple[Room, bool]:
        """Start measuring; return the step's room, and whether it may need a trace."""
        unsure = self._entries_mislead or entry not in self._settled
        known = self.optimizers if self._named else self._updates.optimizers
        self.optimizers = list(self.list_optimizers() or known)
        if self.statics.is_stale(self.optimizers):
            self.take_census()
        statics = self.statics
        gradients = statics.gradients_present()
        leftovers = sum(
            {id(s): s.nbytes() for r in self._outputs if (s := r()) is not None}.values()
        )
        # Rounded down to a page, so that a retained loss does not make every room a new one.
        leftovers = leftovers // 4096 * 4096
        present = statics.weights + statics.optimizer_present + statics.communication_present()
        self.meter.start_step(present + gradients + leftovers + entry[1].size)
        room = self.budget.room(statics, not gradients, leftovers)
        return replace(room, stale_gradients=self._updates.gradients_are_stale), unsure

    def advise(self, step: Step) -> Advice:
        advice = self.planbook.advise(step.form, step.dims, step.room)
        if advice.trace and step.tracer is None:
            self._entries_mislead |= not advice.is_exact
        if advice.trace:
            self._settled.pop(step.entry, None)
        else:
            self._settled[step.entry] = None
            if len(self._settled) > _SETTLED_ENTRIES:
                self._settled.popitem(last=False)
        decision = advice.decision
        if decision is not None and not decision.fits and not self.parallel.agrees:
            self._raise(self.budget.check_step(None, decision, self.statics))
        return advice

    def is_constrained(self, decision: Decision) -> bool:
        """Whether memory, and not the policy alone, shaped ``decision`` or soon would."""
        return self.options.has_budget or 2 * decision.profile.total_peak > decision.room.total

    def finish(self, step: Step) -> None:
        """End ``step`` after its backward."""
        self.meter.stop_step()
        self._updates.note_backward(not step.room.fresh_gradients, step.gradients_at_turn > 0)
        step.exit_scope()
        trace = step.tracer.finish() if step.tracer is not None else None
        step.close()
        step.tracer = self._step = None
        advice = step.advice or Advice()
        decision, refusal = advice.decision, None
        if trace is not None and step.form is not None:
            decision, refusal = self._learn(step, trace, decision)
        elif decision is not None:
            refusal = (
                None if decision.fits else self.budget.check_step(None, decision, self.statics)
            )
            if step.lean_calls:
                step.ran = decision.planner.leaner(decision, step.lean_calls)
            if self._overruns.tighten(self, step, decision) or step.left(decision):
                self.planbook.doubt(step.form, step.outgrown and self.is_constrained(decision))
                self._settled.clear()
        if decision is not None:
            self._show(decision)
        self.metrics = feedback.metrics(self, step.ran or decision)
        if self.on_step is not None:
            self.on_step(self.metrics)
        self._raise(refusal)

    def _learn(
        self, step: Step, trace: Any, before: Decision | None
    ) -> tuple[Decision, BudgetError | None]:
        planner = self.planbook.learn(step.form, step.dims, trace)
        statics = self.take_census()
        self.budget.measure_device(statics)
        if before is not None:
            self._overruns.explain(self.budget, before, planner)
        room = self.budget.room(statics, step.room.fresh_gradients, step.room.leftover_bytes)
        room = replace(room, stale_gradients=step.room.stale_gradients)
        decision = self.planbook.lookup(step.form, step.dims, room).decision
        assert decision is not None
        if before is None:
            step.ran = planner.learning(trace.costs(), room)
        elif step.advice is not None and step.advice.is_exact:
            feedback.check_drift(self, before, decision)
        refusal = self.budget.check_step(step.ran, decision, statics)
        if refusal is None and not decision.fits:
            feedback.warn_of_device(self, decision)
        return decision, refusal

    def _show(self, decision: Decision) -> None:
        first = not isinstance(self.plan, Plan)
        if not isinstance(self.plan, Plan) or self.plan.decision is not decision:
            self.plan = Plan(decision)
        if first:
            announce(lambda: f"{self.plan.summary()}\n{paragraph(feedback.SAMPLED)}")

    def _raise(self, refusal: BudgetError | None) -> None:
        """Raise on every rank or on none. A refusal under ``no_sync`` waits for the next sync."""
        refusal, self._refusal = self._refusal or refusal, None
        if refusal is not None and self.options.policy == "none":
            self.warn("none", f"policy='none' drops nothing. {refusal}")
            refusal = None
        if self.parallel.can_agree_now():
            refusal = self.parallel.agree(refusal, self.budget.minimums)
        elif self.parallel.will_agree_later():
            refusal, self._refusal = None, refusal
        if refusal is not None:
            raise refusal
