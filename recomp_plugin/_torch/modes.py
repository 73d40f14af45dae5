"""Dispatch modes: this package's own, and how they keep out of the way of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C
ALREADY_CHECKPOINTS = "the model already checkpoints or offloads its activations"


def _keys_above_a_mode() -> Any:
    """Autograd's, autocast's and vmap's: under vmap a mask could not be drawn again."""
    nothing = _C.DispatchKeySet(_C.DispatchKey.Undefined)
    with (
        _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), nothing),
        _C._AutoDispatchBelowADInplaceOrView(),
        _C._DisableAutocast(),
    ):
        keys = _C._dispatch_tls_local_exclude_set()
    for name in ("VmapMode", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"):
        keys = keys | _C.DispatchKeySet(_C._dispatch_key_parse(name))
    return keys


# Context managers under which operators run as they do below a mode, or reach no mode at all.
below_autograd = partial(_C._ExcludeDispatchKeyGuard, _keys_above_a_mode())
no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
no_function_subclasses = _C.DisableTorchFunctionSubclass
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
excluded_keys: Callable[[], Any] = _C._dispatch_tls_local_exclude_set
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
under_functorch: Callable[[], bool] = _C._are_functorch_transforms_active


def under_fake_tensors() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def under_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


class Mode(TorchDispatchMode):
    """A dispatch mode that sits below the user's own, so it sees the operators that really run.

    Being at the bottom also lets it come and go without regard to the user's ``with`` blocks.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        """Skip the base class's bookkeeping, which only ``with`` needs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The stock wrapper costs microseconds per operator; never_compile does its job.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise a compiled function that a layer calls would silently run eagerly.
        return True

    def start(self) -> None:
        if not _C._len_torch_dispatch_stack():
            _C._push_on_torch_dispatch_stack(self)
            return
        above = [_C._pop_torch_dispatch_stack(None) for _ in range(_user_modes())]
        for mode in (self, *reversed(above)):
            _C._push_on_torch_dispatch_stack(mode)

    def stop(self) -> bool:
        """Take this mode off the stack; return whether it was there."""
        if _C._len_torch_dispatch_stack() == 1 and _C._get_dispatch_stack_at(0) is self:
            _C._pop_torch_dispatch_stack(None)
            return True
        modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_user_modes())]
        for mode in reversed(modes):
            if mode is not self:
                _C._push_on_torch_dispatch_stack(mode)
        return self in modes

    def note_unseen_result(self, result: Any) -> None:
        """An operator has made ``result`` while this mode was stopped for it."""


class _Answer(Mode):
    """Stands in for a kernel that has run already."""

    def __init__(self, func: Any, result: Any) -> None:
        self._func, self._result = func, result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._result if func is self._func else func(*args, **(kwargs or {}))


def call_below_modes(func: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Replay below the user's dispatch modes, where the operator was recorded.

    They are then shown the call as ``func``, so that counters stay right, and have no say in it.
    """
    above = [_C._pop_torch_dispatch_stack(None) for _ in range(_user_modes())]
    try:
        result = call(*args, **kwargs)
    finally:
        for mode in reversed(above):
            _C._push_on_torch_dispatch_stack(mode)
    if above and func is not None:
        show_to_modes(func, result, lambda: func(*args, **kwargs))
    return result


def show_to_modes(func: Any, result: Any, call: Callable[[], Any]) -> None:
    """Let the user's modes see ``call``, whose operator ``func`` has given ``result`` already."""
    with unrecorded():
        answer = _Answer(func, result)
        answer.start()
        try:
            call()
        finally:
            answer.stop()


def _user_modes() -> int:
    """Count the modes on the stack, less torch's own (fake tensors), which stay lowest."""
    depth = _C._len_torch_dispatch_stack()
    return depth and sum(not _C._get_dispatch_stack_at(i).is_infra_mode() for i in range(depth))


def own_modes() -> list[Mode]:
    stack = [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]
    return [mode for mode in stack if isinstance(mode, Mode)]


def stop_own_modes() -> list[Mode]:
    """Stop this package's modes and return them, for the caller to start again."""
    return [mode for mode in own_modes() if mode.stop()]


class unrecorded:
    """Run a block with none of this package's modes active."""

    def __enter__(self) -> None:
        self._modes = stop_own_modes() if count_dispatch_modes() else []

    def __exit__(self, *_: object) -> None:
        for mode in self._modes:
            mode.start()


@contextmanager
def kernels_only() -> Iterator[None]:
    """Operators go past autograd, autocast and this package's modes, and make ordinary tensors."""
    # The first of these switches autograd on, so it must come first.
    with _C._InferenceMode(False), below_autograd(), no_function_modes(), unrecorded():
        yield


@contextmanager
def splitting_composites() -> Iterator[None]:
    """Autograd's dispatch key is where ``linear`` or ``cross_entropy`` becomes its operators.
    Inference mode skips that key, so modes and subclasses would be given them whole."""
    key = _C.DispatchKey.AutogradFunctionality
    with _C._SetExcludeDispatchKeyGuard(key, False), _C._IncludeDispatchKeyGuard(key):
        yield


@contextmanager
def above_modes(excluded: Any) -> Iterator[None]:
    """Inside a kernel, dispatch as the code did that had these ``excluded_keys``."""
    included = _C._dispatch_tls_local_include_set()
    with _C._ForceDispatchKeyGuard(included, excluded), _C._EnableTorchFunction():
        yield


def why_not_record() -> str:
    """Name what makes recording impossible right now, or return an empty string."""
    if under_functorch() or not _C._autograd._saved_tensors_hooks_is_enabled():
        return "a torch.func transform is running"
    if _C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return ALREADY_CHECKPOINTS
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is running"
    if _C._get_tracing_state() or _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY):
        return "the model is being traced"
    if torch.cuda._initialized and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return ""
