"""One step: the forwards that are outstanding together, and the backward that ends them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from recomp_plugin.planning.planbook import Advice
from recomp_plugin.planning.planner import Decision
from recomp_plugin.planning.program import BARE, LEANEST, REPLAY, SEGMENT, Program
from recomp_plugin.runtime import device as devices
from recomp_plugin.runtime.signature import Signature, signature_of, tensors_within
from recomp_plugin.runtime.wrapper import Wrapper
from recomp_plugin.tape import backward, loss
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.tracer import Tracer
from recomp_plugin.tape.wary import recorder_for

if TYPE_CHECKING:
    from recomp_plugin.runtime.engine import Engine

# The loss head's backward is often the peak, so memory is sampled at this many nodes from the loss.
_HEAD_NODES = 6
# With no budget, a learning step takes the loss in blocks if it needs this share of the device.
_LARGE_HEAD = 0.1
_SHRUNK = 0.95
_LEANEST = {"none": BARE, "sqrt": SEGMENT}
# The entry of a step that is known by its batch.
BATCH = "step"


class _Token:
    """Lives in one forward's autograd graph, and so tells whether a backward can still come."""

    def __init__(self, step: Step) -> None:
        self._step = weakref.ref(step)

    def __call__(self, _: Any) -> None:
        step = self._step()
        if step is not None and step.is_open:
            step.reached = True
            step.engine.meter.sample()


