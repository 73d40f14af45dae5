"""What DeepSpeed does behind its public face: its engine, and how ZeRO-3 gathers weights.

Nothing here imports DeepSpeed. Its gathers are kept out of traces and paths, since it prefetches
differently from step to step.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import no_dispatch_modes, unrecorded
from recomp_plugin._torch.modules import COMPILED_CHILD, children_of, has_class

ENGINE_CLASS = "deepspeed.runtime.engine:DeepSpeedEngine"
HOOKS_CLASS = "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload"
INIT_CLASS = "deepspeed.runtime.zero.partition_parameters:Init"

# Gathered copies that ZeRO-3 has let go of and something else still holds, with their parameters.
RELEASED: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Tensor]] = (
    weakref.WeakKeyDictionary()
)
# How many backward passes have reached each engine.
BACKWARDS: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
# Stands among the modules that are using a parameter, whose own numbers start at zero.
_USER = -1


class _Thread(threading.local):
    is_gathering = False


thread = _Thread()


_BOOKKEEPING = frozenset(
    ("ds_id", "ds_grads_remaining", "applied_pre_backward_ref_cnt", "pre_bwd_fn", "post_bwd_fn")
) | {"ds_recompute_parameters", "ds_model_granularity", "_original_parameters"}


def is_bookkeeping(attribute: str) -> bool:
    """Whether ZeRO-3 keeps such an attribute on each module, for its own hooks."""
    return attribute in _BOOKKEEPING


def is_imported() -> bool:
    return "deepspeed" in sys.modules


def version() -> str:
    return str(sys.modules["deepspeed"].__version__)


def engine_of(model: nn.Module) -> Any:
    """The engine that is, holds or is held by ``model``; or None. A model has no link to it."""
    kind = getattr(sys.modules.get(ENGINE_CLASS.partition(":")[0]), "DeepSpeedEngine", None)
    if kind is None:
        return None
    modules = list(model.modules())
    hooks = (hook for module in modules for hook in module._forward_pre_hooks.values())
    own = (hook for hook in hooks if getattr(hook, "__module__", "") == kind.__module__)
    found = [*modules, *(cell.cell_contents for hook in own for cell in hook.__closure__ or ())]
    engines = [item for item in found if isinstance(item, kind)]
    if not engines and any(map(_is_managed, model.parameters())):
        # The engine's hooks are on a module around this one.
        alive = (item for item in gc.get_referrers(kind) if type(item) is kind)
        engines = [engine for engine in alive if model in engine.modules()]
    return next((e for e in engines if not vars(e).get("_destroyed")), None)


def _is_managed(parameter: Tensor) -> bool:
    return is_partitioned(parameter) or hasattr(parameter, "param_idx_in_group")


def count_hooks(module: nn.Module) -> int:
    """Changes when an engine is put around ``module``."""
    return len(module._forward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or COMPILED_CHILD in children_of(module)


def settings_of(engine: Any) -> Any:
    return engine._config.zero_config


def note_backward(engine: nn.Module) -> None:
    BACKWARDS[engine] = BACKWARDS.get(engine, 0) + 1


def is_partitioned(tensor: Tensor) -> bool:
    return "ds_tensor" in vars(tensor)


def whole_shape(parameter: Tensor) -> Sequence[int]:
    """ZeRO-3 leaves a parameter empty while it is not in use."""
    shape: Sequence[int] = vars(parameter).get("ds_shape", parameter.shape)
    return shape


def is_gathered(parameter: Any) -> bool:
    return bool(parameter.ds_status.name == "AVAILABLE")


def weights_used_by(layer: nn.Module) -> list[Any]:
    """Its partitioned parameters, and those of other modules that it has been seen to read."""
    found = {}
    for module in layer.modules():
        foreign = vars(module).get("_external_params", {})
        for parameter in (*module._parameters.values(), *foreign.values()):
            if parameter is not None and is_partitioned(parameter):
                found[id(parameter)] = parameter
    return list(found.values())


def gathered_copy(parameter: Any) -> UntypedStorage | None:
    """On a single rank there is no copy: the parameter is a view of its own partition."""
    storage: UntypedStorage = parameter.untyped_storage()
    is_copy = parameter.numel() and storage is not parameter.ds_tensor.untyped_storage()
    return storage if is_copy and not parameter.storage_offset() else None


def note_release(parameter: Any) -> None:
    """``parameter`` is about to be bound to other data."""
    if parameter.ds_tensor is not None and (storage := gathered_copy(parameter)) is not None:
        RELEASED[storage] = weakref.ref(parameter)


@contextmanager
def _gathering() -> Iterator[None]:
    before, thread.is_gathering = thread.is_gathering, True
    try:
        # The second is what keeps an operator off the native engine's path.
        with unrecorded(), no_dispatch_modes():
            yield
    finally:
        thread.is_gathering = before


def unseen(original: Callable[..., Any]) -> Callable[..., Any]:
    """The stand-in for a method that gathers or releases weights."""

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        with _gathering():
            return original(*args, **kwargs)

    return never_compile(method)


class Coordinator:
    """Gathers and releases through ZeRO-3's own books, so that its prefetching goes on."""

    def __init__(self, engine: Any) -> None:
        optimizer = engine.optimizer
        hooks = optimizer if has_class(optimizer, "DeepSpeedZeRoOffload") else None
        self._own = (hooks or optimizer.parameter_offload).get_param_coordinator()

    def _private(self, name: str) -> Any:
        return getattr(self._own, f"_PartitionedParameterCoordinator__{name}")

    def hold(self, parameters: Sequence[Any]) -> None:
        """A collective. The parameters stay gathered until ``release``."""
        accelerator = sys.modules["deepspeed"].get_accelerator()
        in_flight = self._private("inflight_param_registry")
        stream = self._private("allgather_stream")
        with _gathering(), torch.no_grad():
            self._private("all_gather_params")(parameters, False)
            with accelerator.stream(stream):
                for parameter in parameters:
                    parameter.ds_active_sub_modules.add(_USER)
                    if parameter in in_flight:
                        in_flight.pop(parameter).wait()
            if not accelerator.resolves_data_dependency():
                accelerator.current_stream().wait_stream(stream)

    def release(self, parameters: Iterable[Any]) -> None:
        with _gathering(), torch.no_grad():
            for parameter in parameters:
                parameter.ds_active_sub_modules.discard(_USER)
                if not (parameter.ds_persist or parameter.is_external_param):
                    self._private("release_param")(parameter)
