"""Tensor parallelism. Its collectives are operators, so traces show all that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from recomp_plugin._torch.modules import Named, has_class
from recomp_plugin.parallel.strategy import Strategy


class TensorParallel(Strategy):
    _meshes: Sequence[Any] = ()

    def inspect(self, outermost: nn.Module, modules: Sequence[nn.Module], layers: Named) -> bool:
        parameters: list[Any] = list(outermost.parameters())
        samples = {type(parameter): parameter for parameter in parameters}
        kinds = {kind for kind, sample in samples.items() if has_class(sample, "DTensor")}
        self._meshes = list(dict.fromkeys(p.device_mesh for p in parameters if type(p) in kinds))
        return bool(kinds)

    def process_groups(self) -> Sequence[Any]:
        return [group for mesh in self._meshes for group in mesh.get_all_groups()]
