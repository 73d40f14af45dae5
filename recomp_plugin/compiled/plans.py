"""Plans for a compiled model. No operator of its steps can be watched, so a dry run plans them."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from recomp_plugin._torch import compiler
from recomp_plugin._torch.modules import children_of
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.compiled import levels
from recomp_plugin.compiled.levels import LevelPlanner
from recomp_plugin.compiled.tags import Counts
from recomp_plugin.config import Options
from recomp_plugin.devices import CPU, Device
from recomp_plugin.devices.imagined import IMAGINED_CUDA
from recomp_plugin.errors import ConfigError
from recomp_plugin.loss_head.watch import LossWatch
from recomp_plugin.parallel.notices import Notices
from recomp_plugin.planning.cache import touch
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.shapes import Dims, TraceFamily
from recomp_plugin.planning.step_plan import StepPlan, learning_plan, step_plan
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.planning.trace import Costs
from recomp_plugin.tracing.dry_run import dry_run, own_loss
from recomp_plugin.tracing.signature import signature_of

# The compiler orders, fuses and splits operators in its own way, which a dry run does not see.
# Inductor also keeps dead buffers to use them again: 15% was the most seen, on Llama.
_MARGIN = 0.15
# A margin that nothing fits.
_ALL_THE_WAY = 1e6
_FORMS, _SHAPES, _PLANS = 8, 4, 32
_NO_EFFECT = (
    "offload and exact=False have no effect on a compiled model. Leave it uncompiled to use them."
)


class Wrapper(Protocol):
    """See ``model/wrapper.py``."""

    module: nn.Module
    name: str
    is_layer: bool
    original: Callable[..., Any]
    level: str


class Setting(NamedTuple):
    """What decides a plan beside a call's arguments."""

    device: Device
    autocast: torch.dtype | None
    # Changes when the model is moved, cast or frozen.
    form: Hashable
    limits: MemoryLimits


