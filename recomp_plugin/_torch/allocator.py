"""The settings of CUDA's caching allocator."""

from __future__ import annotations

import os
from typing import Any

import torch

_C: Any = torch._C
_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def allocator_settings() -> str:
    """As the user gave them. Older versions of torch cannot say what was set at run time."""
    at_run_time = getattr(_C, "_accelerator_getAllocatorSettings", str)()
    return at_run_time or ",".join(filter(None, map(os.environ.get, _VARIABLES)))


def set_allocator_settings(settings: str) -> None:
    _C._accelerator_setAllocatorSettings(settings)
