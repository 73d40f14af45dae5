"""Refuse a budget on every rank or on none, so that no rank is left waiting for another."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from recomp_plugin._torch.modes import unrecorded
from recomp_plugin.errors import BudgetError

# For each default process group, the gloo groups made for agreeing, by their ranks.
_GROUPS: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    """The fake backend, used to size a run in one process, has nobody to agree with."""
    return is_distributed() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def is_rank_zero() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def _group(members: Sequence[int] | None) -> Any:
    """A group on the host: no device waits, and no order with the model's collectives."""
    ranks = tuple(members) if members and len(members) < dist.get_world_size() else None
    groups = _GROUPS.setdefault(dist.group.WORLD, {})
    if ranks not in groups:
        groups[ranks] = dist.new_group(
            ranks and list(ranks), backend="gloo", use_local_synchronization=bool(ranks)
        )
    return groups[ranks]


def worst_refusal(
    refusal: BudgetError | None, minimums: Mapping[str, int], ranks: Sequence[int] | None
) -> BudgetError | None:
    """A refusal if any of ``ranks`` has one, with a minimum that suits them all."""
    with unrecorded():
        group = _group(ranks)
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
