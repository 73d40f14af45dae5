"""``plan_model``: will a step fit, and what will it cost, asked before any step has run."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recomp_plugin._torch.tensors import tensors_in, tree_map_only
from recomp_plugin.config import Options
from recomp_plugin.devices import device_for
from recomp_plugin.errors import ConfigError
from recomp_plugin.execute.loss.watch import LossWatch
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.planning.trace import Costs, Trace
from recomp_plugin.policies import POLICIES
from recomp_plugin.report.forecast import Footprint, Forecast, LargestBatch
from recomp_plugin.runtime.layers import find_layers
from recomp_plugin.runtime.optimizers import bytes_on, state_bytes, step_bytes
from recomp_plugin.tracing.dry_run import dry_run

_MOST_EXAMPLES = 1 << 24


def plan_model(
    model: nn.Module,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: Optimizer | None = None,
    autocast: torch.dtype | None = None,
    **options: Any,
) -> Forecast:
    """Plan one training step of ``model(*args, **kwargs)`` on fake tensors.

    The model and the inputs may be on any device, ``meta`` included, and are left as they are.

    Args:
        model: Traced in the mode that it is in, so call ``train()`` first.
        args: Example inputs. Their first dimension is taken to be the batch.
        kwargs: Example inputs that go by keyword.
        loss: Turns the output into the loss. By default, the model's own or its outputs' sum.
        optimizer: Whose state counts against ``memory_budget``. By default, AdamW's.
        autocast: The type of mixed precision, if any.
        **options: See ``Options``. A budget that cannot be met is reported, not raised.
    """
    settings = Options.from_keywords(options)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("The model has lazy parameters. Run one forward, then plan it.")
    inputs = args, dict(kwargs or {})
    if not tensors_in(inputs):
        raise ConfigError("plan_model needs example inputs: tensors, by position or in kwargs=.")
    layers = find_layers(model, settings.selectors) or [("", model)]
    batch = next((len(tensor) for tensor in tensors_in(inputs) if tensor.dim()), 1)

    def forward(twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return twin(*args, **kwargs) if loss is None else loss(twin(*args, **kwargs))

    @cache
    def trace(size: int) -> Trace:
        positional, named = inputs if size == batch else _with_batch(inputs, batch, size)
        watch = LossWatch(LossHead.RESIDENT)
        return dry_run(model, layers, positional, named, forward, autocast=autocast, loss=watch)

    planner = Planner(trace(batch), settings)
    footprint = _footprint(model, optimizer, settings)
    forecast = Forecast(planner.decide(planner.costs, _limits(footprint)), footprint)
    forecast.title = f"{type(model).__name__}, batch {batch}"
    if settings.has_budget:
        try:
            forecast.largest_batches = _Batches(trace, batch, settings, footprint).largest()
        except ConfigError as error:
            forecast.remarks.append(f"Other batch sizes could not be traced. {error}")
    return forecast


def _with_batch(inputs: Any, old: int, new: int) -> Any:
    def resize(tensor: Tensor) -> Tensor:
        if not tensor.dim() or len(tensor) != old:
            return tensor
        source = tensor.detach().to("meta") if tensor.is_floating_point() else tensor
        rows = torch.arange(new, device=source.device) % old
        return source[rows].requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, resize, inputs)


def _footprint(model: nn.Module, optimizer: Optimizer | None, options: Options) -> Footprint:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = trained[0].device if trained else torch.device("cpu")
    if optimizer is None and trained:
        optimizer = torch.optim.AdamW(trained)
    static = {
        "weights": bytes_on(device, [*model.parameters(), *model.buffers()]),
        "gradients": bytes_on(device, trained),
        "optimizer": state_bytes(optimizer, device)[1] if optimizer else 0,
    }
    sizes = map(options.size, ("memory_budget", "activation_budget"))
    memory, activations = (
        size.resolve(device_for(device).memory().capacity) if size else None for size in sizes
    )
    return Footprint(static, step_bytes(optimizer, device) if optimizer else 0, memory, activations)


def _limits(footprint: Footprint) -> MemoryLimits:
    gradients = footprint.static["gradients"]
    total = (footprint.memory_budget or math.inf) - footprint.static_bytes + gradients
    return MemoryLimits(footprint.activation_budget or math.inf, total, gradients)


class _Batches:
    """Each size in a step is linear in the batch, so two traces give all the others."""

    def __init__(
        self, trace: Callable[[int], Trace], batch: int, options: Options, footprint: Footprint
    ) -> None:
        self._trace = trace
        self._batch = batch
        self._options = options
        self._footprint = footprint
        self._planners: dict[tuple[int, str], Planner] = {}

    def largest(self) -> dict[str, LargestBatch]:
        if self._footprint.static_bytes >= (self._footprint.memory_budget or math.inf):
            return dict.fromkeys(POLICIES, LargestBatch(0, None, None))
        return {policy: self._largest_under(policy) for policy in POLICIES}

    def _largest_under(self, policy: str) -> LargestBatch:
        def too_large(size: int) -> bool:
            # Whatever it plans later, selective learns in a step that drops as much as full.
            prediction = self._decide("full" if POLICIES[policy].searches else policy, size)
            return not self._footprint.holds(prediction)

        end = 2
        while end < _MOST_EXAMPLES and not too_large(end):
            end *= 2
        size = bisect.bisect_left(range(1, end), True, lo=end // 2 - 1, key=too_large)
        if not size:
            return LargestBatch(0, None, None)
        prediction = self._decide(policy, size)
        return LargestBatch(size, self._footprint.peak(prediction), prediction.overhead_flops_pct)

    def _decide(self, policy: str, size: int) -> Prediction:
        traced, costs = self._costs(size)
        if (traced, policy) not in self._planners:
            options = self._options.under(policy)
            self._planners[traced, policy] = Planner(self._trace(traced), options)
        return self._planners[traced, policy].decide(costs, _limits(self._footprint))

    def _costs(self, size: int) -> tuple[int, Costs]:
        """A traced batch size, and its trace's costs at ``size``."""
        # A batch of one turns copies into views, so it says nothing of the others.
        low = max(2, self._batch)
        high = 2 * low
        if size in (1, self._batch) or not self._is_linear(low, high):
            return size, self._trace(size).costs()
        first, second = self._trace(low).costs(), self._trace(high).costs()
        share = (size - low) / (high - low)
        sizes = (first.sizes + share * (second.sizes - first.sizes)).clip(0)
        flops = (first.flops + share * (second.flops - first.flops)).clip(0)
        return low, Costs(sizes.round(), flops, first.seconds)

    def _is_linear(self, low: int, high: int) -> bool:
        first, second = self._trace(low), self._trace(high)
        return (len(first.buffers), len(first.flops)) == (len(second.buffers), len(second.flops))
