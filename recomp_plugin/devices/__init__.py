"""CUDA, other accelerators and the CPU, behind one interface."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from recomp_plugin.devices.accelerator import Accelerator
from recomp_plugin.devices.base import Device, Memory, Reading, Work
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.devices.cuda import Cuda
from recomp_plugin.devices.streams import COPY_THREAD, CopyStream

__all__ = [
    "COPY_THREAD",
    "CPU",
    "DEVICES",
    "CopyStream",
    "Device",
    "Memory",
    "Reading",
    "Work",
    "device_for",
    "likely_device",
]

# By torch's name for the kind. Any other kind is an ``Accelerator``.
DEVICES: dict[str, Callable[[torch.device], Device]] = {
    "cpu": Cpu,
    "meta": Cpu,
    "cuda": Cuda,
}


@cache
def device_for(device: torch.device) -> Device:
    return DEVICES.get(device.type, Accelerator)(device)


CPU = device_for(torch.device("cpu"))


def likely_device() -> Device:
    """For code that has no tensor to go by."""
    return device_for(torch.device("cuda")) if torch.cuda.is_initialized() else CPU