class Step:
    def __init__(self, engine: Engine, entry: str, signature: Signature) -> None:
        self.engine = engine
        self.is_open = True
        self.reached = False
        self.entry = entry, signature
        self.tracer: Tracer | None = None
        # Set when the first layer is called, since its arguments are part of the step's form.
        self.advice: Advice | None = None
        self.form: Hashable = None
        self.dims: tuple[int, ...] = ()
        self.departed = False
        # It holds a dry run or a compilation, which take memory that later steps will not.
        self.is_preparing = False
        # The step has turned out larger than its plan, so its remaining layers run at the leanest.
        self.outgrown = False
        # For a learning step, its own course, which is not the plan's.
        self.ran: Decision | None = None
        self.level_at_turn = self.gradients_at_turn = 0
        self._counts: dict[str, int] = {}
        self._calls = 0
        # Calls into the model after the first, unless a batch has told the size of them all.
        self.later_forwards = 0
        # The planned layer calls that ran at the leanest instead.
        self.lean_calls: set[int] = set()
        self._tokens: list[weakref.ref[_Token]] = []
        self._token: _Token | None = None
        self._watches_loss = False
        self.room, unsure = engine.start_step(self.entry)
        self.tape = Tape(engine.meter, engine.parallel.sharded, engine.quirks)
        if unsure:
            self._start_tracing()
        backward.follow(self)

    def _start_tracing(self) -> None:
        statics = self.engine.statics
        counted = devices.counts_allocations(statics.device)
        allocated = partial(devices.allocated, statics.device) if counted else int
        self.tracer = Tracer(self.tape, statics.device, statics.storage_ids(), allocated)

    @property
    def in_scope(self) -> bool:
        return self._token is not None

    @property
    def in_first_forward(self) -> bool:
        return self.in_scope and len(self._tokens) == 1

    def left(self, decision: Decision) -> bool:
        """Whether this step took another course than the one that ``decision`` was made for."""
        return self.departed or 0 < self._calls < len(decision.choices)

    @property
    def lost_first_forward(self) -> bool:
        return bool(self._tokens) and self._tokens[0]() is None

    def enter_scope(self) -> None:
        """Begin a forward: the outermost call into the model, or a whole ``training_step``."""
        self._token = _Token(self)
        self._tokens.append(weakref.ref(self._token, self._forward_died))
        if self.tracer is not None:
            self.tracer.enter_scope()
        self._watch_loss(self.advice is not None)

    def begin_forward(self, wrapper: Wrapper | None, args: Any, kwargs: Any) -> None:
        """An outermost call into the model, or with no ``wrapper``, a batch that code is given."""
        if self._calls and (wrapper is None or self.entry[0] != BATCH):
            self.later_forwards += 1

    def exit_scope(self) -> None:
        if self._token is not None:
            self._watch_loss(False)
            if self.tracer is not None:
                self.tracer.exit_scope()
            self.tape.end_forward()
            self.engine.meter.sample()
            self._token = None

    def _forward_died(self, _: Any) -> None:
        if all(token() is None for token in self._tokens):
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._watch_loss(False)
            backward.unfollow(self)
            if self.tracer is not None:
                self.tracer.close()
            self.tape.close()
            self._tokens.clear()
            self._token = None

    def _watch_loss(self, inside_scope: bool) -> None:
        decision = self.advice and self.advice.decision
        wanted = inside_scope and self.engine.options.policy != "none"
        wanted = wanted and (
            not decision or decision.loss_in_blocks or self.tracer is not None or self.outgrown
        )
        if wanted and not self._watches_loss:
            loss.WATCH.acquire()
            loss.current.head = self
        elif self._watches_loss and not wanted:
            loss.current.head = None
            loss.WATCH.release()
        self._watches_loss = wanted

    def take_in_blocks(self, logits: Tensor) -> bool:
        engine, decision = self.engine, self.advice and self.advice.decision
        if engine.options.has_budget or (decision and decision.loss_in_blocks):
            return True
        return 3 * logits.nbytes > _LARGE_HEAD * engine.budget.device_limit

    def mark(self, result: Any) -> None:
        """Plant this forward's token at ``result``."""
        token = self._token
        for tensor in (result,) if type(result) is Tensor else tensors_within(result):
            node = tensor.grad_fn
            if node is not None and token is not None:
                node.register_prehook(token)

    def run_layer(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        signature = signature_of(args, kwargs)
        if self.advice is None:
            self._take_advice(wrapper, signature)
        key = wrapper.name, self._counts.get(wrapper.name, 0)
        self._counts[wrapper.name] = key[1] + 1
        chained = self._calls % self.engine.segment != 0
        self._calls += 1
        program = self._program(key, signature)
        if self.tracer is not None:
            recorder = self.tracer.recorder(
                key, signature.form, signature.sizes, program, chained, self.later_forwards
            )
        elif program.is_bare and not self.tape.anchors:  # Or it might overwrite one unseen.
            result = wrapper.forward(*args, **kwargs)
            self.mark(result)
            return result
        else:
            recorder = recorder_for(self.tape, wrapper.name, program, chained)
        result = recorder.run(wrapper.forward, args, kwargs)
        self.departed |= recorder.departed
        if recorder.lost:
            self._outgrow()
        self.mark(result)
        self.engine.meter.sample()
        return result

    def _take_advice(self, wrapper: Wrapper, layer: Signature) -> None:
        (name, entry), statics = self.entry, self.engine.statics
        kind = statics.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        modes = wrapper.module.training, autocast and torch.get_autocast_dtype(kind), statics.form
        self.form = name, entry.form, wrapper.name, layer.form, modes
        self.dims = entry.dims + layer.dims
        self.advice = self.engine.advise(self)
        self.engine.meter.focus(self.advice.decision)
        if self.tracer is not None and not self.advice.trace:
            self.tracer.close()
            self.tracer = None
        self._watch_loss(True)

    def _program(self, key: tuple[str, int], signature: Signature) -> Program:
        options, decision = self.engine.options, self.advice and self.advice.decision
        leanest = _LEANEST.get(options.policy, LEANEST)
        if not decision:
            return leanest
        index = decision.planner.call_indices.get(key)
        if index is None:
            self._outgrow()
            index = decision.planner.call_indices.get((key[0], 0))
        if index is None:
            return leanest
        layer, choice = decision.planner.layers[index], decision.choices[index]
        size, limit = signature.size, decision.input_limits[index]
        if signature.form != layer.call.form or size > limit:
            self._outgrow()
        elif self.later_forwards and size < _SHRUNK * limit:
            self.engine.planbook.note_variation(self.form)
        if leanest is not LEANEST:
            return leanest
        if self.outgrown and self.engine.is_constrained(decision):
            self.lean_calls.add(index)
            return leanest
        lean = options.has_budget or options.policy == "full"
        return layer.program(choice, REPLAY if lean else 0)

    def _outgrow(self) -> None:
        self.departed = self.outgrown = True
        self.engine.meter.focus(None)
        self._watch_loss(True)

    @contextmanager
    def around_backward(self, pass_: backward.Pass) -> Iterator[None]:
        if self.engine.in_layer:  # A layer's own call of autograd.grad is part of its forward.
            yield
            return
        meter, self.reached = self.engine.meter, False
        self.tape.end_forward()
        self.level_at_turn = meter.turn()
        self.gradients_at_turn = self.engine.statics.gradients_present()
        with ExitStack() as stack:
            if self.tracer is not None:
                stack.enter_context(self.tracer.backward(pass_))
            for node in itertools.islice(pass_.nodes(), _HEAD_NODES):
                if not hasattr(node, "variable"):
                    stack.callback(node.register_hook(meter.sample).remove)
            try:
                yield
            except BaseException:
                self.close()
                raise
        if self.is_open and self.reached and pass_.is_last and not self.engine.in_model:
            self.engine.finish(self)
