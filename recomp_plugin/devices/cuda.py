"""A CUDA device."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

import torch

from recomp_plugin._torch.allocator import allocator_settings, set_allocator_settings
from recomp_plugin._torch.settings import current_cuda_stream
from recomp_plugin.devices.accelerator import Accelerator
from recomp_plugin.devices.base import Memory, Reading

_EXPANDABLE = "expandable_segments:True"


class Cuda(Accelerator):
    # The allocator's settings are the process's, and not one device's.
    _was_defragmented = False

    def _counters(self) -> Reading:
        stats = torch.cuda.memory_stats_as_nested_dict(self.torch_device)
        sizes, retries = stats["allocated_bytes"]["all"], stats["num_alloc_retries"]
        return Reading(sizes["current"], sizes["peak"], sizes["freed"], retries, stats["num_ooms"])

    def _free_and_capacity(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self.torch_device)

    def memory(self) -> Memory:
        device = self.torch_device
        free, capacity = self._free_and_capacity()
        allowed = int(capacity * torch.cuda.get_per_process_memory_fraction(device))
        usable = min(free + torch.cuda.memory_reserved(device), allowed)
        return Memory(capacity, usable - self.read().allocated)

    def marks_trials(self) -> bool:
        return self.kernel_flags()[0]

    def fragments(self) -> bool:
        return not (Cuda._was_defragmented or _EXPANDABLE in allocator_settings().replace(" ", ""))

    def defragment(self) -> str:
        if allocator_settings() or sys.platform != "linux":
            return ""
        set_allocator_settings(_EXPANDABLE)
        torch.cuda.empty_cache()
        Cuda._was_defragmented = True
        return (
            f"CUDA's allocator has been set to {_EXPANDABLE} for the rest of this process. To "
            "prevent that, set PYTORCH_CUDA_ALLOC_CONF yourself."
        )

    def kernel_flags(self) -> tuple[bool, bool]:
        """Whether cuDNN times its kernels to pick one, and whether it may pick one with atomics."""
        cudnn = torch.backends.cudnn
        is_strict = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        return cudnn.enabled and cudnn.benchmark, not is_strict

    def why_unrepeatable(self, is_transposed: bool) -> str:
        is_timed, allows_atomics = self.kernel_flags()
        if is_timed:
            return "under cudnn.benchmark, backward's thread may pick another kernel"
        if is_transposed and allows_atomics:
            return "a transposed convolution repeats only under deterministic algorithms"
        return ""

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
