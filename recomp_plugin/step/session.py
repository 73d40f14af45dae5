"""Turn calls of a model's wrappers and of ``backward`` into steps.

The session decides where a step begins and ends. It asks the controller for the step's plan, and
hands it the result. Invariant: at most one step is open, and only on one thread's forward.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from recomp_plugin._torch import patches
from recomp_plugin._torch.autograd import BackwardPass, current_pass, next_node_number
from recomp_plugin._torch.listeners import backward_listeners, current, open_tapes
from recomp_plugin._torch.modes import ALREADY_CHECKPOINTS, why_not_record
from recomp_plugin._torch.modules import Named
from recomp_plugin.budget.headroom import is_out_of_memory
from recomp_plugin.compiled.compiler import Compiler
from recomp_plugin.compiled.variants import Variant
from recomp_plugin.errors import BudgetError
from recomp_plugin.loss_head.projection import end_late_reads
from recomp_plugin.loss_head.teacher import TeacherWatch
from recomp_plugin.model.layers import entry_points, inside_compiler, vocabulary_of, whole_model
from recomp_plugin.model.takeover import Takeover
from recomp_plugin.model.wrapper import Wrapper
from recomp_plugin.offload.demand import Demand
from recomp_plugin.step.context import BATCH, StepContext
from recomp_plugin.step.controller import Controller
from recomp_plugin.step.evaluation import Evaluation, widest_outside
from recomp_plugin.step.forwards import Forwards, forget_outstanding
from recomp_plugin.step.step import Step
from recomp_plugin.tracing.signature import Signature, signature_of

# The name of a graph that has taken layers in from outside.
_INLINED = "compiled graph"
_NO_ARGUMENTS = signature_of((), {})
# The first layer with its arguments, by which a step is planned; or none, for compiled layers.
_FirstCall = tuple[Wrapper | None, Signature, Any, Any]
_AT_ENTRY: _FirstCall = None, _NO_ARGUMENTS, (), {}


class Session:
    def __init__(self, controller: Controller, layers: Named) -> None:
        """With no ``layers``, the whole model is one."""
        self._step: Step | None = None
        self._context: StepContext | None = None
        self._controller = controller
        # Of a finished step whose backward has kept the graph.
        self._kept: Forwards | None = None
        self._in_layer = False
        self._teacher = TeacherWatch()
        # Whether a scope is open that began with gradients on.
        self._scope_trains = False
        # Of scopes, and of calls of wrappers.
        self._depth = self._model_depth = 0
        self._thread = 0
        model = controller.model
        wrapped = layers or inside_compiler(whole_model(model))
        names = [name for name, _ in wrapped]
        self.compiler = Compiler(
            self,
            controller.options,
            controller.notices,
            lambda: controller.guard.statics.device,
            names,
        )
        self._graphs_compiled = 0
        self._wrappers = [
            *(Wrapper(module, name, True, self) for name, module in wrapped),
            *(Wrapper(module, name, False, self) for name, module in entry_points(model, layers)),
        ]
        controller.vocabulary = vocabulary_of(model, wrapped)
        width = widest_outside(model, wrapped)
        self.evaluation = Evaluation(controller.guard, controller.options, width, controller.tiles)
        self._demand = None
        if controller.options.offloads and layers:
            self._demand = Demand(layers, controller.options, controller.guard.room_before_failure)
        self._takeover = None
        if controller.options.rules.recomputes:
            self._takeover = Takeover(model, wrapped, controller.notices)
        self._listener = weakref.ref(self, _stop_listening)
        backward_listeners.append(self._listener)
        forget_outstanding()

    def remove(self) -> None:
        for wrapper in self._wrappers:
            wrapper.remove()
        if self._takeover is not None:
            self._takeover.remove()
        self.compiler.remove()
        _stop_listening(self._listener)
        if self._step is not None:
            self._step.close()
        self._note_kept(None)
        self.evaluation.make_way()
        self._controller.close()
        forget_outstanding()
        self._wrappers, self._step = [], None

    def __del__(self) -> None:
        if self._step is not None:
            self._step.close()
        self._note_kept(None)

    def _note_kept(self, forwards: Forwards | None) -> None:
        if forwards is not None:
            patches.BACKWARD_ENTRY.hold(forwards)
        if self._kept is not None:
            patches.BACKWARD_ENTRY.release(self._kept)
        self._kept = forwards

    @contextmanager
    def scope(self, batch: Any = None) -> Iterator[None]:
        """A stretch of the user's code that belongs to one forward, the loss included."""
        depth, trains = self._depth, self._scope_trains
        try:
            self._enter_scope()
            self._scope_trains = torch.is_grad_enabled() and bool(self._wrappers)
            if batch is not None and self._scope_trains and not why_not_record():
                self._begin_call(self._join_step(BATCH, (batch,), {}), None, (batch,), {})
            elif self._scope_trains and not (depth or (self._step and self._step.is_open)):
                if self.evaluation.head is not None:
                    self.evaluation.make_way()
                end_late_reads()
                self._controller.guard.begin_block()
            if self._scope_trains and not depth and self._controller.options.rules.recomputes:
                self._teacher.listen(self._controller.vocabulary, self._join_for_teacher)
            elif not (depth or torch.is_grad_enabled()) and self._wrappers:
                self.evaluation.expect_teacher()
            yield
        except BaseException as error:
            self._abandon_scope(depth, error)
            raise
        finally:
            self._depth, self._scope_trains = depth, trains
            if not depth:
                self._teacher.stop()
                self._controller.guard.end_block()
            if not depth and (self.evaluation.head is not None or not torch.is_grad_enabled()):
                self.evaluation.end()
            if not depth and self._step is not None:
                self._step.end_forward()

    def _enter_scope(self) -> None:
        if not self._depth:
            self._thread = threading.get_ident()
        self._depth += 1

    def _abandon_scope(self, depth: int, error: BaseException) -> None:
        """A traceback keeps the half-built graph alive, and the next forward would join it."""
        if not depth and self._step is not None and self._step.forwards.in_first:
            self._step.close()
        if self._context is not None:
            self._note_failure(self._context, error)

    def _note_failure(self, context: StepContext, error: BaseException) -> None:
        self._controller.note_failure(context, error)
        lacks_room = isinstance(error, BudgetError) or is_out_of_memory(error)
        if self._demand is not None and lacks_room and context.plan.prediction is None:
            self._demand.explain(error)

    def run_without_gradients(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        # Inside a layer, its recorder sees the writes.
        if current.layer is not None:
            return wrapper.original(*args, **kwargs)
        self._teacher.stop()
        forward, step = wrapper.original, self._step
        if self._opens_step_for_pass():
            step = self._join_step(f"{wrapper.name}, without gradients", args, kwargs)
        is_running = step is not None and step.forwards.running is not None
        if is_running and step is not None and (step.is_planned or not self._is_evaluating()):
            if self._takes_pass():
                forward = functools.partial(step.run_pass, forward)
        elif self._controller.options.rules.recomputes and current_pass() == -1:
            is_enclosed = self._depth > 0 and self._thread == threading.get_ident()
            forward = functools.partial(self.evaluation.run, wrapper, is_enclosed)
        if not any(tape.has_anchors() for tape in open_tapes):
            return forward(*args, **kwargs)
        return self._controller.engines.current.run_without_gradients(forward, args, kwargs)

    def _join_for_teacher(self, hidden: torch.Tensor) -> Callable[..., Any] | None:
        if not self._takes_pass() or self._is_evaluating():
            return None
        return self._join_step("a teacher's head", (hidden,), {}).run_pass

    def _is_evaluating(self) -> bool:
        """Whether a pass that comes first in a scope is unlikely to be part of a training step."""
        is_said = self.evaluation.is_in_block
        return not self._model_depth and (is_said or not self._controller.model.training)

    def _takes_pass(self) -> bool:
        is_own = self._thread == threading.get_ident() and current_pass() == -1
        return is_own and not why_not_record()

    def _opens_step_for_pass(self) -> bool:
        """A pass without gradients may come first in a scope, as DPO's reference does."""
        is_open = self._step is not None and self._step.is_open
        if not self._scope_trains or is_open or self._thread != threading.get_ident():
            return False
        return current_pass() == -1 and not why_not_record() and not self._is_evaluating()

    def run(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        """Run a wrapped module, with gradients on."""
        depth, model_depth = self._depth, self._model_depth
        if self._in_layer or (depth and self._thread != threading.get_ident()):
            return wrapper.original(*args, **kwargs)
        start = time.perf_counter()
        if self._takeover is not None:
            self._takeover.has_run_layer |= wrapper.is_layer
        obstacle = ALREADY_CHECKPOINTS if current_pass() != -1 else why_not_record()
        if obstacle and not (self._takeover and self._takeover.lift()):
            message = f"Recomputation steps aside for '{wrapper.name}': {obstacle}."
            message += " The budget is not enforced there." * self._controller.options.has_budget
            self._controller.notices.warn(obstacle, message)
            return wrapper.original(*args, **kwargs)
        try:
            step = self._step
            if not model_depth or step is None or step.forwards.running is None:
                self._enter_scope()
                step = self._join_step(wrapper.name, args, kwargs)
            if not model_depth:
                self._begin_call(step, wrapper, args, kwargs)
            self._model_depth, self._in_layer = model_depth + 1, wrapper.is_layer
            signature = signature_of(args, kwargs) if wrapper.is_layer else _NO_ARGUMENTS
            if wrapper.uncompiled:
                may_tile = wrapper.is_layer and self._controller.tiles.tiling is not None
                call = (wrapper, signature, args, kwargs) if may_tile else _AT_ENTRY
                self._plan(step, call, in_compiler=depth > 0)
            elif wrapper.is_layer and not step.is_planned:
                self._plan(step, (wrapper, signature, args, kwargs))
            if wrapper.uncompiled and self.compiler.steps_aside(wrapper, step.course.plan.tiles):
                wrapper = wrapper.uncompiled
            if wrapper.uncompiled:
                step.tape.work.recording_seconds += time.perf_counter() - start
                calls, first_node = step.result.calls, next_node_number()
                output = step.run_compiled(wrapper, args, kwargs)
                if wrapper.is_layer and step.result.calls == calls:
                    self.compiler.note_no_graph(wrapper, next_node_number() - first_node)
            elif wrapper.is_layer:
                if self._demand and step.course.plan.prediction is None and step.offloader:
                    place = step.result.calls, wrapper.name, signature
                    self._demand.before_layer(step.offloader, step.watch.meter, *place)
                takeover = self._takeover if self._takeover and self._takeover.is_active else None
                output = step.run_layer(wrapper, signature, args, kwargs, takeover, start)
            else:
                step.tape.work.recording_seconds += time.perf_counter() - start
                output = wrapper.original(*args, **kwargs)
            if not model_depth:
                outputs = step.forwards.hook(output)
                if not wrapper.is_layer:
                    self._controller.guard.note_outputs(outputs)
            return output
        except BaseException as error:
            self._abandon_scope(depth, error)
            raise
        finally:
            # No call comes before these, so no interrupt can.
            self._model_depth, self._in_layer, self._depth = model_depth, False, depth
            if not depth and self._step is not None:
                self._step.end_forward()

    def _step_for_graph(self) -> Step | None:
        step, is_own = self._step, self._thread == threading.get_ident()
        is_running = step is not None and step.is_open and step.forwards.running is not None
        in_eager_layer = self._in_layer and self.compiler.layer is None
        return step if is_running and is_own and not in_eager_layer else None

    def next_share(self, site: str) -> float | None:
        """How much the next compiled graph is to keep; None where no plan says."""
        if current_pass() != -1 or why_not_record():
            return 1.0
        step = self._step_for_graph()
        return None if step is None else step.course.share((self.compiler.layer or _INLINED) + site)

    def run_graph(self, variant: Variant, args: Any) -> Any:
        start, step = time.perf_counter(), self._step_for_graph()
        if step is None or current_pass() != -1 or why_not_record():
            return variant.function(*args)
        self._plan(step, _AT_ENTRY, in_compiler=True)
        return step.run_graph(
            (self.compiler.layer or _INLINED) + variant.site, variant, args, start
        )

    def _plan(self, step: Step, call: _FirstCall, in_compiler: bool = False) -> None:
        if not step.is_planned and (context := self._context) is not None:
            plan = self._controller.plan_step(context, *call)
            # ``torch.compile`` puts back the dispatch keys that it found, so a tracer must stay on.
            step.follow(replace(plan, traces=True) if in_compiler and context.can_trace else plan)

    def _join_step(self, entry: str, args: Any, kwargs: Any) -> Step:
        step = self._step
        self._teacher.stop()
        end_late_reads()
        if self.evaluation.head is not None:
            self.evaluation.make_way()
        if step is not None and step.is_open and step.forwards.running is not None:
            return step
        if step is not None and step.forwards.lost_first:
            step.close()
        if step is None or not step.is_open:
            if self._kept is not None:
                self._note_kept(None)
            self._context, equipment, tracer = self._controller.open_step(
                entry, signature_of(args, kwargs)
            )
            step = self._step = Step(self._context.plan, equipment, tracer)
        step.begin_forward()
        return step

    def _begin_call(self, step: Step, wrapper: Wrapper | None, args: Any, kwargs: Any) -> None:
        """An outermost call into the model; or with no ``wrapper``, a batch that code is given."""
        context = self._context
        assert context is not None
        if self._takeover is not None:
            self._takeover.refresh()
        # Dynamo picks a variant before any layer is heard of. Only tiles are worth waiting for one.
        compiler = self.compiler
        if compiler.is_in_use and (compiler.has_inlined or self._controller.tiles.tiling is None):
            self._plan(step, _AT_ENTRY)
        if step.result.calls and (wrapper is None or context.entry != BATCH):
            step.course.later_forwards += 1

    def run_backward(self, backward: BackwardPass, run: Callable[[], Any]) -> Any:
        step, context = self._step, self._context
        if self._kept is not None and current_pass() == -1 and self._kept.are_behind(backward):
            if not backward.keeps_graph:
                self._note_kept(None)
            gradients = run()
            self._controller.note_later_backward()
            return gradients
        # A layer's own call of autograd.grad is part of its forward.
        if step is None or context is None or not step.is_open or self._in_layer:
            return run()
        # Another thread may be training another model.
        if self._thread != threading.get_ident() and not step.forwards.are_behind(backward):
            return run()
        guard = self._controller.guard
        context.gradients_at_backward, passing = guard.passing_bytes()
        arriving = guard.statics.gradients - context.gradients_at_backward
        try:
            gradients = step.run_backward(backward, run, passing, arriving)
        except BaseException as error:
            self._note_failure(context, error)
            raise
        if step.is_reached and backward.is_last and not self._model_depth:
            try:
                result = step.finish()
            except BaseException:
                step.close()
                raise
            self._step = None
            if backward.keeps_graph:
                self._note_kept(step.forwards)
                guard.meter.read(guard.passing_bytes()[1])
            context.is_preparing = self.compiler.graphs != self._graphs_compiled
            self._graphs_compiled = self.compiler.graphs
            try:
                self._controller.learn(context, result)
            except BudgetError as error:
                self.compiler.name_the_better_way()
                self._note_failure(context, error)
                raise
        return gradients


def _stop_listening(listener: Any, listeners: list[Any] = backward_listeners) -> None:
    """It may run as the interpreter exits, when this module's names are gone."""
    if listener in listeners:
        listeners.remove(listener)
