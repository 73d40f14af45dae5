"""Operator schemas, the callables behind them, and what the CPU's kernels will choose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
aten = torch.ops.aten

# The commonest operators, by the bindings that reach the same overload without reading a schema.
_BINDINGS = {
    aten.t.default: _C.TensorBase.t,
    aten.view.default: _C.TensorBase.view,
    aten.transpose.int: _C.TensorBase.transpose,
    aten.unsqueeze.default: _C.TensorBase.unsqueeze,
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.mul.Tensor: torch.mul,
    aten.add.Tensor: torch.add,
    aten.neg.default: torch.neg,
    aten.rsqrt.default: torch.rsqrt,
    aten.cat.default: torch.cat,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.silu.default: _C._nn.silu,
}

GROUPED_MM = aten._grouped_mm.default
ITEM = aten._local_scalar_dense.default
flash_attention: Callable[..., Sequence[Tensor]] = aten._scaled_dot_product_flash_attention
efficient_attention: Callable[..., Sequence[Tensor]] = aten._scaled_dot_product_efficient_attention
log_softmax = aten._log_softmax
log_softmax_backward = aten._log_softmax_backward_data

_LACKS_BF16 = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and not torch.cpu._is_avx512_bf16_supported()
    and torch.backends.mkldnn.is_available()
)


def emulates_bf16(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies this type on a processor that has no instructions for it."""
    return _LACKS_BF16 and dtype is torch.bfloat16 and bool(torch.backends.mkldnn.enabled)


def schema_of(func: Any) -> Any:
    """None for a higher-order operator, such as ``cond``."""
    return getattr(func, "_schema", None)


def bound(func: Any) -> Callable[..., Any]:
    """The C++ callable of an overload, which spares a Python frame per call."""
    call: Callable[..., Any] = _BINDINGS.get(func) or getattr(func, "_op", func)
    return call


def call_cpu_kernel(func: Any, args: Any, kwargs: Any) -> Any:
    """Past every mode, which then sees the operators that the kernel calls."""
    return func.redispatch(_C.DispatchKeySet(_C.DispatchKey.CPU), *args, **kwargs)


def has_kernel(func: Any, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


def split_arguments(func: Any, arguments: Any) -> tuple[list[Any], dict[str, Any]]:
    """A value for each of the schema's arguments, as Python passes them. Types may be numbers."""
    pairs = list(zip(func._schema.arguments, arguments, strict=True))
    args = [value for argument, value in pairs if not argument.kwarg_only]
    return args, {argument.name: value for argument, value in pairs if argument.kwarg_only}


def find(name: str, overload: str) -> Any:
    """The overload of a name such as ``aten::add``, or None."""
    namespace, _, base = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), base, None), overload or "default", None)
