"""What training on several devices means for a budget, and for refusing one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from recomp_plugin.config import Options
from recomp_plugin.errors import BudgetError, ConfigError
from recomp_plugin.tape.internals import unrecorded

# These swap or replicate a module's weights where no operator shows it.
_REFUSED = {
    "DataParallel": "DistributedDataParallel",
    "FullyShardedDataParallel": "FSDP2 (fully_shard)",
    "XlaFullyShardedDataParallel": "FSDP2 (fully_shard)",
    "DeepSpeedEngine": "DDP or FSDP2 (fully_shard)",
}


def refuse(name: str, instead: str) -> ConfigError:
    return ConfigError(
        f"{name} is not supported: recomputation cannot be kept exact under it. Use {instead}."
    )


def is_rank_zero() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def _has_class(module: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(module).__mro__)


class Parallelism:
    def __init__(self, outermost: nn.Module, options: Options, every_rank: bool = False) -> None:
        """``every_rank`` is the host's word that all ranks train this model in step."""
        modules = list(outermost.modules())
        for name, instead in _REFUSED.items():
            if any(_has_class(module, name) for module in modules):
                raise refuse(name, instead)
        self._ddp = [m for m in modules if isinstance(m, DistributedDataParallel)]
        self._groups = [m for m in modules if _has_class(m, "FSDPModule")]
        self.sharded = bool(self._groups)
        if self.sharded and options.policy == "sqrt":
            raise ConfigError(
                "policy='sqrt' is not supported under FSDP2, which has freed the earlier layers' "
                "weights when a segment is rebuilt. Use policy='full' or a budget."
            )
        split = any(hasattr(parameter, "_local_tensor") for parameter in outermost.parameters())
        together = every_rank or split or bool(self._ddp)
        running = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.agrees = together and running and options.has_budget
        self._gathered = _gathered_bytes(self._groups)
        self._group: Any = None
        if self.agrees:
            # Its own group on the host: no device waits, and no order with the model's collectives.
            ranks = dist.get_process_group_ranks(self._ddp[0].process_group) if self._ddp else None
            local = ranks is not None and len(ranks) < dist.get_world_size()
            self._group = dist.new_group(ranks, backend="gloo", use_local_synchronization=local)

    def buffer_bytes(self, gradient_bytes: int) -> int:
        """DDP's buckets and FSDP's gathered weights, which come on top of this rank's own state."""
        copies = any(not ddp.gradient_as_bucket_view for ddp in self._ddp)
        return gradient_bytes * copies + self._gathered

    def can_agree_now(self) -> bool:
        """Under ``no_sync`` or ``join``, ranks need not run the same number of steps."""
        return self.agrees and all(
            ddp.require_backward_grad_sync and not ddp._join_config.enable for ddp in self._ddp
        )

    def will_agree_later(self) -> bool:
        return self.agrees and not any(ddp._join_config.enable for ddp in self._ddp)

    def agree(self, refusal: BudgetError | None, minimums: dict[str, int]) -> BudgetError | None:
        """Return a refusal on every rank if any rank has one, with a minimum that suits them all."""
        with unrecorded():
            failed = torch.tensor([int(refusal is not None)], device="cpu")
            dist.all_reduce(failed, dist.ReduceOp.MAX, self._group)
            if not failed.item():
                return None
            reports: list[Any] = [None] * dist.get_world_size(self._group)
            dist.all_gather_object(reports, (refusal, minimums), self._group)
        refusals = [(rank, error) for rank, (error, _) in enumerate(reports) if error is not None]
        rank, worst = max(refusals, key=lambda item: item[1].minimum_bytes)
        minimum = max(worst.minimum_bytes, *(needs.get(worst.option, 0) for _, needs in reports))
        message = f"On rank {rank}: {worst}"
        return BudgetError(message, minimum, worst.option, worst.breakdown, worst.lower_bound)


def _gathered_bytes(groups: Sequence[nn.Module]) -> int:
    """FSDP2's peak in whole weights and gradients: the root's, a layer's and the next layer's."""
    claimed: set[int] = set()
    sizes = []
    for group in reversed(groups):  # Inner groups first, as fully_shard assigns parameters.
        own = [p for p in group.parameters() if id(p) not in claimed]
        claimed.update(map(id, own))
        sizes.append(sum(math.prod(p.shape) * p.itemsize for p in own))
    return 2 * sizes[-1] + 4 * max(sizes[:-1], default=0) if sizes else 0
