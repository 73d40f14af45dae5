"""Static state on this rank's device: weights, gradients and optimizer state."""

from __future__ import annotations

import weakref
from collections import ChainMap
from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recomp_plugin._torch.fsdp import GATHERED
from recomp_plugin._torch.tensors import inner_tensors, local, tensors_in
from recomp_plugin.budget import optimizers as optimizer_memory
from recomp_plugin.budget.optimizers import bytes_on
from recomp_plugin.devices import device_for
from recomp_plugin.model.surgery import Surgery
from recomp_plugin.parallel.parallelism import Parallelism
from recomp_plugin.tape.storage import address_of, storage_of

_PLACE = attrgetter("device", "dtype")
_REQUIRES_GRAD = attrgetter("requires_grad")


class Statics:
    """A census of the model. It is taken again whenever ``is_stale`` or a step is traced."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], parallel: Parallelism
    ) -> None:
        self._model = model
        self._given = list(map(weakref.ref, optimizers))
        stamp = _state_stamp(optimizers)
        optimizers = list({id(o.state): o for o in map(_local_optimizer, optimizers)}.values())
        self._parallel = parallel
        parallel.inspect()
        self._parameters = [p for p in parallel.parameters(model) if not nn.parameter.is_lazy(p)]
        where = parallel.computing_device() or _main_device(self._parameters)
        self.device = device_for(where)
        # Lightning's toggle_optimizer freezes parameters whose gradients stay in memory.
        self._trainable = [p for p in self._parameters if p.requires_grad or p.grad is not None]
        partition = parallel.partition(self.device)
        self._taken_gradients = 0
        if partition is not None:
            self._trainable, self._taken_gradients = [], partition.gradient_bytes
            taken = {id(optimizer.state) for optimizer in partition.replaced}
            optimizers = [o for o in optimizers if id(o.state) not in taken]
        self.is_sharded = parallel.regathers_weights or partition is not None
        self.may_shrink = parallel.may_be_partitioned()
        # A sparse gradient holds the rows of a batch alone.
        tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(table.weight) for table in tables if table.sparse}
        self._gradient_sizes = [
            bytes_on(where, tensors_in(p.grad) if id(p) in sparse else [p]) for p in self._trainable
        ]
        self._count = sum(parameter.numel() for parameter in self._parameters)
        self.form = self._form()
        self._stamp = stamp, parallel.stamp()
        self._surgery = Surgery(model)

        self.weights = bytes_on(where, [*self._parameters, *model.buffers()])
        self.gradients = sum(self._gradient_sizes)
        states = [optimizer_memory.state_bytes(o, where) for o in optimizers]
        steps = [optimizer_memory.step_bytes(o, where) for o in optimizers]
        if partition is not None:
            own, groups = partition.optimizer, partition.groups
            # In full precision ZeRO-3 steps the weights' own memory.
            weights = {storage_of(parameter) for parameter in self._parameters}
            stepped = [p for group in groups for p in group["params"]]
            masters = bytes_on(where, [p for p in stepped if storage_of(p) not in weights])
            states += [optimizer_memory.state_bytes(own, where, groups), (masters, masters)]
            stepping = partition.stepping_bytes + optimizer_memory.step_bytes(own, where, groups)
            steps += [stepping, partition.update_bytes]
            optimizers.append(own)
        self.optimizer_present = sum(present for present, _ in states)
        self.optimizer = sum(expected for _, expected in states)
        self.lacks_state = not all(o.state or optimizer_memory.is_known(o) for o in optimizers)
        # Blocks are larger than their tensors. For those that exist, the allocator has said so.
        copies = 1 + (self.optimizer - self.optimizer_present) / max(1, self.gradients)
        self.rounding = round(copies * sum(map(self.device.rounding, self._gradient_sizes)))
        self._buckets = parallel.lasting_bytes(self.gradients)
        gathered, freed = parallel.step_bytes(self.device)
        self.communication = self._buckets + gathered
        # What is in memory throughout every step, once training is under way.
        self.fixed = self.weights + self.optimizer + self.communication + self.rounding
        # The optimizer's temporaries can use the room that gathered weights have left by then.
        self.optimizer_step = max(0, max(steps, default=0) - freed)

    def _form(self) -> tuple[object, ...]:
        """Changes when the model is moved, cast, frozen or unfrozen, or its size changes."""
        first = self._parameters[:1]
        trainable = hash(tuple(map(_REQUIRES_GRAD, self._parameters)))
        return trainable, self._count, *map(_PLACE, first)

    def is_stale(self, optimizers: Sequence[Optimizer]) -> bool:
        return (
            self._surgery.has_happened()
            or list(map(weakref.ref, optimizers)) != self._given
            or (_state_stamp(optimizers), self._parallel.stamp(at_step=True)) != self._stamp
            or self._form() != self.form
        )

    def present(self) -> int:
        """What is there between two steps, gradients aside."""
        size = self.weights + self.optimizer_present + self._parallel.present_step_bytes()
        if self._buckets and (self.device.has_statistics or not self._parallel.renews_buffers()):
            return size + self._buckets
        # On a CPU the old ones may be uncounted, so that nothing would show their going.
        return size

    def communication_after_backward(self) -> int:
        return self._parallel.bytes_after_backward()

    def gradients_present(self) -> int:
        if self._parallel.pins_gradients:
            return self.gradients
        pairs = zip(self._trainable, self._gradient_sizes, strict=True)
        return sum([size for parameter, size in pairs if parameter.grad is not None])

    def breakdown(self) -> dict[str, int]:
        taken = self._taken_gradients
        gradients = self.gradients + taken
        parts = {"weights": self.weights, "gradients": gradients, "optimizer": self.optimizer}
        others = {"communication buffers": self.communication - taken, "rounding": self.rounding}
        return parts | {name: size for name, size in others.items() if size}

    def addresses(self, others: Sequence[nn.Module] = ()) -> set[int]:
        """Of the storages that it has on a CPU, and of those of ``others``."""
        if self.device.has_statistics:
            return set()
        states = [o.state for reference in self._given if (o := reference()) is not None]
        gradients = [parameter.grad for parameter in self._parameters]
        held = [self._parameters, gradients, list(self._model.buffers())]
        held += [[*other.parameters(False), *other.buffers(False)] for other in others]
        tensors = tensors_in([*held, *(list(state.values()) for state in states)])
        parts = (p for t in tensors if not nn.parameter.is_lazy(t) for p in inner_tensors(local(t)))
        return set(filter(None, (address_of(part) for part in parts if part.is_cpu)))

    def storage_ids(self) -> Container[int]:
        tensors = [*self._parameters, *self._model.buffers()]
        storages = (storage_of(local(t)) for t in tensors if not nn.parameter.is_lazy(t))
        own: dict[int, Any] = {id(storage): None for storage in storages if storage is not None}
        # A live view, since FSDP2 makes its storages during the first step.
        return ChainMap(own, GATHERED) if self._parallel.regathers_weights else own


def _state_stamp(optimizers: Sequence[Optimizer]) -> list[tuple[int, int, int]]:
    """One parameter's state stands for all: a wrapper may add to each, and a history grows."""
    return [
        (len(o.state), len(o.param_groups), len(tensors_in(next(iter(o.state.values()), ()))))
        for o in map(_local_optimizer, optimizers)
    ]


def _local_optimizer(optimizer: Optimizer) -> Optimizer:
    """``ZeroRedundancyOptimizer`` keeps this rank's share of the state in an inner optimizer."""
    inner = getattr(optimizer, "optim", None)
    return inner if isinstance(inner, Optimizer) else optimizer


def _main_device(parameters: Sequence[Tensor]) -> torch.device:
    """Where the weights are; an accelerator, if any of them are on one."""
    devices = dict.fromkeys(local(parameter).device for parameter in parameters)
    ranked = sorted(devices, key=lambda device: ("meta", "cpu", device.type).index(device.type))
    return ranked[-1] if ranked else torch.device("cpu")
