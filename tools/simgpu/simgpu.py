"""The simulated GPU from Python. Torch calls ``load`` when it is imported."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

_BANDWIDTH, _LEAST_KERNEL, _CYCLES_PER_SECOND = 2.8e12, 1.5e-6, 1.98e9


class Counters(ctypes.Structure):
    """Since the process began: launches, the host's waits, bytes pinned and copied, and the
    default stream's busy seconds."""

    _fields_ = (
        *((name, ctypes.c_long) for name in ("launches", "syncs", "pinned", "copied")),
        ("busy", ctypes.c_double),
    )


_runtime = ctypes.CDLL("libcuda.so.1")
now, counters = _runtime.sim_read, _runtime.sim_counters
now.restype, counters.restype = ctypes.c_double, Counters
_runtime.sim_profile.restype = _runtime.sim_races.restype = ctypes.c_char_p


@cache
def _kernels() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(os.environ["SIM_BUILD"], "libsimkernels.so"))


def profile() -> dict[str, tuple[int, float]]:
    """Calls and device seconds of each operator since this was last called."""
    rows = (line.split() for line in _runtime.sim_profile().decode().splitlines())
    return {name: (int(calls), float(seconds)) for name, calls, seconds in rows}


def races() -> list[str]:
    """The accesses that nothing has ordered between two streams, since this was last called."""
    return list(_runtime.sim_races().decode().splitlines())


def contexts() -> list[int]:
    """The devices on which this process has opened a context."""
    opened = _runtime.sim_contexts()
    return [index for index in range(opened.bit_length()) if opened >> index & 1]


@contextmanager
def _setting(exchange: Any, value: int) -> Iterator[None]:
    exchange.argtypes, exchange.restype = [ctypes.c_long], ctypes.c_long
    before = exchange(value)
    try:
        yield
    finally:
        exchange(before)


def sizes_only() -> AbstractContextManager[None]:
    """Run a block as under ``SIM_VALUES=small``."""
    return _setting(_kernels().sim_compute_all_values, False)


def convolution_workspace(size: int) -> AbstractContextManager[None]:
    """In this block a convolution takes ``size`` bytes, or falls back on an engine that takes none
    and rounds otherwise."""
    return _setting(_kernels().sim_give_convolutions, size)


@functools.cache
def time_compiled_kernels() -> None:
    """Charge each of Inductor's kernels for the bytes of its arguments. They write no values."""
    import torch
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    launch = CachingAutotuner.run

    def run(self: Any, *args: Any, stream: int, **kwargs: Any) -> None:
        launch(self, *args, stream=stream, **kwargs)
        moved = sum(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))
        seconds = ctypes.c_double(moved / _BANDWIDTH + _LEAST_KERNEL)
        _runtime.sim_occupy(ctypes.c_void_p(stream), seconds)
        _runtime.sim_charge(b"inductor", seconds)

    CachingAutotuner.run = run  # type: ignore[method-assign, assignment]


def _sleep(cycles: int) -> None:
    import torch

    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _runtime.sim_occupy(stream, ctypes.c_double(cycles / _CYCLES_PER_SECOND))


def load() -> None:
    import torch

    _kernels().sim_wrap_kernels()
    torch.backends.cuda.enable_cudnn_sdp(False)
    time.perf_counter, torch.cuda._sleep = now, _sleep
    # Autograd's thread lets go of a pass after the caller has gone on, and takes the interpreter's
    # lock for that. It must not find the interpreter shutting down.
    atexit.register(time.sleep, 0.1)
