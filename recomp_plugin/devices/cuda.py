"""A CUDA device."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from recomp_plugin._torch.settings import current_cuda_stream
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices.accelerator import Accelerator
from recomp_plugin.devices.base import Memory


class Cuda(Accelerator):
    def counters(self) -> dict[str, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        counters: dict[str, int] = stats["allocated_bytes"]["all"]
        return counters

    def _free_and_capacity(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self.torch_device)

    def memory(self) -> Memory:
        device = self.torch_device
        free, capacity = self._free_and_capacity()
        allowed = int(capacity * torch.cuda.get_per_process_memory_fraction(device))
        usable = min(free + torch.cuda.memory_reserved(device), allowed)
        return Memory(capacity, usable - self.allocated())

    def generator(self) -> torch.Generator | None:
        index = self.torch_device.index
        return torch.cuda.default_generators[
            torch.cuda.current_device() if index is None else index
        ]

    def stream(self) -> Hashable:
        return current_cuda_stream(self.torch_device.index)

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.torch_device))
        return event

    def workspace(self, before: Any, func: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        if func.name().startswith("aten::convolution") and torch.backends.cudnn.benchmark:
            # The counters include the search's trials, which back off when memory is short.
            return [sum(tensor.nbytes for tensor in tensors_in((args, result)))]
        return super().workspace(before, func, args, kwargs, result)
