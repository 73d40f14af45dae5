"""What ZeRO keeps on a rank, and bounds on what it allocates in a step and in an update.

ZeRO moves each gradient out of its parameter as it arrives, so gradients count among its buffers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from recomp_plugin._torch import zero
from recomp_plugin._torch.modules import Named, has_class
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices import Device
from recomp_plugin.parallel.strategy import Partition

# Gradients' norms are taken in double precision where the device has it.
_NORM_ITEMSIZE = 8
# Room for norms, overflow flags and the loss's scale, each of which takes a block of the allocator.
_SCALAR_BYTES = 8192


def _storage_bytes(tensors: Iterable[Tensor | None]) -> int:
    dense = (t for t in tensors if t is not None and not t.is_sparse)
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in dense})


class ZeroMemory:
    """What the stages share. Counts are of elements, and sizes are of bytes."""

    # This rank's share of the weights as the optimizer steps it, and the index of each's group.
    masters: Sequence[tuple[Tensor, int]]
    # Set once gradients have been seen to outlast a step.
    accumulates = False

    def __init__(self, engine: Any, counts: Sequence[int]) -> None:
        """``counts`` has an entry for each parameter that is trained."""
        self._engine, self._zero = engine, engine.optimizer
        self._count, self._largest = sum(counts), max(counts, default=0)
        self._itemsize: int = self._zero.dtype.itemsize
        self._summed_itemsize: int = self._zero.gradient_accumulation_dtype.itemsize
        self._sent_itemsize = max(dtype.itemsize for dtype in self._zero.ipg_buckets)
        self._bucket = int(self._zero.reduce_bucket_size)
        # A gradient that is larger than a bucket waits, and is reduced, where it is.
        self._oversized = self._largest * (self._largest > self._bucket)
        self._reduced = max(min(self._bucket, self._count), self._oversized)

    def _cast_bytes(self) -> int:
        """The copy of a reduction's gradients in the type that they are sent in."""
        return self._reduced * self._sent_itemsize * (self._sent_itemsize != self._itemsize)

    def _flat_gradient_bytes(self, master: Tensor) -> int:
        """While a master's gradient is flattened, and then cast."""
        is_cast = master.itemsize != self._summed_itemsize
        return master.numel() * self._summed_itemsize + master.nbytes * is_cast

    def lasting_bytes(self) -> int:
        return _SCALAR_BYTES

    def present_bytes(self) -> int:
        raise NotImplementedError

    def step_bytes(self, device: Device) -> int:
        raise NotImplementedError

    def partition(self, device: Device) -> Partition:
        raise NotImplementedError

    def _partition(self, gradients: int, beside_step: int, otherwise: int) -> Partition:
        optimizer = self._zero.optimizer
        groups = [optimizer.param_groups[i] | {"params": [master]} for master, i in self.masters]
        replaced = [self._engine.basic_optimizer, optimizer]
        return Partition(optimizer, groups, replaced, gradients, beside_step, otherwise)


class WholeWeights(ZeroMemory):
    """Stages 1 and 2."""

    def __init__(self, engine: Any) -> None:
        optimizer = engine.optimizer
        self._parameters = [parameter for group in optimizer.bit16_groups for parameter in group]
        super().__init__(engine, [parameter.numel() for parameter in self._parameters])
        masters = optimizer.single_partition_of_fp32_groups
        self.masters = [(master, index) for index, master in enumerate(masters)]
        # A rank keeps the whole gradient of any parameter that reaches into its partition.
        self._own = sum(p.numel() for group in optimizer.params_in_partition for p in group)
        self._widest = max(self._itemsize, self._summed_itemsize)

    def present_bytes(self) -> int:
        own = self._zero
        sums = [getattr(p, "grad_accum", None) for p in self._parameters]
        held = [[p.grad for p in self._parameters], sums, own.all_grad_tensors]
        held += [own.averaged_gradients, getattr(own, "grads_in_partition", None)]
        held += [bucket.buffer for bucket in own.ipg_buckets.values()]
        return _storage_bytes(tensors_in(held))

    def _bucket_bytes(self) -> int:
        own = self._zero
        itemsize = self._summed_itemsize if own.use_grad_accum_attribute else self._itemsize
        count = self._bucket if own.contiguous_gradients else min(self._bucket, self._count)
        return count * itemsize * len(own.ipg_buckets) * (1 + bool(own.overlap_comm))

    def _reducing_bytes(self, device: Device) -> int:
        """The flat copy of a bucket. A backend's thread may not have let go of the last one."""
        flat = self._reduced * self._widest + self._cast_bytes()
        return flat * (1 + device.stages_collectives * (self._count > self._bucket))

    def _own_bytes(self) -> int:
        """This rank's reduced gradients, with the sums of earlier batches."""
        is_summed = self._itemsize != self._summed_itemsize or (
            self._zero.partition_gradients
            and (self.accumulates or self._engine.gradient_accumulation_steps() > 1)
        )
        return self._own * (self._itemsize + self._summed_itemsize * is_summed)

    def _gradient_bytes(self) -> int:
        if self._zero.partition_gradients:
            return self._own_bytes() + self._oversized * self._widest
        return self._count * self._widest + self._own_bytes() * bool(self._zero.overlap_comm)

    def step_bytes(self, device: Device) -> int:
        reduces = bool(self._zero.partition_gradients or self._zero.overlap_comm)
        held = self._gradient_bytes() + self._bucket_bytes()
        return held + self._reducing_bytes(device) * reduces

    def partition(self, device: Device) -> Partition:
        own, masters = self._own_bytes(), [master for master, _ in self.masters]
        # The last bucket is reduced after backward; under stage 1, all of them.
        last = self._gradient_bytes() + self._bucket_bytes() + self._reducing_bytes(device)
        last += own * (not self._zero.partition_gradients and not self._zero.overlap_comm)
        flattening = own + max(map(self._flat_gradient_bytes, masters))
        norm = own + self._largest * _NORM_ITEMSIZE
        gathering = max(flat.nbytes for flat in self._zero.bit16_groups_flat)
        most = max(last, flattening, norm, gathering * device.stages_collectives)
        # The groups' gradients share one buffer, which goes with the last of them.
        beside = max(master.nbytes for master in masters) + own * (len(masters) > 1)
        return self._partition(self._gradient_bytes(), beside, most)


