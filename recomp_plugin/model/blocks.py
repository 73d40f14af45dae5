"""Tell a model's repeated blocks from the stages that hold them, by its tree of modules alone.

A *stack* is a list in which like blocks run one after another. A *stage* is a module whose weight
matrices mostly lie in stacks. Layers are the outermost repeated modules that are no stages.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from torch import nn

from recomp_plugin._torch.modules import Named, children_of, is_callable, unsplit_classes
from recomp_plugin._torch.zero import whole_shape

_LISTS = nn.ModuleList | nn.Sequential | nn.ModuleDict
# Roughly what a block saves for each of its matrices, in multiples of its input.
_SAVED_PER_MATRIX = 4


def find_blocks(model: nn.Module) -> Named:
    """In module order, none inside another; empty if nothing repeats."""
    tree = _Tree(model)
    found = unique(tree.repeated(model, ""))
    # A block may also stand alone, as in a stage of one. transformers' hints also name embeddings
    # and whole stages, so they come last.
    hints = {name for m in model.modules() for name in unsplit_classes(m)}
    tree.known = {tree.kind(block) for _, block in found if tree.matrices(block) > 1}
    tree.hints = set() if found else hints
    found = unique(tree.repeated(model, ""))
    # The caches are in a cycle, and would keep a discarded model alive until the next collection.
    tree.matrices.cache_clear()
    tree.kind.cache_clear()
    return found


def unique(found: Iterator[tuple[str, nn.Module]]) -> Named:
    first: dict[nn.Module, str] = {}
    for name, module in found:
        first.setdefault(module, name)
    return [(name, module) for module, name in first.items()]


def named_children(module: nn.Module, prefix: str) -> Named:
    items = children_of(module).items()
    return [(f"{prefix}.{name}".lstrip("."), child) for name, child in items if child is not None]


def shapes_of(module: nn.Module) -> tuple[Sequence[int], ...]:
    return tuple(whole_shape(p) for p in module.parameters() if not nn.parameter.is_lazy(p))


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for child in children_of(module).values() if child is not None]


def _is_block(module: nn.Module) -> bool:
    """More than one of torch's own primitives, and something to train or to run through."""
    primitive = type(module).__module__.startswith("torch.nn.") and not _children(module)
    has_state = next(module.parameters(), None) is not None
    return is_callable(module) and has_state and not primitive


def _is_numbered(module: nn.Module) -> bool:
    """Whether its children are ``b1``, ``b2`` and so on, which makes it a list in all but class."""
    names = children_of(module)
    return len(names) > 1 and len({name.rstrip("0123456789") for name in names}) == 1


def _has_norm(module: nn.Module) -> bool:
    return any("norm" in type(inner).__name__.lower() for inner in module.modules())


