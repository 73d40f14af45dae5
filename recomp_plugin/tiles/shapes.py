"""Run operators at any size with next to no memory.

Integers, which route rows, are real. A float tensor is a *blank*: one zero, spread to its shape.
Invariant: a blank gives nobody its address, since a foreign kernel would go past its end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.tensors import refuse_address, tensors_in, tree_map_only
from recomp_plugin.tape.operators import Operator


def blank(shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
    zero = torch.zeros((), dtype=dtype, device=device)
    if math.prod(shape) > 1:
        refuse_address(zero)
    return zero.expand(tuple(shape))


def on_shapes(op: Operator, args: Any, kwargs: Any) -> Any:
    if op.is_view:
        return op.func(*args, **kwargs)
    if op.in_place:
        return args[0] if _is_blank(args[0]) else _for_real(op, args, kwargs)
    inputs = tensors_in((args, kwargs))
    from_floats = any(tensor.is_floating_point() for tensor in inputs)
    if op.base == "histc" or (inputs and not from_floats):
        return _for_real(op, args, kwargs)
    try:
        like = _on_meta(op, args, kwargs)
    except RuntimeError:  # Its shape depends on values.
        return _for_real(op, args, kwargs)
    kinds = {tensor.dtype for tensor in tensors_in(like)}
    if not all(kind.is_floating_point or (kind is torch.bool and from_floats) for kind in kinds):
        return _for_real(op, args, kwargs)
    device = kwargs.get("device") or (inputs[0].device if inputs else "cpu")
    return tree_map_only(Tensor, lambda tensor: blank(tensor.shape, tensor.dtype, device), like)


def _on_meta(op: Operator, args: Any, kwargs: Any) -> Any:
    if op.base == "index":  # Torch's rule cannot take a mask without its values.
        masks = [i is not None and i.dtype is torch.bool for i in args[1]]
        pairs = zip(map(_readable, args[1]), masks, strict=True)
        args = (
            args[0],
            [each for i, is_mask in pairs for each in (i.nonzero().T if is_mask else [i])],
        )
    args, kwargs = tree_map_only(
        Tensor, lambda t: torch.empty_like(t, device="meta"), (args, kwargs)
    )
    if op.base == "_grouped_mm":  # Torch's rule for it knows bf16 alone.
        return args[0].new_empty(len(args[0]), args[1].shape[-1])
    return op.func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def _for_real(op: Operator, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Tensor, _readable, (args, kwargs))
    return op.func(*args, **kwargs)


def _is_blank(tensor: Tensor) -> bool:
    is_spread = tensor.untyped_storage().nbytes() == tensor.itemsize < tensor.nbytes
    return is_spread and (tensor.is_floating_point() or tensor.dtype is torch.bool)


def _readable(item: Any) -> Any:
    is_blank = isinstance(item, Tensor) and _is_blank(item)
    return item.new_zeros(()).expand(item.shape) if is_blank else item
