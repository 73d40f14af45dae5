"""Have a dry run, whose tensors are all on the CPU, take the course that CUDA would.

CUDA casts more functions to single precision under autocast, and has fused kernels for dropout and
for attention with dropout. In any dry run, a forward that names a device gets the CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from recomp_plugin._torch.operators import efficient_attention, flash_attention
from recomp_plugin._torch.tensors import tree_map_only

_CPU = torch.device("cpu")
_HALVES = torch.float16, torch.bfloat16
# CUDA's autocast runs these in single precision, and the CPU's leaves them as they are.
IN_SINGLE = """acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 pow rsqrt reciprocal
    softplus softmax log_softmax layer_norm group_norm logsumexp renorm norm sum cumsum cumprod
    cosine_similarity"""
_SPELLINGS = {"__pow__": "pow", "__rpow__": "pow", "interpolate": "exp", "normalize": "norm"}
_IN_SINGLE = frozenset(IN_SINGLE.split()) | _SPELLINGS.keys()
_LARGEST_FLASH_HEAD = 256


def _single(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


def _names_device(item: Any) -> bool:
    if isinstance(item, str):
        return item.partition(":")[0] == "cuda"
    return type(item) is int or (isinstance(item, torch.device) and item.type == "cuda")


class OnDevice(TorchFunctionMode):
    def __init__(self, is_cuda: bool) -> None:
        super().__init__()
        self._is_cuda = is_cuda

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "cuda":
            return args[0]
        if name == "to":
            args = [_CPU if _names_device(item) else item for item in args]
        if _names_device(kwargs.get("device")):
            kwargs = kwargs | {"device": _CPU}
        if not self._is_cuda:
            return func(*args, **kwargs)
        if name in _IN_SINGLE and torch.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
            args, kwargs = tree_map_only(Tensor, _single, (args, kwargs))
        if func is F.multi_head_attention_forward:
            with self:  # A mode is off inside the call that it handles.
                return _opened(func)(*args, **kwargs)
        return _KERNELS.get(func, func)(*args, **kwargs)


def _opened(func: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to the active mode."""
    names = func.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(func.__code__, names, argdefs=func.__defaults__)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    tensors = [query, key, value]
    if torch.is_autocast_enabled("cpu"):
        tensors = [tensor.to(torch.get_autocast_dtype("cpu")) for tensor in tensors]
    dtype, is_shared = tensors[0].dtype, query.shape[:-2] != key.shape[:-2]
    if query.dim() == 4 and dtype is not torch.float64:
        is_narrow = query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
        if attn_mask is None and dtype in _HALVES and is_narrow:
            return flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]
        if not is_shared:
            if attn_mask is not None:
                is_flags = attn_mask.dtype is torch.bool
                bias = torch.where(attn_mask, 0.0, -torch.inf) if is_flags else attn_mask
                attn_mask = bias.to(dtype).expand(*query.shape[:-1], key.shape[-2])
            return efficient_attention(
                *tensors, attn_mask, True, dropout_p, is_causal, scale=scale
            )[0]
    # No fused kernel takes it, so it is worked out in single precision.
    with torch.autocast("cpu", enabled=False):
        query, key, value = map(_single, tensors)
        if is_shared and enable_gqa:
            groups = query.shape[-3] // key.shape[-3]
            key, value = (tensor.repeat_interleave(groups, -3) for tensor in (key, value))
        scores = (query * 0.5) @ (key * 0.5).mT
        return (_dropout(scores.softmax(-1), dropout_p) @ value).to(dtype)


def _cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's autocast takes the softmax in the logits' own type, and casts its result."""
    is_cast = input.dtype in _HALVES and torch.is_autocast_enabled("cpu")
    if not is_cast or target.is_floating_point() or kwargs.pop("label_smoothing", 0):
        return F.cross_entropy(input, target, *args, **kwargs)
    return F.nll_loss(input.log_softmax(min(1, input.dim() - 1)), target, *args, **kwargs)


_KERNELS: dict[Any, Callable[..., Tensor]] = {
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
    F.cross_entropy: _cross_entropy,
}
