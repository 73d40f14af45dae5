"""Steps of a compiled model. No operator of theirs can be watched, so a dry run plans them."""

from __future__ import annotations

import inspect
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from recomp_plugin.errors import ConfigError
from recomp_plugin.planning import levels
from recomp_plugin.planning.levels import Ladder
from recomp_plugin.planning.planbook import Advice
from recomp_plugin.planning.planner import Decision
from recomp_plugin.planning.shapes import Dims, Family
from recomp_plugin.planning.timeline import Room
from recomp_plugin.planning.trace import Costs
from recomp_plugin.runtime.dry_run import dry_run, own_loss
from recomp_plugin.runtime.layers import Named
from recomp_plugin.runtime.signature import Signature, signature_of, tensors_within
from recomp_plugin.runtime.step import BATCH, Step
from recomp_plugin.runtime.wrapper import Wrapper
from recomp_plugin.tape import backward, compiler, tags

if TYPE_CHECKING:
    from recomp_plugin.runtime.engine import Engine

# The compiler orders, fuses and splits operators in its own way, which a dry run does not see.
# Inductor also keeps dead buffers to use them again: 15% was the most seen, on Llama.
_MARGIN = 0.15
# A margin that nothing fits.
_ALL_THE_WAY = 1e6
_FORMS, _SHAPES, _DECISIONS = 8, 4, 32


def inside_compiler(layers: Named) -> Named:
    """Tags only reach the compiler from within, so a compiled layer stands for its original."""
    found: dict[nn.Module, str] = {}
    for name, module in layers:
        while (inner := module._modules.get("_orig_mod")) is not None:
            name, module = f"{name}._orig_mod", inner
        found.setdefault(module, name.lstrip("."))
    return [(name, module) for module, name in found.items()]


