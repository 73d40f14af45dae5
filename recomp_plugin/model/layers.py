"""Find a model's layers: its repeated blocks, or whatever the user selects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from recomp_plugin._torch.modules import (
    COMPILED_CHILD,
    WRAPPER_CHILDREN,
    Named,
    children_of,
    is_callable,
)
from recomp_plugin.errors import ConfigError
from recomp_plugin.model.blocks import find_blocks, named_children, shapes_of, unique


def find_layers(model: nn.Module, selectors: Sequence[str | type] = ()) -> Named:
    """Return the layers in module order, none inside another; empty if nothing repeats."""
    return _selected(model, selectors) if selectors else find_blocks(model)


def _selected(model: nn.Module, selectors: Sequence[str | type]) -> Named:
    modules = list(model.named_modules())
    chosen: set[nn.Module] = set()
    for selector in selectors:
        matches = [m for name, m in modules if _matches(name, m, selector)]
        if not matches:
            found = find_layers(model) or modules[1:] or modules
            raise ConfigError(
                f"layers={getattr(selector, '__name__', selector)!r} matches no module. Give a "
                f"module class, a class name such as {type(found[0][1]).__name__!r} or a name "
                f"pattern such as {found[0][0].rstrip('0123456789') + '*'!r}, or leave it out to "
                "have the layers found."
            )
        chosen.update(matches)

    def outermost(name: str, module: nn.Module, inside: bool) -> Iterator[tuple[str, nn.Module]]:
        inside = inside or module in chosen
        if inside and is_callable(module):
            yield name, module
        else:  # A selected list stands for its members.
            for child_name, child in named_children(module, name):
                yield from outermost(child_name, child, inside)

    return unique(outermost("", model, False))


def _matches(name: str, module: nn.Module, selector: str | type) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    parts = [part for part in name.split(".") if part not in WRAPPER_CHILDREN]
    # A pattern may leave out leading parts, such as the attribute of a LightningModule.
    names = [name, *(".".join(parts[start:]) for start in range(len(parts)))]
    classes = [kind.__name__ for kind in type(module).__mro__ if kind not in nn.Module.__mro__]
    return any(
        text and fnmatchcase(text, selector)
        for text in names + classes[: 1 if "*" in selector else None]
    )


def vocabulary_of(model: nn.Module, layers: Named) -> int:
    """The longest side of any matrix, if that lies outside the layers; otherwise 0."""

    def widest(module: nn.Module) -> int:
        return max((max(shape) for shape in shapes_of(module) if len(shape) == 2), default=0)

    width = widest(model)
    return width if all(widest(layer) < width for _, layer in layers) else 0


def entry_points(model: nn.Module, layers: Named) -> Named:
    """The modules around the layers. A step begins at whichever the user's code calls first."""
    names = [name.split(".") for name, _ in layers]
    around = {".".join(parts[:end]) for parts in names for end in range(len(parts))}
    inner = {module for _, module in layers}
    modules = unique((name, model.get_submodule(name)) for name in sorted(around))
    return [(name, m) for name, m in modules if is_callable(m) and m not in inner]


def whole_model(model: nn.Module) -> Named:
    """With no repeated blocks, the model is the layer; its parts stand in if it is never called."""
    return [
        (name, m)
        for name, m in model.named_modules()
        if is_callable(m) and (not name or named_children(m, name))
    ]


def inside_compiler(layers: Named) -> Named:
    """Tags only reach the compiler from within, so a compiled layer stands for its original."""
    found: dict[nn.Module, str] = {}
    for name, module in layers:
        while (inner := children_of(module).get(COMPILED_CHILD)) is not None:
            name, module = f"{name}.{COMPILED_CHILD}", inner
        found.setdefault(module, name.lstrip("."))
    return [(name, module) for module, name in found.items()]