class CompiledPlans:
    """Notices that a model is compiled, and keeps each layer's level."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        notices: Notices,
        wrappers: Sequence[Wrapper],
        paths: list[str],
        outermost: nn.Module,
    ) -> None:
        """``paths`` are the layers' names within the model."""
        self._model, self._options, self._notices = model, options, notices
        self._layers = {wrapper.name: wrapper for wrapper in wrappers if wrapper.is_layer}
        # The model, and what a host has put around it.
        inside = set(self._model.modules())
        self._around = [self._model, *(m for m in outermost.modules() if m not in inside)]
        self._modules = {wrapper.module for wrapper in self._layers.values()}
        self._has_compiled_entry = any(
            compiler.is_compiled_function(wrapper.original)
            for wrapper in wrappers
            if compiler.eager_module(wrapper.module) not in self._modules
        )
        prefixes = {
            tuple(parts[: end + 1])
            for parts in (path.split(".") for path in paths if path)
            for end in range(len(parts))
        }
        self._sites = [
            (children_of(self._model.get_submodule(".".join(p[:-1]))), p[-1]) for p in prefixes
        ]
        self._seen = self.is_whole = self.runs_unseen = False
        self._traces: OrderedDict[Hashable, list[tuple[TraceFamily, LevelPlanner]]] = OrderedDict()
        self._plans: OrderedDict[Hashable, StepPlan] = OrderedDict()
        self._planned: dict[str, str] = {}
        self._rises = 0
        self._most_forwards = 1
        # Of the step that is open.
        self._forwards = self._graphs = self._untagged = 0
        self._is_planned_whole = False
        # A layer that no plan covers takes this level.
        lean = options.has_budget
        self._default = (levels.leanest_level if lean else levels.preferred_level)(options)
        for wrapper in self._layers.values():
            wrapper.level = self._default

    def notice(self, wrapper: Wrapper) -> None:
        """``wrapper`` was called from the compiler."""
        self._seen = True
        self.is_whole |= not wrapper.is_layer

    def applies(self, missed: bool) -> bool:
        """Whether the next step is compiled. ``missed`` if no wrapper ran in the one before."""
        if not self._seen:
            model = self._model
            found = compiler.compiled_among(
                [*self._around, *[table.get(key) for table, key in self._sites]]
            )
            # No wrapper runs if compiled code takes in the whole model.
            self.runs_unseen = compiler.is_compiled_function(vars(model).get("training_step")) or (
                missed and not found and Counts.traced > 0
            )
            self.is_whole = self.runs_unseen or self._has_compiled_entry
            for module in found:
                self.is_whole |= compiler.eager_module(module) not in self._modules
            self._seen = self.is_whole or bool(found)
        if self._seen:
            if self._options.offloads or not self._options.exact:
                self._notices.warn("compiled", _NO_EFFECT)
            self._forwards, self._is_planned_whole = 0, False
            self._graphs, self._untagged = compiler.graphs_compiled(), Counts.untagged
        return self._seen

    def plan_call(
        self, setting: Setting, wrapper: Wrapper | None, args: Any, kwargs: Any
    ) -> StepPlan | None:
        """Plan a call of ``wrapper``, or else the model's work on a batch, if that is due."""
        if not self.runs_unseen if wrapper is None else self._is_planned_whole:
            return None
        self._is_planned_whole = wrapper is None
        self._forwards = 1 if wrapper is None else self._forwards + 1
        self._most_forwards = max(self._most_forwards, self._forwards)
        signature, module = signature_of(args, kwargs), None if wrapper is None else wrapper.module
        form = module, signature.form, self._model.training, setting.autocast, setting.form
        # Forwards that are outstanding together share the memory.
        margin = (1 + setting.limits.margin + _MARGIN) * self._most_forwards - 1
        limits = replace(setting.limits, margin=margin)
        key = form, signature.dims, limits
        if key not in self._plans:
            found = self._recall(form, signature.dims)
            if found is None:
                found = self._trace(form, signature.dims, module, args, kwargs, setting)
            unplanned = learning_plan(self._options, traces=False)
            self._plans[key] = step_plan(self._decide(*found, limits)) if found else unplanned
        return touch(self._plans, key, _PLANS)

    def review(self) -> bool:
        """Call when a compiled step has ended. Returns whether anything was compiled in it."""
        if Counts.untagged != self._untagged:
            self._notices.warn(
                "graph break",
                "A compiled layer breaks the graph, so nothing is dropped in it and the plan does "
                "not hold. Find the break with fullgraph=True, name the modules on either side of "
                "it with layers=..., or leave that layer uncompiled.",
            )
        return compiler.graphs_compiled() != self._graphs

    def _recall(self, form: Hashable, dims: Dims) -> tuple[LevelPlanner, Costs] | tuple[()] | None:
        """From a trace of this shape or a larger one; empty if this form cannot be traced."""
        traces = self._traces.get(form)
        if traces is not None and not traces:
            return ()
        for family, planner in traces or ():
            if all(map(int.__ge__, family.dims, dims)) and (estimate := family.estimate(dims)):
                return planner, estimate.costs
        return None

    def _trace(
        self,
        form: Hashable,
        dims: Dims,
        module: nn.Module | None,
        args: Any,
        kwargs: Any,
        setting: Setting,
    ) -> tuple[LevelPlanner, Costs] | tuple[()]:
        traces = self._traces.setdefault(form, [])
        if len(self._traces) > _FORMS:
            self._traces.popitem(last=False)
        root = self._model if module is None else module
        inside = set(root.modules())
        layers = [(name, w.module) for name, w in self._layers.items() if w.module in inside]
        try:
            if len(layers) < len(self._layers):
                raise ConfigError("No one module's forward runs all of the layers.")
            forward = _on_batch if module is None else _with_loss
            trace = dry_run(
                root,
                layers,
                args,
                kwargs,
                forward,
                autocast=setting.autocast,
                keep_values=not self.is_whole,
                loss=None if self.is_whole else LossWatch(LossHead.BLOCKS),
                device=IMAGINED_CUDA if setting.device.is_asynchronous else CPU,
                replayable=self._options.vouched,
            )
        except ConfigError as error:
            traces.clear()
            self._set_levels(dict.fromkeys(self._layers, self._default))
            self._notices.warn(
                "no dry run",
                f"The compiled model cannot be planned, so its layers take level '{self._default}' "
                f"and no peak is predicted or held to a budget. {str(error).partition('. ')[0]}",
            )
            return ()
        levels.hold_gradients(trace, self.is_whole)
        planner = LevelPlanner(trace, replace(self._options, offload=None, offload_limit=None))
        traces[:] = [*traces[1 - _SHAPES :], (TraceFamily(dims, trace), planner)]
        return planner, planner.planner.costs

    def _decide(self, planner: LevelPlanner, costs: Costs, limits: MemoryLimits) -> Prediction:
        """Every change of level compiles again, so levels only rise, and at most twice."""
        preferred = levels.preferred_level(self._options)
        floor = {name: self._planned.get(name, preferred) for name in planner.names}
        aimed, most = limits.aimed(), planner.planner.trace.with_rest(costs, limits.rest_bytes)
        prediction = planner.decide(floor, most, aimed)
        if not prediction.fits:
            # The first rise leaves room for batches twice as large; the second goes all the way.
            self._rises += any(name in self._planned for name in floor)
            spare = (limits.margin, 2 * limits.margin + 1, _ALL_THE_WAY)[min(2, self._rises)]
            floor = planner.climb(floor, most, replace(aimed, margin=spare))
            prediction = planner.decide(floor, most, aimed)
        prediction = planner.planner.same_choices(prediction, costs, limits)
        # A model with no repeated blocks has layers within layers, which the outermost covers.
        covered = {m for name in floor for m in self._layers[name].module.modules()}
        inner = {n: levels.NONE for n, wrapper in self._layers.items() if wrapper.module in covered}
        self._set_levels(inner | floor)
        return prediction

    def _set_levels(self, chosen: Mapping[str, str]) -> None:
        if any(self._planned.get(name, level) != level for name, level in chosen.items()):
            self._plans.clear()
        self._planned.update(chosen)
        for name, level in chosen.items():
            self._layers[name].level = level


def _with_loss(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A loss that is computed out of sight is taken to be cross-entropy on the largest output."""
    result = model(*args, **kwargs)
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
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
