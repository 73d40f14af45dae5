"""The private attributes of ``nn.Module``, and of the wrappers that hosts put around one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

Named = list[tuple[str, nn.Module]]

# Unlike ``named_children``, it lists a block as often as it was added.
children_of: Callable[[nn.Module], Mapping[str, nn.Module | None]] = attrgetter("_modules")

_CALL = nn.Module._call_impl.__code__

COMPILED_CHILD = "_orig_mod"
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
FABRIC_CHILD = "_forward_module"
# What DDP, torch.compile, Fabric and torch's checkpoint wrapper add to a module's name.
WRAPPER_CHILDREN = ("module", COMPILED_CHILD, FABRIC_CHILD, "_checkpoint_wrapped_module")
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# A module's ties to the compiler and to a running host.
HOST_TIES = ("_compiled_call_impl", "_trainer", "_fabric")


def is_callable(module: nn.Module) -> bool:
    """Whether it has a ``forward`` in Python, which can be wrapped."""
    if isinstance(module, ScriptModule):
        return False
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def is_initialised(module: nn.Module) -> bool:
    return all(table in vars(module) for table in MEMBER_TABLES)


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those that are set for all modules."""
    everywhere = (getattr(nn.modules.module, f"_global{table}") for table in HOOK_TABLES)
    return any(map(vars(module).get, HOOK_TABLES)) or any(everywhere)


@contextmanager
def uncached_weights() -> Iterator[None]:
    """Under ``parametrize.cached``, a module's copy would share the original's entries."""
    before, parametrize._cache_enabled = parametrize._cache_enabled, 0
    try:
        yield
    finally:
        parametrize._cache_enabled = before


def running_module() -> nn.Module | None:
    """The innermost that is being called. A hook to learn that would change what modules do."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _CALL:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def has_class(item: object, name: str) -> bool:
    """By name, so that no package has to be imported to ask."""
    return any(kind.__name__ == name for kind in type(item).__mro__)


def unsplit_classes(module: nn.Module) -> Iterable[str]:
    """The names of the classes that a transformers model keeps on one device."""
    return getattr(module, "_no_split_modules", None) or ()


def saved_buffers(module: nn.Module) -> list[Tensor]:
    """Its own buffers that go into a checkpoint."""
    skipped = module._non_persistent_buffers_set
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name not in skipped]
