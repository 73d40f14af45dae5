"""What FSDP2 holds beside this rank's shards, and which modules can be layers under it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from recomp_plugin.runtime.layers import Named, is_callable
from recomp_plugin.tape.distributed import GroupBytes, ShardGroup


def has_class(item: object, name: str) -> bool:
    """By name, so that no package has to be imported to ask."""
    return any(kind.__name__ == name for kind in type(item).__mro__)


def holds_inner_group(module: nn.Module) -> bool:
    return any(has_class(inner, "FSDPModule") for inner in module.modules() if inner is not module)


def split_at_groups(layers: Named) -> Named:
    """Replace each layer that has groups inside it by its parts.

    An inner group's weights are gathered only while that group runs, so a rebuild elsewhere in the
    layer could not read them.
    """

    def parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if is_callable(module) and not holds_inner_group(module):
            yield name, module
        else:
            for child_name, child in module.named_children():
                yield from parts(f"{name}.{child_name}".lstrip("."), child)

    found = {module: name for layer in layers for name, module in parts(*layer)}
    return [(name, module) for module, name in found.items()]


class Sharding:
    """The FSDP2 groups among ``modules``, outer ones first."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        found = (ShardGroup(module) for module in modules if has_class(module, "FSDPModule"))
        self.groups = list({id(group.state): group for group in found}.values())
        inside = [set(group.module.modules()) for group in self.groups]
        self._around = [
            [outer for outer in range(index) if group.module in inside[outer]]
            for index, group in enumerate(self.groups)
        ]
        self._sizes: list[GroupBytes] = []
        # Once seen, these stay: what one step of an accumulation leaves, the next one finds.
        self._defers = self._lingers = False

    def shards(self) -> dict[int, Tensor]:
        return {key: shard for group in self.groups for key, shard in group.shards().items()}

    def settings(self) -> tuple[bool, bool]:
        """Whether whole gradients, and whole weights, outlast a backward."""
        self._defers = self._defers or any(group.defers_reduction for group in self.groups)
        self._lingers = self._lingers or not all(g.frees_after_backward for g in self.groups)
        return self._defers, self._lingers

    def present_bytes(self) -> int:
        return sum(
            size.weights * group.is_gathered
            + size.reduced * (self._defers and group.holds_gradients)
            for group, size in zip(self.groups, self._sizes, strict=False)
        )

    def peak_bytes(self, staged: bool) -> int:
        """A bound on gathered weights, whole gradients and the collectives' buffers at any time.

        ``staged`` is for gloo, which works on its own copy of a collective's whole tensor.
        """
        defers, lingers = self.settings()
        pairs = list(zip(self.groups, self._around, strict=True))
        self._sizes = sizes = [group.sizes(not around) for group, around in pairs]
        kept = [size.weights if lingers else size.kept for size in sizes]
        held = [max(size.gradients, size.reduced) * defers for size in sizes]
        most = 0
        for index, (group, around) in enumerate(pairs):
            own = sizes[index]
            others = [size for i, size in enumerate(sizes) if i != index and i not in around]
            # Meanwhile the next group is being gathered, and the last one's reduction is held.
            beside = max((size.weights for size in others), default=0)
            last = max((size.reduced for size in others), default=0)
            gone = kept[index] * (not lingers)
            gathering = 2 * own.weights + own.cast_shard - gone
            running = own.weights - kept[index] + last
            running += max(own.gradients, own.weights, staged * (beside + own.cast_shard))
            reducing = own.reduced + max(own.gradients, staged * own.reduced + own.reduced_shard)
            # An outer group keeps its all-gather's buffer in forward, its gradients in backward.
            outer = sum(2 * sizes[i].weights - kept[i] for i in around)
            busiest = max(gathering, running, reducing - gone)
            most = max(most, outer + group.prefetched * beside + busiest)
        return sum(kept) + sum(held) + most
