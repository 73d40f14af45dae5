"""Torch's private switches: the dispatch-mode stack, the autograd engine and the compiler."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

_MISSING = object()
_frames = C._dynamo.eval_frame


def never_compile(function: F, *, callees: bool = True) -> F:
    """Have dynamo pass over ``function`` when it meets its frame, at no cost per call."""
    action = _frames._FrameAction
    strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def _keys_above_a_mode() -> Any:
    """Autograd's, autocast's and vmap's: under vmap a mask could not be drawn again."""
    nothing = C.DispatchKeySet(C.DispatchKey.Undefined)
    with (
        C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), nothing),
        C._AutoDispatchBelowADInplaceOrView(),
        C._DisableAutocast(),
    ):
        keys = C._dispatch_tls_local_exclude_set()
    for name in ("VmapMode", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"):
        keys = keys | C.DispatchKeySet(C._dispatch_key_parse(name))
    return keys


ABOVE_A_MODE = _keys_above_a_mode()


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
        if not C._len_torch_dispatch_stack():
            C._push_on_torch_dispatch_stack(self)
            return
        above = [C._pop_torch_dispatch_stack(None) for _ in range(_user_modes())]
        for mode in (self, *reversed(above)):
            C._push_on_torch_dispatch_stack(mode)

    def stop(self) -> bool:
        """Take this mode off the stack; return whether it was there."""
        if C._len_torch_dispatch_stack() == 1 and C._get_dispatch_stack_at(0) is self:
            C._pop_torch_dispatch_stack(None)
            return True
        modes = [C._pop_torch_dispatch_stack(None) for _ in range(_user_modes())]
        for mode in reversed(modes):
            if mode is not self:
                C._push_on_torch_dispatch_stack(mode)
        return self in modes

    def note_shielded(self, result: Any) -> None:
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
    above = [C._pop_torch_dispatch_stack(None) for _ in range(_user_modes())]
    try:
        result = call(*args, **kwargs)
    finally:
        for mode in reversed(above):
            C._push_on_torch_dispatch_stack(mode)
    if above and func is not None:
        answer = _Answer(func, result)
        answer.start()
        try:
            func(*args, **kwargs)
        finally:
            answer.stop()
    return result


def _user_modes() -> int:
    """Count the modes on the stack, less torch's own (fake tensors), which stay lowest."""
    depth = C._len_torch_dispatch_stack()
    return depth and sum(not C._get_dispatch_stack_at(i).is_infra_mode() for i in range(depth))


def own_modes() -> list[Mode]:
    stack = [C._get_dispatch_stack_at(i) for i in range(C._len_torch_dispatch_stack())]
    return [mode for mode in stack if isinstance(mode, Mode)]


def stop_own_modes() -> list[Mode]:
    """Stop this package's modes and return them, for the caller to start again."""
    return [mode for mode in own_modes() if mode.stop()]


@contextmanager
def unrecorded() -> Iterator[None]:
    """Run a block with none of this package's modes active."""
    modes = stop_own_modes()
    try:
        yield
    finally:
        for mode in modes:
            mode.start()


class Interposer:
    """Stands in front of a few torch callables, only while somebody holds it.

    It is for events that torch offers no hook for. Each stand-in is built from the original.
    """

    def __init__(self, *sites: tuple[Any, str, Callable[[Any], Any]]) -> None:
        self._sites = sites
        self._built: dict[int, tuple[Any, Any]] = {}
        self._own: list[Any] = []
        self._holders = 0
        # Reentrant because a finaliser may release while the same thread acquires.
        self._lock = threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders > 1:
                return
            self._own = [vars(owner).get(name, _MISSING) for owner, name, _ in self._sites]
            for index, (owner, name, build) in enumerate(self._sites):
                own = self._own[index]
                if index not in self._built or self._built[index][0] is not own:
                    self._built[index] = own, build(getattr(owner, name))
                setattr(owner, name, self._built[index][1])

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
            for (owner, name, _), own in zip(self._sites, self._own, strict=True):
                if own is _MISSING:
                    delattr(owner, name)
                else:
                    setattr(owner, name, own)


def in_backward() -> bool:
    return bool(C._current_graph_task_id() != -1)


def graph_is_retained() -> bool:
    """Whether saved tensors will be read again by a later pass, with no new graph holding them."""
    return bool(C._autograd._get_current_graph_task_keep_graph()) and not torch.is_grad_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def under_compiler() -> bool:
    """Whether the caller was reached from ``torch.compile``, which will take the next frame."""
    return bool(_frames.get_eval_frame_callback() not in (None, False))


never_compile(under_compiler, callees=False)


def why_not_record() -> str:
    """Name what makes recording impossible right now, or return an empty string."""
    if C._are_functorch_transforms_active() or not C._autograd._saved_tensors_hooks_is_enabled():
        return "a torch.func transform is running"
    if C._autograd._top_saved_tensors_default_hooks(False) is not None:
        return "the model already checkpoints or offloads its activations"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is running"
    if C._get_tracing_state() or C._get_dispatch_mode(C._TorchDispatchModeKey.PROXY):
        return "the model is being traced"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    return ""
