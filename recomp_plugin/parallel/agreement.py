"""Refuse a budget on every rank or on none, so that no rank is left waiting for another.

Invariant: ranks only talk over groups that the model already reduces its gradients on. Those have
the job's timeout and networking, and all their members take the same steps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from recomp_plugin._torch.modes import unrecorded
from recomp_plugin.errors import BudgetError


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    """The fake backend, used to size a run in one process, has nobody to agree with."""
    return is_distributed() and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def is_rank_zero() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def worst_refusal(
    refusal: BudgetError | None,
    minimums: Mapping[str, int],
    groups: Sequence[Any],
    device: torch.device,
) -> BudgetError | None:
    """A refusal if any rank has one, with a minimum that suits them all.

    ``groups`` are the dimensions of a mesh, so news reaches every rank by taking each in turn.
    """
    with unrecorded():
        on_host = all("cpu:" in dist.get_backend_config(group) for group in groups)
        failed = torch.full((1,), int(refusal is not None), device="cpu" if on_host else device)
        for group in groups:
            dist.all_reduce(failed, dist.ReduceOp.MAX, group)
        if not failed.item():
            return None
        reports = {dist.get_rank(): (refusal, minimums)}
        for group in groups:
            parts: list[Any] = [None] * dist.get_world_size(group)
            dist.all_gather_object(parts, reports, group)
            reports = {rank: report for part in parts for rank, report in part.items()}
    refusals = [(rank, error) for rank, (error, _) in sorted(reports.items()) if error is not None]
    rank, worst = max(refusals, key=lambda item: item[1].minimum_bytes)
    needs = (sizes.get(worst.option, 0) for _, sizes in reports.values())
    message = f"On rank {rank}: {worst}"
    minimum = max(worst.minimum_bytes, *needs)
    return BudgetError(message, minimum, worst.option, worst.breakdown, worst.lower_bound)
