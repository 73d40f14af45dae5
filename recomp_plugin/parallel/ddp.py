"""DistributedDataParallel: its buckets, and the steps that all its ranks take."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from recomp_plugin._torch import patches
from recomp_plugin._torch.ddp import RUNNING_DDP, is_in_forward, is_joined, will_rebuild_buckets
from recomp_plugin._torch.modules import Named
from recomp_plugin.parallel.strategy import Strategy


class Ddp(Strategy):
    patches = patches.DDP_FORWARD
    _wrappers: Sequence[DistributedDataParallel] = ()
    # How many of their forwards had run when the ranks last agreed.
    _agreed = 0

    def inspect(self, outermost: nn.Module, modules: Sequence[nn.Module], layers: Named) -> bool:
        inside = [module for module in modules if isinstance(module, DistributedDataParallel)]
        around = [ddp for ddp in RUNNING_DDP if ddp not in inside and outermost in ddp.modules()]
        self._wrappers = [*around, *inside]
        return bool(self._wrappers)

    def stamp(self) -> Hashable:
        return len(RUNNING_DDP)

    def pins_gradients(self) -> bool:
        return any(ddp.gradient_as_bucket_view for ddp in self._wrappers)

    def lasting_bytes(self, gradient_bytes: int) -> int:
        return gradient_bytes * any(not ddp.gradient_as_bucket_view for ddp in self._wrappers)

    def renews_buffers(self) -> bool:
        return self._forwards() > 0 and any(map(will_rebuild_buckets, self._wrappers))

    def process_groups(self) -> Sequence[Any]:
        return [ddp.process_group for ddp in self._wrappers]

    def takes_equal_steps(self) -> bool:
        return not any(map(is_joined, self._wrappers))

    def synchronises_now(self, has_stepped: bool) -> bool:
        """Not under ``no_sync``, nor in a pass that one rank makes without DDP."""
        if not all(ddp.require_backward_grad_sync for ddp in self._wrappers):
            return False
        is_new = not has_stepped or self._forwards() != self._agreed
        return is_new or any(map(is_in_forward, self._wrappers))

    def note_agreement(self) -> None:
        self._agreed = self._forwards()

    def _forwards(self) -> int:
        return sum(RUNNING_DDP.get(ddp, 0) for ddp in self._wrappers)
