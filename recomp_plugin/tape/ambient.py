"""Global settings and random state that a replayed operator must find as the original did."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from recomp_plugin.tape.internals import C

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]

_SMALLEST = 5e-324


def _flag(name: str) -> Setting:
    write = getattr(C, f"_set_{name}")
    return getattr(C, f"_get_{name}"), lambda v: write(*v) if isinstance(v, tuple) else write(v)


def _precision(backend: str, op: str) -> Setting:
    return (
        partial(C._get_fp32_precision_getter, backend, op),
        partial(C._set_fp32_precision_setter, backend, op),
    )


def _set_deterministic(on: bool) -> None:
    C._set_deterministic_algorithms(on, warn_only=C._get_deterministic_algorithms_warn_only())


def _flushes_denormals() -> bool:
    # Torch has no getter, but the processor's flag governs Python's floats too.
    return _SMALLEST * 2 == 0


# The thread count decides how reductions split, the default dtype what factories return, and
# oneDNN which GELU runs.
EVERY_OPERATOR: tuple[Setting, ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (_flushes_denormals, torch.set_flush_denormal),
    _flag("mkldnn_enabled"),
)
_dtype, _threads, _, _uses_onednn = (read for read, _ in EVERY_OPERATOR)
# These choose the kernel, or its precision, for matmuls, convolutions and fused attention.
HEAVY_OPERATORS: tuple[Setting, ...] = (
    *EVERY_OPERATOR,
    (C._get_deterministic_algorithms, _set_deterministic),
    *(_precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")),
    _flag("blas_preferred_backend"),
    _flag("mkldnn_deterministic"),
    _flag("nnpack_enabled"),
    _flag("cudnn_enabled"),
    _flag("cudnn_benchmark"),
    _flag("cudnn_deterministic"),
    _flag("cublas_allow_fp16_reduced_precision_reduction"),
    _flag("cublas_allow_bf16_reduced_precision_reduction"),
    _flag("cublas_allow_fp16_accumulation"),
)


def read_settings(settings: tuple[Setting, ...]) -> list[Any]:
    if settings is EVERY_OPERATOR:  # Spelt out, since it is read twice for every replay.
        return [_dtype(), _threads(), _flushes_denormals(), _uses_onednn()]
    return [read() for read, _ in settings]


@contextmanager
def restored(
    settings: tuple[Setting, ...],
    wanted: list[Any],
    random: tuple[torch.Generator, torch.Tensor] | None,
) -> Iterator[None]:
    """Run a block under recorded settings and generator state, then put today's back."""
    changed = [
        (write, read(), value)
        for (read, write), value in zip(settings, wanted, strict=True)
        if read() != value
    ]
    if random is not None:
        generator, state = random
        changed.append((generator.set_state, generator.get_state(), state))
    try:
        for write, _, value in changed:
            write(value)
        yield
    finally:
        for write, present, _ in changed:
            write(present)


def default_generator(device: torch.device) -> torch.Generator | None:
    """The generator that random operators on ``device`` draw from, if it can be rewound."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator if device.type == "cpu" else None


def current_stream() -> int:
    return int(C._cuda_getCurrentRawStream(C._cuda_getDevice()))
