"""Find a model's layers: its repeated blocks, or whatever the user selects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from recomp_plugin._torch.modules import (
    COMPILED_CHILD,
    WRAPPER_CHILDREN,
    Named,
    children_of,
    is_callable,
    unsplit_classes,
)
from recomp_plugin._torch.zero import whole_shape
from recomp_plugin.errors import ConfigError


def find_layers(model: nn.Module, selectors: Sequence[str | type] = ()) -> Named:
    """Return the layers in module order, none inside another; empty if nothing repeats."""
    if selectors:
        return _selected(model, selectors)
    # transformers' hints also name embeddings and whole stages, so the tree is asked first.
    hints = {name for m in model.modules() for name in unsplit_classes(m)}
    return _unique(_repeated(model, "", set())) or _unique(_repeated(model, "", hints))


def _unique(found: Iterator[tuple[str, nn.Module]]) -> Named:
    first: dict[nn.Module, str] = {}
    for name, module in found:
        first.setdefault(module, name)
    return [(name, module) for module, name in first.items()]


def _children(module: nn.Module, prefix: str) -> Named:
    items = children_of(module).items()
    return [(f"{prefix}.{name}".lstrip("."), child) for name, child in items if child is not None]


def _matrices(module: nn.Module) -> int:
    return sum(nn.parameter.is_lazy(p) or len(whole_shape(p)) > 1 for p in module.parameters())


def _shapes(module: nn.Module) -> tuple[Sequence[int], ...]:
    return tuple(whole_shape(p) for p in module.parameters() if not nn.parameter.is_lazy(p))


def _is_block(module: nn.Module) -> bool:
    """More than one of torch's own primitives, and something to train or to run through."""
    primitive = type(module).__module__.startswith("torch.nn.") and not _children(module, "")
    has_state = next(module.parameters(), None) is not None
    return is_callable(module) and has_state and not primitive


def _repeated(module: nn.Module, prefix: str, hints: set[str]) -> Iterator[tuple[str, nn.Module]]:
    children = _children(module, prefix)
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    kinds = defaultdict(list)
    for _, child in children:
        if _is_block(child) and _matrices(child) >= (not is_list):
            kinds[type(child)].append(child)
    blocks = {
        child: len(peers)
        for peers in kinds.values()
        if not _are_stages(peers, is_list)
        for child in peers
    }
    for name, child in children:
        # A ModuleList is looped over, even if its blocks are unlike, or one that shares weights.
        looped = isinstance(module, nn.ModuleList) and (len(kinds) > 1 or _matrices(child) > 1)
        hinted = type(child).__name__ in hints and _matrices(child) > 1
        if child in blocks and (blocks[child] > 1 or looped or hinted):
            yield name, child
        else:
            yield from _repeated(child, name, hints)


def _are_stages(peers: list[nn.Module], listed: bool) -> bool:
    """Whether ``peers`` mostly hold stacks of blocks, like ResNet's stages or two towers.

    Layers with a list of experts look the same, but repeat with identical shapes in a list.
    """
    if listed and len(peers) > 1 and len(set(map(_shapes, peers))) == 1:
        return False
    return all(2 * _stacked_matrices(peer) > _matrices(peer) for peer in peers)


def _stacked_matrices(module: nn.Module) -> int:
    """How many matrices are in the largest list of like blocks that have several each."""
    counts = [0]
    for inner in module.modules():
        if isinstance(inner, nn.ModuleList | nn.Sequential):
            blocks = [child for child in inner if _is_block(child) and _matrices(child) > 1]
            if len(set(map(type, blocks))) == 1:
                counts.append(sum(map(_matrices, blocks)))
    return max(counts)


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
            for child_name, child in _children(module, name):
                yield from outermost(child_name, child, inside)

    return _unique(outermost("", model, False))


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
        return max((max(shape) for shape in _shapes(module) if len(shape) == 2), default=0)

    width = widest(model)
    return width if all(widest(layer) < width for _, layer in layers) else 0


def entry_points(model: nn.Module, layers: Named) -> Named:
    """The modules around the layers. A step begins at whichever the user's code calls first."""
    names = [name.split(".") for name, _ in layers]
    around = {".".join(parts[:end]) for parts in names for end in range(len(parts))}
    inner = {module for _, module in layers}
    modules = _unique((name, model.get_submodule(name)) for name in sorted(around))
    return [(name, m) for name, m in modules if is_callable(m) and m not in inner]


def whole_model(model: nn.Module) -> Named:
    """With no repeated blocks, the model is the layer; its parts stand in if it is never called."""
    return [
        (name, m)
        for name, m in model.named_modules()
        if is_callable(m) and (not name or _children(m, name))
    ]


def inside_compiler(layers: Named) -> Named:
    """Tags only reach the compiler from within, so a compiled layer stands for its original."""
    found: dict[nn.Module, str] = {}
    for name, module in layers:
        while (inner := children_of(module).get(COMPILED_CHILD)) is not None:
            name, module = f"{name}.{COMPILED_CHILD}", inner
        found.setdefault(module, name.lstrip("."))
    return [(name, module) for module, name in found.items()]