class PartitionedWeights(ZeroMemory):
    """Stage 3."""

    def __init__(self, engine: Any, layers: Named) -> None:
        optimizer = engine.optimizer
        super().__init__(engine, [p.ds_numel for group in optimizer.fp16_groups for p in group])
        masters = enumerate(optimizer.fp32_partitioned_groups_flat)
        self.masters = [(m, optimizer.sub_group_to_group_id[index]) for index, m in masters]
        self._parameters = zero.weights_used_by(engine.module)
        self._layers = [zero.weights_used_by(layer) for _, layer in layers]

    def _gradient_bytes(self) -> int:
        return _storage_bytes(self._zero.grad_partitions_flat_buffers.values())

    def lasting_bytes(self) -> int:
        buckets = (bucket.buffer for bucket in self._zero.ipg_buckets.values())
        return super().lasting_bytes() + self._gradient_bytes() + _storage_bytes(buckets)

    def present_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self._parameters)

    def _persistent_bytes(self) -> int:
        return sum(p.ds_numel_aligned * p.itemsize for p in self._parameters if p.ds_persist)

    def _gathered_bytes(self, device: Device) -> tuple[int, int]:
        """The most that is gathered at once, and what a gather needs beside its result."""

        def sizes(parameters: Iterable[Any]) -> Iterator[int]:
            return (p.ds_numel_aligned * p.itemsize for p in parameters if not p.ds_persist)

        settings = zero.settings_of(self._engine)
        itemsize = max(parameter.itemsize for parameter in self._parameters)
        whole, largest = sum(sizes(self._parameters)), max(sizes(self._parameters), default=0)
        layer = max((sum(sizes(weights)) for weights in self._layers), default=0)
        inside = {id(weight) for weights in self._layers for weight in weights}
        outside = sum(sizes(p for p in self._parameters if id(p) not in inside))
        # Each limit is checked before a parameter is added, and so may be passed by one.
        live, bucket, reused = (
            min(whole, int(limit) * itemsize + largest) if limit else 0
            for limit in (
                settings.max_live_parameters * bool(settings.prefetch_bucket_size),
                min(settings.prefetch_bucket_size, settings.max_live_parameters),
                settings.max_reuse_distance,
            )
        )
        persistent = self._persistent_bytes()
        held = persistent + min(whole, layer + outside + max(live, reused))
        # Several weights arrive in one buffer, and are copied out of it.
        one = min(whole, max(layer, largest, bucket)) + persistent
        return held, max(one, live * device.stages_collectives)

    def _reducing_bytes(self, device: Device) -> int:
        """A bucket is copied into the order of the ranks, and then perhaps by the backend."""
        copies = self._reduced * self._sent_itemsize * (1 + device.stages_collectives)
        is_cast = self._summed_itemsize != self._sent_itemsize
        shares = self._reduced * self._summed_itemsize * is_cast // self._zero.partition_count
        return int(copies + shares + self._cast_bytes())

    def step_bytes(self, device: Device) -> int:
        held, gathering = self._gathered_bytes(device)
        waiting = self._oversized if self._zero.contiguous_gradients else self._reduced
        return held + waiting * self._itemsize + max(gathering, self._reducing_bytes(device))

    def partition(self, device: Device) -> Partition:
        masters = [master for master, _ in self.masters]
        norm = -(-self._largest // self._zero.partition_count) * _NORM_ITEMSIZE
        flattening = max(map(self._flat_gradient_bytes, masters))
        gathering = self._persistent_bytes() * (2 + device.stages_collectives)
        beside = max(master.nbytes for master in masters)
        return self._partition(self._gradient_bytes(), beside, max(norm, flattening, gathering))


def memory_of(engine: Any, layers: Named) -> ZeroMemory | None:
    """None for an optimizer whose buffers are not known."""
    if has_class(engine.optimizer, "DeepSpeedZeroOptimizer"):
        return WholeWeights(engine)
    if has_class(engine.optimizer, "DeepSpeedZeroOptimizer_Stage3"):
        return PartitionedWeights(engine, layers)
    return None
