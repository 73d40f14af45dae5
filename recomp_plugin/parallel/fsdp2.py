"""What FSDP2 holds beside this rank's shards, and which modules can be layers under it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recomp_plugin._torch import patches
from recomp_plugin._torch.fsdp import GroupBytes, ShardGroup
from recomp_plugin._torch.modules import Named, has_class, is_callable
from recomp_plugin.devices import Device
from recomp_plugin.errors import ConfigError
from recomp_plugin.parallel.strategy import Strategy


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


class Fsdp2(Strategy):
    regathers_weights = True
    # Outer groups come first. For each: the indices of the groups around it, and its sizes.
    groups: Sequence[ShardGroup] = ()
    _around: Sequence[Sequence[int]] = ()
    _sizes: Sequence[GroupBytes] = ()
    _meshes: Sequence[Any] = ()
    # Once seen, these stay: what one step of an accumulation leaves, the next one finds.
    _defers = _lingers = False

    def inspect(self, outermost: nn.Module, modules: Sequence[nn.Module], layers: Named) -> bool:
        sharded = {
            type(m): has_class(m, "FSDPModule") for m in {type(m): m for m in modules}.values()
        }
        found = (ShardGroup(module) for module in modules if sharded[type(module)])
        groups = list({id(group.state): group for group in found}.values())
        if groups and self.options.rules.has_segments:
            raise ConfigError(
                "policy='sqrt' is not supported under FSDP2, which has freed the earlier layers' "
                "weights when a segment is rebuilt. Use policy='full' or a budget."
            )
        if len(groups) != len(self.groups):
            for name, layer in layers:
                if holds_inner_group(layer):
                    raise ConfigError(
                        f"fully_shard was applied inside layer '{name}' after attach. Call attach "
                        "once the model is sharded."
                    )
            inside = [set(group.module.modules()) for group in groups]
            self._around = [
                [outer for outer in range(index) if group.module in inside[outer]]
                for index, group in enumerate(groups)
            ]
            self._meshes = list(dict.fromkeys(mesh for group in groups for mesh in group.meshes))
            # Not before it is needed, since importing FSDP takes seconds.
            self.groups, self.patches = groups, patches.FSDP_GROUPS
        return bool(groups)

    def fit_layers(self, layers: Named) -> Named:
        is_cut = any(holds_inner_group(module) for _, module in layers)
        return split_at_groups(layers) if is_cut else layers

    def stamp(self) -> Hashable:
        return self.settings()

    def computing_device(self) -> torch.device | None:
        return next(filter(None, (group.offloaded_from for group in self.groups)), None)

    def process_groups(self) -> Sequence[Any]:
        return [group for mesh in self._meshes for group in mesh.get_all_groups()]

    def frees_step_bytes(self) -> bool:
        return not self.settings()[1]

    def shards(self) -> dict[int, Tensor]:
        return {key: shard for group in self.groups for key, shard in group.shards().items()}

    def settings(self) -> tuple[bool, bool]:
        """Whether whole gradients, and whole weights, outlast a backward."""
        self._defers = self._defers or any(group.defers_reduction for group in self.groups)
        self._lingers = self._lingers or not all(g.frees_after_backward for g in self.groups)
        return self._defers, self._lingers

    def present_step_bytes(self) -> int:
        return sum(
            size.weights * group.is_gathered
            + size.reduced * (self._defers and group.holds_gradients)
            for group, size in zip(self.groups, self._sizes, strict=False)
        )

    def step_bytes(self, device: Device) -> int:
        """A bound on gathered weights, whole gradients and the collectives' buffers at any time."""
        staged = device.stages_collectives
        defers, lingers = self.settings()
        pairs = list(zip(self.groups, self._around, strict=True))
        self._sizes = sizes = [group.sizes(not around) for group, around in pairs]
        kept = [size.weights if lingers else size.kept for size in sizes]
        held = [max(size.gradients, size.reduced) * defers + size.replicated for size in sizes]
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