class Compiled:
    """Notices that a model is compiled, and keeps each layer's level."""

    def __init__(self, engine: Engine, wrappers: list[Wrapper], paths: list[str]) -> None:
        """``paths`` are the layers' names within the model."""
        self._engine = engine
        self._wrappers = wrappers
        self._layers = {wrapper.name: wrapper for wrapper in wrappers if wrapper.is_layer}
        prefixes = {
            tuple(parts[: end + 1])
            for parts in (path.split(".") for path in paths if path)
            for end in range(len(parts))
        }
        self._sites = [(engine.model.get_submodule(".".join(p[:-1])), p[-1]) for p in prefixes]
        self._seen = self.is_whole = self.runs_unseen = False
        self._traces: OrderedDict[Hashable, list[tuple[Family, Ladder]]] = OrderedDict()
        self._decisions: OrderedDict[Hashable, Decision | None] = OrderedDict()
        self._planned: dict[str, str] = {}
        self._rises = 0
        self._most_forwards = 1
        options = engine.options
        # A layer that no plan covers takes this level.
        lean = options.has_budget
        self._default = (levels.leanest_level if lean else levels.preferred_level)(options)
        for wrapper in self._layers.values():
            wrapper.level = self._default

    def notice(self, wrapper: Wrapper) -> None:
        """``wrapper`` was called from the compiler."""
        if not self._engine.in_layer:
            self._seen = True
            self.is_whole |= not wrapper.is_layer

    def applies(self, last: Step | None) -> bool:
        """Whether the next step is compiled. ``last`` is the one before, if it never ended."""
        if not self._seen:
            model = self._engine.model
            members = (parent._modules.get(key) for parent, key in self._sites)
            found = [m for m in (model, *members) if m is not None and compiler.is_compiled(m)]
            layers = {wrapper.module for wrapper in self._layers.values()}
            # No wrapper runs if compiled code takes in the whole model.
            missed = last is not None and last.entry[0] == BATCH and last.advice is None
            self.runs_unseen = compiler.is_compiled_function(vars(model).get("training_step")) or (
                missed and not found and tags.Counts.traced > 0
            )
            entries = (
                w.forward for w in self._wrappers if compiler.eager_module(w.module) not in layers
            )
            self.is_whole = (
                self.runs_unseen
                or any(compiler.eager_module(module) not in layers for module in found)
                or any(map(compiler.is_compiled_function, entries))
            )
            self._seen = self.is_whole or bool(found)
        return self._seen

    def plan(self, step: CompiledStep, module: nn.Module | None, args: Any, kwargs: Any) -> None:
        """Advise ``step`` of a call of ``module``, or else of the model's work on a batch."""
        engine, signature = self._engine, signature_of(args, kwargs)
        kind = engine.statics.device.type
        autocasts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocasts else None
        form = module, signature.form, engine.model.training, dtype, engine.statics.form
        self._most_forwards = max(self._most_forwards, step.forwards)
        # Forwards that are outstanding together share the room.
        margin = (1 + step.room.margin + _MARGIN) * self._most_forwards - 1
        room = replace(step.room, margin=margin)
        key = form, signature.dims, room
        if key not in self._decisions:
            step.is_preparing = True
            found = self._recall(form, signature.dims)
            if found is None:
                found = self._trace(form, signature.dims, module, args, kwargs, dtype)
            self._decisions[key] = self._decide(*found, room) if found else None
            if len(self._decisions) > _DECISIONS:
                self._decisions.popitem(last=False)
        step.advice = Advice(self._decisions[key], trace=False, is_exact=True)

    def _recall(self, form: Hashable, dims: Dims) -> tuple[Ladder, Costs] | tuple[()] | None:
        """From a trace of this shape or a larger one; empty if this form cannot be traced."""
        traces = self._traces.get(form)
        if traces is not None and not traces:
            return ()
        for family, ladder in traces or ():
            if all(map(int.__ge__, family.dims, dims)) and (estimate := family.estimate(dims)):
                return ladder, estimate.costs
        return None

    def _trace(
        self,
        form: Hashable,
        dims: Dims,
        module: nn.Module | None,
        args: Any,
        kwargs: Any,
        dtype: Any,
    ) -> tuple[Ladder, Costs] | tuple[()]:
        engine = self._engine
        traces = self._traces.setdefault(form, [])
        if len(self._traces) > _FORMS:
            self._traces.popitem(last=False)
        root = engine.model if module is None else module
        inside = set(root.modules())
        layers = [(name, w.module) for name, w in self._layers.items() if w.module in inside]
        try:
            if len(layers) < len(self._layers):
                raise ConfigError("No one module's forward runs all of the layers.")
            trace = dry_run(
                root,
                layers,
                args,
                kwargs,
                _on_batch if module is None else _with_loss,
                autocast=dtype,
                loss_in_blocks=not self.is_whole,
                keep_values=not self.is_whole,
            )
        except ConfigError as error:
            traces.clear()
            self._set_levels(dict.fromkeys(self._layers, self._default))
            engine.warn(
                "no dry run",
                f"The compiled model cannot be planned, so its layers take level '{self._default}' "
                f"and no peak is predicted or held to a budget. {str(error).partition('. ')[0]}",
            )
            return ()
        levels.hold_gradients(trace, self.is_whole)
        ladder = Ladder(trace, engine.options)
        traces[:] = [*traces[1 - _SHAPES :], (Family(dims, trace), ladder)]
        return ladder, ladder.planner.costs

    def _decide(self, ladder: Ladder, costs: Costs, room: Room) -> Decision:
        """Every change of level compiles again, so levels only rise, and at most twice."""
        preferred = levels.preferred_level(self._engine.options)
        floor = {name: self._planned.get(name, preferred) for name in ladder.names}
        decision = ladder.decide(floor, costs, room)
        if not decision.fits:
            # The first rise leaves room for batches twice as large; the second goes all the way.
            self._rises += any(name in self._planned for name in floor)
            spare = (room.margin, 2 * room.margin + 1, _ALL_THE_WAY)[min(2, self._rises)]
            floor = ladder.climb(floor, costs, replace(room, margin=spare))
            decision = ladder.decide(floor, costs, room)
        # A model with no repeated blocks has layers within layers, which the outermost covers.
        covered = {m for name in floor for m in self._layers[name].module.modules()}
        inner = {n: levels.NONE for n, wrapper in self._layers.items() if wrapper.module in covered}
        self._set_levels(inner | floor)
        return decision

    def _set_levels(self, chosen: Mapping[str, str]) -> None:
        if any(self._planned.get(name, level) != level for name, level in chosen.items()):
            self._decisions.clear()
        self._planned.update(chosen)
        for name, level in chosen.items():
            self._layers[name].level = level


