"""The memory of an optimizer's state and of its step, known before either first appears."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from recomp_plugin._torch.tensors import local, sparse_parts, tensors_in
from recomp_plugin.devices import device_for

# In place of an optimizer's own, where a strategy fills those only for a step.
Groups = Sequence[Mapping[str, Any]]


class _Needs(NamedTuple):
    """In multiples of a parameter's bytes."""

    state: float
    # Temporaries of the one-tensor-at-a-time loop: for the current tensor, and left from the last.
    current: int
    left_over: int
    # Temporaries of the ``foreach`` implementation, over all tensors at once.
    foreach: int
    # Numbers of four bytes beside each parameter's state, such as the step count.
    scalars: int = 1


def bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    shards = (local(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    return sum(_bytes(shard) for shard in shards if shard.device == device)


def _bytes(tensor: Tensor) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # Such as quantised state, with its codes and scales.
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(_bytes(part) for part in parts if isinstance(part, Tensor))
    if tensor.is_sparse:
        return sum(part.nbytes for part in sparse_parts(tensor))
    return tensor.numel() * tensor.itemsize


def _torch_names(optimizer: Optimizer) -> set[str]:
    """Other packages use the same names for optimizers with quantised or factored state."""
    own = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim"))
    # The state of L-BFGS is a history, which grows.
    return {kind.__name__ for kind in own} - {"Optimizer", "LBFGS"}


def is_known(optimizer: Optimizer) -> bool:
    return bool(_torch_names(optimizer)) or _is_deepspeed_adam(optimizer)


def _is_deepspeed_adam(optimizer: Optimizer) -> bool:
    """What a DeepSpeed config's "Adam" and "AdamW" become. Their kernels work in place."""
    return type(optimizer).__module__.startswith("deepspeed.ops.adam")


def _needs(optimizer: Optimizer, group: Mapping[str, Any]) -> _Needs:
    names = _torch_names(optimizer)
    if _is_deepspeed_adam(optimizer):
        return _Needs(2, 0, 0, 0)
    if not names:  # No budget is refused on a guess, so its state counts once it exists.
        return _Needs(0, 2, 1, 1)
    momentum = bool(group.get("momentum"))
    if "SGD" in names:
        nesterov = int(bool(group.get("nesterov")))
        return _Needs(momentum, nesterov, 0, 0)
    if "RMSprop" in names:
        return _Needs(1 + momentum + bool(group.get("centered")), 1, 1, 1)
    if "Adagrad" in names:
        return _Needs(1, 1, 1, 2)
    if "Adafactor" in names:
        return _Needs(0, 1, 1, 1)
    if "Muon" in names:
        return _Needs(1, 4, 0, 0)
    if "ASGD" in names:
        return _Needs(1, 0, 0, 1, scalars=3)
    if "NAdam" in names:
        return _Needs(2, 2, 1, 1, scalars=2)
    if "Adamax" in names:
        return _Needs(2, 1, 0, 1)
    if "RAdam" in names:
        return _Needs(2, 4, 1, 2)
    if names & {"Adadelta", "Rprop"}:
        return _Needs(2, 2, 1, 2)
    return _Needs(2 + bool(group.get("amsgrad")), 2, 1, 1)


def state_bytes(
    optimizer: Optimizer, device: torch.device, groups: Groups | None = None
) -> tuple[int, int]:
    """Bytes of state now, and once every trainable parameter has been stepped."""
    present = expected = 0
    for group in groups or optimizer.param_groups:
        needs = _needs(optimizer, group)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if state:
                present += bytes_on(device, tensors_in(state))
            elif parameter.requires_grad and needs.state:
                expected += round(needs.state * bytes_on(device, [parameter])) + 4 * needs.scalars
    return present, present + expected


def step_bytes(optimizer: Optimizer, device: torch.device, groups: Groups | None = None) -> int:
    """The most that one ``step`` allocates and frees again."""
    most = 0
    # These shrink weights in place, and take tensors one at a time on every device.
    is_lone = bool(_torch_names(optimizer) & {"Adafactor", "Muon"})
    for group in groups or optimizer.param_groups:
        if group.get("fused") or _is_deepspeed_adam(optimizer):
            continue
        needs = _needs(optimizer, group)
        sizes = [bytes_on(device, [p]) for p in group["params"] if p.requires_grad]
        # Coupled weight decay and ``maximize`` work on a copy of the gradient.
        is_decoupled = group.get("decoupled_weight_decay", not is_known(optimizer) or is_lone)
        decays = group.get("weight_decay") and not is_decoupled
        copies = int(bool(decays or group.get("maximize")))
        foreach = group.get("foreach", False)
        if foreach or (foreach is None and not is_lone and device_for(device).prefers_foreach):
            most = max(most, (needs.foreach + copies) * sum(sizes))
        for before, size in zip([0, *sizes], sizes, strict=False):
            most = max(most, (needs.current + copies) * size + needs.left_over * before)
    return most
