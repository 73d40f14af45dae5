"""The one table of set-ups that swap or replicate weights where no operator shows it."""

from __future__ import annotations

from collections.abc import Iterable

from recomp_plugin.errors import ConfigError

_ON_CPU_OR_CUDA = "DDP or FSDP2, on CPU or CUDA"
_ZERO = "DeepSpeed's ordinary engine, with ZeRO stage 1, 2 or 3"
# What to use instead: by the name of a module's class, of a Lightning or Fabric strategy's class,
# or of one of Accelerate's distributed types.
_INSTEAD = {
    "DataParallel": "DistributedDataParallel",
    "FullyShardedDataParallel": "FSDP2 (fully_shard)",
    "XlaFullyShardedDataParallel": "FSDP2 (fully_shard)",
    "PipelineEngine": _ZERO,
    "PipelineModule": _ZERO,
    "DeepSpeedHybridEngine": _ZERO,
    "FSDPStrategy": "ModelParallelStrategy with fully_shard",
    "DataParallelStrategy": "ddp",
    "XLAStrategy": "a CPU or CUDA strategy",
    "XLAFSDPStrategy": "a CPU or CUDA strategy",
    "SingleDeviceXLAStrategy": "a CPU or CUDA strategy",
    "MEGATRON_LM": _ON_CPU_OR_CUDA,
    "XLA": _ON_CPU_OR_CUDA,
}
_SPELLINGS = {
    "PipelineEngine": "DeepSpeed's PipelineEngine",
    "PipelineModule": "DeepSpeed's PipelineModule",
    "MEGATRON_LM": "Megatron-LM",
}


def check_name(name: str) -> None:
    if name in _INSTEAD:
        raise ConfigError(
            f"{_SPELLINGS.get(name, name)} is not supported: recomputation cannot be kept exact "
            f"under it. Use {_INSTEAD[name]}."
        )


def check_classes(items: Iterable[object]) -> None:
    for own in dict.fromkeys(map(type, items)):
        for kind in own.__mro__:
            check_name(kind.__name__)
