"""What torch knows of a tensor and does not publish, and the one way to find tensors in a value."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_C: Any = torch._C

ORDINARY = (Tensor, nn.Parameter)
version_of: Callable[[Tensor], int] = attrgetter("_version")
storage_address: Callable[[Tensor], int] = _C._storage_address
is_alias_of: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
# The originals, which the stand-ins of ``patches`` do not reach.
data_ptr: Callable[[Tensor], int] = _C.TensorBase.data_ptr
storage_ptr: Callable[[UntypedStorage], int] = _C.StorageBase.data_ptr
set_data: Callable[[Tensor, Tensor], None] = _C.TensorBase.data.__set__
# C++ code that asks for its address then raises an error.
refuse_address: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr
is_zero_tensor: Callable[[Tensor], bool] = _C.TensorBase._is_zerotensor

_NO_DISPATCH = Tensor.__torch_dispatch__
_VERSION_KEY = _C.DispatchKey.ADInplaceOrView
_SCALARS = (int, float, str)
# These have attributes, but are no containers of a call's data.
_NOT_DATA = (type, nn.Module, types.ModuleType, types.FunctionType, types.MethodType)
_DEEPEST = 5


class Deferred(Tensor):
    """A tensor with no memory of its own, which tells a trace itself what it allocates."""

    cell: Any

    @classmethod
    def shaped_like(cls, like: Tensor, device: torch.device) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        return cls._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)

    def ordinary(self) -> Tensor:
        """The same memory as an ordinary tensor, with no graph."""
        raise NotImplementedError

    def _stable_hash_for_caching(self) -> str:
        """For the compiler's cache of graphs."""
        return repr((self.shape, self.stride(), self.dtype, self.device, self.requires_grad))


def has_own_dispatch(kind: type[Tensor]) -> bool:
    """Whether tensors of this class, such as DTensor, turn operators into other operators."""
    return kind.__torch_dispatch__ is not _NO_DISPATCH and kind is not FakeTensor


def has_memory(tensor: Tensor) -> bool:
    """Whether ``tensor`` has a storage of its own, with its elements in it."""
    if type(tensor) not in ORDINARY and has_own_dispatch(type(tensor)):
        return False
    return bool(_C._has_storage(tensor)) and not is_zero_tensor(tensor)


def count_holders(storage: UntypedStorage) -> int:
    """The tensors and C++ objects that hold ``storage``."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def is_batched(tensor: Tensor) -> bool:
    """Whether ``vmap`` hides a dimension of it, as under ``is_grads_batched``."""
    functorch = _C._functorch
    return bool(functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor))


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that hold a wrapper's memory, such as a DTensor's or a quantised weight's."""
    if type(tensor) in ORDINARY or isinstance(tensor, Deferred):
        return [tensor]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    parts = tensors_in([getattr(tensor, name) for name in names])
    return [inner for part in parts for inner in inner_tensors(part)] or [tensor]


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return getattr(tensor, "_local_tensor", tensor)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The values and indices of a sparse tensor, coalesced or not."""
    return tensor._values(), tensor._indices()


def alias(tensor: Tensor) -> Tensor:
    """The same memory and version counter without the graph, from inside a dispatch mode."""
    with _C._SetExcludeDispatchKeyGuard(_VERSION_KEY, False):
        return tensor.detach()


def leaves(item: Any, longest: int | None = None, objects: bool = False) -> list[Any]:
    """The tensors, flags and Nones within tuples, lists, mappings and dataclasses, in order.

    Only the first ``longest`` members of a list are read. With ``objects``, so are the attributes
    of any other object. It runs for every layer call, so it does not recurse.
    """
    found = []
    stack = [iter((item,))]
    while stack:
        for member in stack[-1]:
            kind = type(member)
            if kind is Tensor or member is None or kind is bool:
                found.append(member)
                continue
            if kind in _SCALARS:
                continue
            if kind is tuple:
                inner: Any = member
            elif isinstance(member, dict):
                inner = member.values()
            elif isinstance(member, Tensor):
                found.append(member)
                continue
            else:
                inner = _members(member, longest, objects)
            if inner and len(stack) <= _DEEPEST:
                stack.append(iter(inner))
                break
        else:
            stack.pop()
    return found


def _members(item: Any, longest: int | None, objects: bool) -> Any:
    if isinstance(item, tuple):
        return item
    if isinstance(item, list):
        return item[:longest]
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, _NOT_DATA):
        return ()
    if dataclasses.is_dataclass(item):
        return [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    if not objects:
        return ()
    members = (member for kind in type(item).__mro__ for member in vars(kind).values())
    slots = [m.__name__ for m in members if isinstance(m, types.MemberDescriptorType)]
    return [*getattr(item, "__dict__", {}).values(), *(getattr(item, name, 0) for name in slots)]


def tensors_in(item: Any, objects: bool = False) -> list[Tensor]:
    if type(item) is Tensor:
        return [item]
    return [
        leaf for leaf in leaves(item, None, objects) if leaf is not None and type(leaf) is not bool
    ]