class _Tree:
    def __init__(self, model: nn.Module) -> None:
        self.matrices, self.kind = cache(self._matrices), cache(self._kind)
        # Kinds, and names of classes, that are layers even where they stand alone.
        self.known: set[Any] = set()
        self.hints: set[str] = set()
        self._stacked: set[Any] = set()
        for module in model.modules():
            # Experts and heads are listed too, but run side by side and have no norm.
            is_serial = isinstance(module, nn.Sequential)
            members = [block for block in self._members(module) if is_serial or _has_norm(block)]
            counts = Counter((type(block), self.kind(block)) for block in members)
            self._stacked.update(kind for kind, count in counts.items() if count > 1)

    def _matrices(self, module: nn.Module) -> int:
        own = module.parameters(recurse=False)
        count = sum(nn.parameter.is_lazy(p) or len(whole_shape(p)) > 1 for p in own)
        count += sum(map(self.matrices, module.children()))
        # With an adapter or a parametrisation, ``weight`` is a property that stands for several.
        return min(count, 1) if hasattr(type(module), "weight") else count

    def _kind(self, module: nn.Module) -> Any:
        """Its class, or that of the block which it only wraps, as a residual connection does."""
        core, kind = module, None
        while self.matrices(core) > 1:
            if not isinstance(core, _LISTS) or not type(core).__module__.startswith("torch.nn."):
                kind = type(core)
            inner = [child for child in core.children() if self.matrices(child)]
            if len(inner) != 1 or self.matrices(inner[0]) < self.matrices(core):
                break
            core = inner[0]
        return kind or (type(core), *map(type, _children(core)))

    def _members(self, module: nn.Module) -> list[nn.Module]:
        """If it is a list, the blocks in it that have several matrices."""
        if not (isinstance(module, _LISTS) or _is_numbered(module)):
            return []
        return [each for each in _children(module) if self.matrices(each) > 1 and _is_block(each)]

    def _in_stacks(self, module: nn.Module) -> Iterator[nn.Module]:
        """The innermost blocks within it that are of a kind that is stacked somewhere."""
        members = self._members(module)
        for child in module.children():
            inner = list(self._in_stacks(child))
            is_stacked = child in members and (type(child), self.kind(child)) in self._stacked
            yield from [child] if is_stacked and not self._are_most(inner, child) else inner

    def _are_most(self, blocks: list[nn.Module], module: nn.Module) -> bool:
        return 2 * sum(map(self.matrices, blocks)) > self.matrices(module)

    def _stages_among(self, peers: list[nn.Module], is_listed: bool) -> list[nn.Module]:
        """``peers`` are the children of one module that share a class."""
        repeats = Counter(map(shapes_of, peers) if is_listed else ())
        most = max(repeats.values(), default=1)

        def is_made_of(peer: nn.Module, blocks: list[nn.Module]) -> bool:
            # Splitting n like stages of k blocks keeps n(k - 1) more inputs, and rebuilds k - 1
            # fewer blocks at a time.
            saved = _SAVED_PER_MATRIX * max(map(self.matrices, blocks), default=0)
            return self._are_most(blocks, peer) and most < saved

        # Without norms, only their differing sizes tell stages from layers of experts.
        differ = len(peers) == 1 or most < len(peers)
        if differ and all(is_made_of(peer, self._largest_list(peer)) for peer in peers):
            return peers
        return [
            peer
            for peer in peers
            if is_made_of(peer, blocks := list(self._in_stacks(peer)))
            and (len(blocks) > 1 or repeats[shapes_of(peer)] < 2)
        ]

    def _largest_list(self, module: nn.Module, alike: bool = True) -> list[nn.Module]:
        """The blocks of the list within it that has the most matrices."""
        lists = [self._members(each) for each in module.modules() if isinstance(each, _LISTS)]
        lists = [blocks for blocks in lists if not alike or len(set(map(type, blocks))) == 1]
        return max(lists, key=lambda blocks: sum(map(self.matrices, blocks)), default=[])

    def repeated(
        self, module: nn.Module, prefix: str, is_stage: bool = False
    ) -> Iterator[tuple[str, nn.Module]]:
        children, is_list = named_children(module, prefix), isinstance(module, _LISTS)
        classes = defaultdict(list)
        for _, child in children:
            if _is_block(child) and self.matrices(child) >= (not is_list):
                classes[type(child)].append(child)
        # For each child that may be a layer, how many there are like it.
        counts: dict[nn.Module, int] = {}
        in_series: set[nn.Module] = set()
        for peers in classes.values():
            stages = self._stages_among(peers, is_list)
            if len(stages) > 1 if is_list else is_stage and isinstance(peers[0], _LISTS):
                # Beside other stages, so is one whose blocks are unlike, or that has only one.
                stages += [p for p in peers if self._are_most(self._largest_list(p, False), p)]
                in_series.update(stages)
            elif len(stages) > 1 and not isinstance(peers[0], _LISTS):
                in_series.update(stages)
            others = [peer for peer in peers if peer not in stages]
            kinds = Counter(map(self.kind, others))
            for peer in others:
                # A stem and a head have nothing in common with the stages but ``nn.Sequential``.
                is_odd = stages and type(peer) is nn.Sequential
                counts[peer] = kinds[self.kind(peer)] if is_odd else len(peers)
        for name, child in children:
            is_whole = self.matrices(child) > 1
            # A ModuleList is looped over, even if its blocks are unlike, or it has only one.
            looped = isinstance(module, nn.ModuleList) and (len(classes) > 1 or is_whole)
            is_named = type(child).__name__ in self.hints or self.kind(child) in self.known
            stands_alone = is_whole and (is_named or (is_stage and is_list))
            if child in counts and (counts[child] > 1 or looped or stands_alone):
                yield name, child
            else:
                is_body = is_stage and not is_list and isinstance(child, _LISTS)
                yield from self.repeated(child, name, is_body or child in in_series)
