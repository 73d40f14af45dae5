"""Tensor parallelism. Its collectives are operators, so traces show all that it holds."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from recomp_plugin._torch.modules import Named, has_class
from recomp_plugin.parallel.strategy import Strategy


class TensorParallel(Strategy):
    def inspect(self, outermost: nn.Module, modules: Sequence[nn.Module], layers: Named) -> bool:
        kinds = {type(parameter): parameter for parameter in outermost.parameters()}
        return any(has_class(parameter, "DTensor") for parameter in kinds.values())
