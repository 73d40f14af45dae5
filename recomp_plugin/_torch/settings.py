"""Global settings and random state that a replayed operator must find as the original did."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_C: Any = torch._C

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]
# A generator, and where it stood.
RandomState = tuple[torch.Generator, Any]

_SMALLEST = 5e-324


def _flag(name: str) -> Setting:
    write = getattr(_C, f"_set_{name}")
    return getattr(_C, f"_get_{name}"), lambda v: write(*v) if isinstance(v, tuple) else write(v)


def _precision(backend: str, op: str) -> Setting:
    return (
        partial(_C._get_fp32_precision_getter, backend, op),
        partial(_C._set_fp32_precision_setter, backend, op),
    )


def _set_deterministic(on: bool) -> None:
    _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only())


def _flushes_denormals() -> bool:
    # Torch has no getter, but the processor's flag governs Python's floats too.
    return _SMALLEST * 2 == 0


_ANY: tuple[Setting, ...] = ((torch.get_default_dtype, torch.set_default_dtype),)
# The thread count decides how reductions split, and oneDNN which GELU runs.
_CPU = (
    *_ANY,
    (torch.get_num_threads, torch.set_num_threads),
    (_flushes_denormals, torch.set_flush_denormal),
    _flag("mkldnn_enabled"),
)
_DETERMINISTIC = _C._get_deterministic_algorithms, _set_deterministic
# By whether the operator runs on the CPU, and whether it is a matmul, convolution, norm or fused
# attention, for which more flags choose the kernel. ``engines/csrc/settings.h`` reads the same.
SETTINGS: dict[tuple[bool, bool], tuple[Setting, ...]] = {
    (True, False): _CPU,
    (True, True): (
        *_CPU,
        _DETERMINISTIC,
        _precision("mkldnn", "matmul"),
        _precision("mkldnn", "conv"),
        _flag("mkldnn_deterministic"),
        _flag("nnpack_enabled"),
    ),
    (False, False): _ANY,
    (False, True): (
        *_ANY,
        _DETERMINISTIC,
        _precision("cuda", "matmul"),
        _precision("cuda", "conv"),
        _flag("blas_preferred_backend"),
        _flag("cudnn_enabled"),
        _flag("cudnn_benchmark"),
        _flag("cudnn_deterministic"),
        _flag("cublas_allow_fp16_reduced_precision_reduction"),
        _flag("cublas_allow_bf16_reduced_precision_reduction"),
        _flag("cublas_allow_fp16_accumulation"),
    ),
}


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None while autocast is off there."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def read_settings(settings: tuple[Setting, ...]) -> list[Any]:
    return [read() for read, _ in settings]


def random_state(generator: torch.Generator) -> RandomState:
    is_cuda = generator.device.type == "cuda"
    return generator, generator.clone_state() if is_cuda else generator.get_state()


def has_moved(random: RandomState) -> bool:
    generator, state = random
    before = state.get_state() if isinstance(state, torch.Generator) else state
    return not torch.equal(before, generator.get_state())


@contextmanager
def restored(
    settings: tuple[Setting, ...],
    wanted: list[Any],
    random: RandomState | None = None,
) -> Iterator[None]:
    """Run a block under recorded settings and generator state, then put today's back."""
    changed = [
        (write, read(), value)
        for (read, write), value in zip(settings, wanted, strict=True)
        if read() != value
    ]
    if random is not None:
        generator, state = random
        if isinstance(state, torch.Generator):
            # After ``set_state``, cuDNN's RNNs would seed their dropout again.
            swap = generator.graphsafe_set_state
            changed.append((swap, generator.graphsafe_get_state(), state.clone_state()))
        else:
            changed.append((generator.set_state, generator.get_state(), state))
    try:
        for write, _, value in changed:
            write(value)
        yield
    finally:
        for write, present, _ in changed:
            write(present)


def current_cuda_stream(index: int | None) -> int:
    return int(_C._cuda_getCurrentRawStream(_C._cuda_getDevice() if index is None else index))