def _with_loss(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A loss that is computed out of sight is taken to be cross-entropy on the largest output."""
    result = model(*args, **kwargs)
    outputs = [tensor for tensor in tensors_within(result) if tensor.requires_grad]
    if not outputs or own_loss(result) is not None:
        return result
    logits = max(outputs, key=torch.numel)
    scores = logits.reshape(-1, logits.shape[-1]).log_softmax(1)
    return nn.functional.nll_loss(scores, scores.new_zeros(len(scores), dtype=torch.long))


def _on_batch(model: Any, batch: Any) -> Any:
    if hasattr(model, "training_step"):
        takes_index = len(inspect.signature(model.training_step).parameters) > 1
        return model.training_step(batch, 0) if takes_index else model.training_step(batch)
    if isinstance(batch, Mapping):
        return _with_loss(model, **batch)
    inputs = batch if isinstance(batch, tuple | list) else [batch]
    # What is left over is taken to be the targets.
    parameters = inspect.signature(model.forward).parameters.values()
    takes_all = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    return _with_loss(model, *inputs[: None if takes_all else len(parameters)])


class CompiledStep(Step):
    """Follows a step as ``Step`` does, but never traces it."""

    def __init__(self, engine: Engine, entry: str, signature: Signature) -> None:
        self.forwards = 0
        self._graphs, self._untagged = compiler.graphs_compiled(), tags.Counts.untagged
        self._unmarked: Any = None
        self._planned_whole = False
        super().__init__(engine, entry, signature)

    def _start_tracing(self) -> None:
        """The tracer would see one opaque operator."""

    def begin_forward(self, wrapper: Wrapper | None, args: Any, kwargs: Any) -> None:
        compiled = self.engine.compiled
        if wrapper is None:
            if compiled.runs_unseen:
                self.forwards = 1
                compiled.plan(self, None, args, kwargs)
                self._planned_whole = True
        elif not self._planned_whole:
            self.forwards += 1
            compiled.plan(self, wrapper.module, args, kwargs)
        self._watch_loss(not compiled.is_whole)

    def enter_scope(self) -> None:
        super().enter_scope()
        # Until it can be planted in the graph, the step holds this forward's token itself.
        self._unmarked = self._token

    def mark(self, result: Any) -> None:
        self._unmarked = None
        super().mark(result)

    @property
    def lost_first_forward(self) -> bool:
        return super().lost_first_forward or (self._unmarked is not None and not self.in_scope)

    def run_layer(self, wrapper: Wrapper, args: Any, kwargs: Any) -> Any:
        if not wrapper.enters_compiler:
            return super().run_layer(wrapper, args, kwargs)
        result = wrapper.forward(*args, **kwargs)
        self.mark(result)
        self.engine.meter.sample()
        return result

    @contextmanager
    def around_backward(self, pass_: backward.Pass) -> Iterator[None]:
        with super().around_backward(pass_):
            yield
            self.reached |= self._unmarked is not None
        if tags.Counts.untagged != self._untagged:
            self.engine.warn(
                "graph break",
                "A compiled layer breaks the graph, so nothing is dropped in it and the plan does "
                "not hold. Find the break with fullgraph=True, name the modules on either side of "
                "it with layers=..., or leave that layer uncompiled.",
            )

    def close(self) -> None:
        if self.is_open:
            self.is_preparing |= compiler.graphs_compiled() != self._graphs
            decision = self.advice and self.advice.decision
            if not decision or any(decision.choices):
                self.engine.meter.rebuild_seconds = math.nan  # Replays are fused into backward.
        super().close()
        self._unmarked = None
