"""What training on several devices means for layers, for a budget, and for refusing one."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recomp_plugin.config import Options
from recomp_plugin.errors import BudgetError, ConfigError
from recomp_plugin.runtime.layers import Named
from recomp_plugin.runtime.sharding import Sharding, has_class, holds_inner_group, split_at_groups
from recomp_plugin.tape.distributed import (
    DDP_WATCH,
    RUNNING_DDP,
    fsdp_watch,
    is_in_forward,
    is_joined,
)
from recomp_plugin.tape.internals import Interposer, unrecorded

# These swap or replicate a module's weights where no operator shows it.
_REFUSED = {
    "DataParallel": "DistributedDataParallel",
    "FullyShardedDataParallel": "FSDP2 (fully_shard)",
    "XlaFullyShardedDataParallel": "FSDP2 (fully_shard)",
    "DeepSpeedEngine": "DDP or FSDP2 (fully_shard)",
}
# For each default process group, the gloo groups made for agreeing, by their ranks.
_GROUPS: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def refuse(name: str, instead: str) -> ConfigError:
    return ConfigError(
        f"{name} is not supported: recomputation cannot be kept exact under it. Use {instead}."
    )


def _is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_rank_zero() -> bool:
    return not _is_running() or dist.get_rank() == 0


class Parallelism:
    """How one model is spread over ranks. It may be wrapped or sharded after this is made."""

    def __init__(self, outermost: nn.Module, options: Options, every_rank: bool = False) -> None:
        """``every_rank`` is the host's word that all ranks train this model in step."""
        self._outermost = outermost
        self._options = options
        self._every_rank = every_rank
        self._layers: Named = []
        self._watches: dict[Interposer, weakref.finalize[..., Any]] = {}
        self._sharding = Sharding([])
        self._stepped = self._closed = False
        # How many of DDP's forwards had run when the ranks last agreed.
        self._agreed = 0
        self.inspect()

    def inspect(self) -> None:
        """Look at the model as it is now, and refuse what cannot be kept exact."""
        modules = list(self._outermost.modules())
        classes = {kind.__name__ for own in set(map(type, modules)) for kind in own.__mro__}
        for name, instead in _REFUSED.items():
            if name in classes:
                raise refuse(name, instead)
        own = set(modules)
        around = [ddp for ddp in RUNNING_DDP if ddp not in own and self._outermost in ddp.modules()]
        self._ddp = [*around, *(m for m in modules if isinstance(m, DistributedDataParallel))]
        self.sharded = "FSDPModule" in classes
        if self.sharded:
            self._inspect_groups(modules)
        split = any(has_class(parameter, "DTensor") for parameter in self._outermost.parameters())
        together = self._every_rank or split or self.sharded or bool(self._ddp)
        # The fake backend, used to size a run in one process, has nobody to agree with.
        several = _is_running() and dist.get_world_size() > 1 and dist.get_backend() != "fake"
        self.agrees = together and several and self._options.has_budget
        if _is_running():
            self._watch(DDP_WATCH)

    def _inspect_groups(self, modules: list[nn.Module]) -> None:
        if self._options.policy == "sqrt":
            raise ConfigError(
                "policy='sqrt' is not supported under FSDP2, which has freed the earlier layers' "
                "weights when a segment is rebuilt. Use policy='full' or a budget."
            )
        sharding = Sharding(modules)
        if len(sharding.groups) != len(self._sharding.groups):
            for name, layer in self._layers:
                if holds_inner_group(layer):
                    raise ConfigError(
                        f"fully_shard was applied inside layer '{name}' after attach. Call attach "
                        "once the model is sharded."
                    )
            self._sharding = sharding
        self._watch(fsdp_watch())

    def _watch(self, watch: Interposer) -> None:
        if watch not in self._watches and not self._closed:
            watch.acquire()
            self._watches[watch] = weakref.finalize(self, watch.release)

    def close(self) -> None:
        self._closed = True
        for release in self._watches.values():
            release()

    def fit_layers(self, model: nn.Module, layers: Named) -> Named:
        """The layers to wrap in place of ``layers``, which sharding may have cut across."""
        whole = layers or [("", model)]
        if self.sharded and any(holds_inner_group(module) for _, module in whole):
            layers = split_at_groups(whole)
        self._layers = layers or whole
        return layers

    def stamp(self, at_step: bool = False) -> Hashable:
        """Changes when the buffers may have; always at the first step, after a late ``prepare``."""
        self._stepped |= at_step
        return self._stepped, len(RUNNING_DDP), self.sharded and self._sharding.settings()

    def parameters(self, model: nn.Module) -> list[Tensor]:
        """This rank's own parameters, also while gathered ones stand in for them."""
        shards = self._sharding.shards()
        return [shards.get(id(parameter), parameter) for parameter in model.parameters()]

    @property
    def offloaded_from(self) -> torch.device | None:
        return next(filter(None, (group.offloaded_from for group in self._sharding.groups)), None)

    @property
    def pins_gradients(self) -> bool:
        """Whether gradients live in DDP's buckets, which setting them to None does not free."""
        return any(ddp.gradient_as_bucket_view for ddp in self._ddp)

    def bucket_bytes(self, gradient_bytes: int) -> int:
        return gradient_bytes * any(not ddp.gradient_as_bucket_view for ddp in self._ddp)

    def gathered_peak(self, device: torch.device) -> int:
        """The most that FSDP2 holds during a step, on top of this rank's shards."""
        return self._sharding.peak_bytes(staged=device.type == "cpu")

    @property
    def frees_gathered(self) -> bool:
        """Whether FSDP2 holds no whole weights between steps."""
        return not self._sharding.settings()[1]

    def gathered_now(self) -> int:
        return self._sharding.present_bytes()

    def can_agree_now(self) -> bool:
        """Only in a step that every rank is sure to take.

        That leaves out ``no_sync``, ``join``, and a pass that one rank makes behind DDP's back.
        """
        if not self.will_agree_later() or not all(d.require_backward_grad_sync for d in self._ddp):
            return False
        if not self._ddp or not self._stepped:
            return True
        return self._forwards() != self._agreed or any(map(is_in_forward, self._ddp))

    def _forwards(self) -> int:
        return sum(RUNNING_DDP.get(ddp, 0) for ddp in self._ddp)

    def will_agree_later(self) -> bool:
        return self.agrees and not any(map(is_joined, self._ddp))

    def _group(self) -> Any:
        """Its own group on the host: no device waits, and no order with the model's collectives."""
        ranks = None
        if self._ddp and not self._every_rank:
            members = dist.get_process_group_ranks(self._ddp[0].process_group)
            ranks = tuple(members) if len(members) < dist.get_world_size() else None
        groups = _GROUPS.setdefault(dist.group.WORLD, {})
        if ranks not in groups:
            groups[ranks] = dist.new_group(
                ranks and list(ranks), backend="gloo", use_local_synchronization=bool(ranks)
            )
        return groups[ranks]

    def agree(self, refusal: BudgetError | None, minimums: dict[str, int]) -> BudgetError | None:
        """Refuse on every rank if any rank does, with a minimum that suits them all."""
        self._agreed = self._forwards()
        with unrecorded():
            group = self._group()
            failed = torch.tensor([int(refusal is not None)], device="cpu")
            dist.all_reduce(failed, dist.ReduceOp.MAX, group)
            if not failed.item():
                return None
            reports: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(reports, (dist.get_rank(), refusal, minimums), group)
        refusals = [(rank, error) for rank, error, _ in reports if error is not None]
        rank, worst = max(refusals, key=lambda item: item[1].minimum_bytes)
        minimum = max(worst.minimum_bytes, *(needs.get(worst.option, 0) for *_, needs in reports))
        message = f"On rank {rank}: {worst}"
        return BudgetError(message, minimum, worst.option, worst.breakdown, worst.lower_bound)
