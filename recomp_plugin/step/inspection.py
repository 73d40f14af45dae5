"""Look at a model before it has run."""

from __future__ import annotations

import math

from torch import nn

from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.zero import whole_shape
from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.step.controller import Controller

ONE_LAYER = (
    "No repeated layers were found, so the model is treated as one layer. Naming its blocks with "
    "layers=... lets a budget go lower."
)
_NO_OPTIMIZER = "No optimizer was given, so its state counts only from its first step."
_HEAD_SIZE_NAMES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")


def inspect_model(controller: Controller, found: Named) -> ProvisionalPlan:
    layers = found or [(type(controller.model).__name__, controller.model)]
    modules = [module for _, layer in layers for module in layer.modules()]
    weights = [
        (module, weight)
        for module in modules
        for weight in module.parameters(recurse=False)
        if not nn.parameter.is_lazy(weight) and len(whole_shape(weight)) > 1
    ]
    # transformers' Conv1D is a linear layer that stores its weight transposed.
    depths = [
        shape[0] if type(module).__name__ == "Conv1D" else math.prod(shape[1:])
        for module, shape in ((module, whole_shape(weight)) for module, weight in weights)
        if not isinstance(module, nn.Embedding)
    ]
    sizes = (getattr(module, name, None) for module in modules for name in _HEAD_SIZE_NAMES)
    notes = [] if found else [ONE_LAYER]
    if not controller.guard.updates.optimizers() and controller.options.memory_budget is not None:
        notes.append(_NO_OPTIMIZER)
    return ProvisionalPlan(
        controller.options,
        [name or type(module).__name__ for name, module in layers],
        list(dict.fromkeys(type(module).__name__ for _, module in layers)),
        controller.guard.statics.breakdown(),
        str(controller.guard.statics.device.torch_device),
        controller.guard.budget.device_limit,
        controller.guard.statics.device.margin,
        max((w.itemsize for _, w in weights if w.is_floating_point()), default=4),
        depths,
        next((size for size in sizes if isinstance(size, int)), None),
        notes,
    )
