"""What FSDP2 does behind its public face: its settings, and its own allocations.

Its buffers are kept out of traces. It frees gathered weights by resizing a storage, and makes some
buffers only once, so a trace would take those for activations that never die. They are counted
from the settings instead.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

GROUP_CLASS = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
# The storages that FSDP2 gathers weights into, by id.
GATHERED: weakref.WeakValueDictionary[int, UntypedStorage] = weakref.WeakValueDictionary()


def note_gathered(group: Any) -> None:
    for parameter in group.fsdp_params:
        for tensor in parameter.all_gather_outputs:
            storage = tensor.untyped_storage()
            GATHERED[id(storage)] = storage


class GroupBytes(NamedTuple):
    """One FSDP2 group's buffers, whole unless said otherwise."""

    weights: int
    gradients: int
    # The reduction's input; and its output with any cast of it, on this rank.
    reduced: int
    reduced_shard: int
    # This rank's weights after the cast to the type that is gathered.
    cast_shard: int
    # What stays gathered between forward and backward.
    kept: int
    # Under HSDP, the input of the all-reduce over replicas, which stays until backward ends.
    replicated: int


class ShardGroup:
    """The parameters of one ``fully_shard`` call."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.state = state = module._get_fsdp_state()  # type: ignore[operator]
        # In older versions of torch a call has one parameter group at most.
        parts = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        self._parts = [part for part in parts if part is not None]

    def _parameters(self) -> Iterator[tuple[Any, Any]]:
        return ((part, parameter) for part in self._parts for parameter in part.fsdp_params)

    def shards(self) -> dict[int, Tensor]:
        """By id, the gathered parameters that stand in the module while it runs: their shards."""
        parameters = (p for _, p in self._parameters() if hasattr(p, "_unsharded_param"))
        return {id(p._unsharded_param): p.sharded_param for p in parameters}

    @property
    def meshes(self) -> list[Any]:
        return [part.mesh_info.mesh for part in self._parts]

    @property
    def offloaded_from(self) -> torch.device | None:
        """The device that computes, if the shards are kept on the host."""
        offloads = any(parameter.offload_to_cpu for _, parameter in self._parameters())
        return self.state._device if offloads else None

    @property
    def is_gathered(self) -> bool:
        return any(part.is_unsharded for part in self._parts)

    @property
    def defers_reduction(self) -> bool:
        return not all(part.reduce_grads for part in self._parts)

    @property
    def holds_gradients(self) -> bool:
        """Whether whole gradients are waiting for a deferred reduction."""
        return any(
            p.unsharded_accumulated_grad is not None
            or getattr(getattr(p, "_unsharded_param", None), "grad", None) is not None
            for _, p in self._parameters()
        )

    @property
    def frees_after_backward(self) -> bool:
        return all(part.reshard_after_backward for part in self._parts)

    @property
    def prefetched(self) -> int:
        """How many other groups are gathered while this one runs."""
        state = self.state
        return max(
            1, len(state._states_to_forward_prefetch), len(state._states_to_backward_prefetch)
        )

    def sizes(self, is_outermost: bool) -> GroupBytes:
        # A root decides in its first forward that it stays gathered.
        stays = is_outermost and self.state._is_root is None
        stays = stays and getattr(self.state, "_auto_reshard_after_forward", False)
        rows = [(0,) * len(GroupBytes._fields)]
        for part, parameter in self._parameters():
            ranks, policy = getattr(parameter.mesh_info, "shard_mesh_size", 1), part.mp_policy
            own = parameter.sharded_param
            count = math.prod(parameter.padded_sharded_param_size)
            used = (own.is_floating_point() and policy.param_dtype) or own.dtype
            summed = policy.reduce_dtype or used
            weights = count * ranks * used.itemsize
            trained = count * own.requires_grad
            after = part.post_forward_mesh_info
            if stays or after is None:
                kept = weights
            else:
                kept = 0 if after == part.mesh_info else weights // after.shard_mesh_size
            rows.append(
                (
                    weights,
                    trained * ranks * used.itemsize,
                    trained * ranks * summed.itemsize,
                    trained * (summed.itemsize + own.itemsize * (summed is not own.dtype)),
                    count * used.itemsize * (used is not own.dtype),
                    kept,
                    trained * summed.itemsize * hasattr(part.mesh_info, "replicate_mesh_size"),
                )
            )
        return GroupBytes(*map(sum, zip(*rows, strict=True)))
