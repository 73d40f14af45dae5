"""What DDP does behind its public face. Its buckets are kept out of traces, and counted apart."""

from __future__ import annotations

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

# Every DDP wrapper that has run, since a wrapped model has no link to its wrapper, and how many of
# its forwards were to be followed by a reduction.
RUNNING_DDP: weakref.WeakKeyDictionary[DistributedDataParallel, int] = weakref.WeakKeyDictionary()


def note_forward(ddp: DistributedDataParallel) -> None:
    reduces = torch.is_grad_enabled() and ddp.require_backward_grad_sync
    RUNNING_DDP[ddp] = RUNNING_DDP.get(ddp, 0) + reduces


def is_joined(ddp: DistributedDataParallel) -> bool:
    """Whether ``ddp`` runs under ``join``, where ranks take different numbers of steps."""
    return bool(ddp._join_config.enable)


def is_in_forward(ddp: DistributedDataParallel) -> bool:
    """Lightning runs a whole ``training_step`` there, with any backward passes of its own."""
    return DistributedDataParallel._get_active_ddp_module() is ddp


def will_rebuild_buckets(ddp: DistributedDataParallel) -> bool:
    """It does so once, when a backward has shown the order of the gradients."""
    return not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)
