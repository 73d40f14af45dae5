"""Several models that are trained under one budget."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import nn
from torch.jit import ScriptModule

from recomp_plugin._torch.modules import Named, is_callable
from recomp_plugin.errors import ConfigError
from recomp_plugin.model.layers import find_layers


class Models(nn.ModuleDict):
    """Holds them under their classes' names, which is how a plan shows them."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        if not models:
            raise ConfigError("attach was given an empty list. Give it one model or more.")
        counts: Counter[str] = Counter()
        for model in dict.fromkeys(map(check_model, models)):
            name = type(model).__name__
            counts[name] += 1
            self[f"{name}_{counts[name]}" if counts[name] > 1 else name] = model


def check_model(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"The model must be a torch.nn.Module or a list of them, not {type(model).__name__}."
        )
    if isinstance(model, ScriptModule):
        raise ConfigError(
            "The model is TorchScript, whose layers run without Python and cannot be wrapped. "
            "Attach to the module that it was made from."
        )
    return model


def layers_of(model: nn.Module, selectors: Sequence[str | type]) -> Named:
    """One by one, since two models of one class would look like two layers."""
    if selectors or not isinstance(model, Models):
        return find_layers(model, selectors)
    found: dict[nn.Module, str] = {}
    for prefix, member in model.items():
        for name, layer in find_layers(member) or [("", member)] * is_callable(member):
            found.setdefault(layer, f"{prefix}.{name}".rstrip("."))
    return [(name, layer) for layer, name in found.items()]
