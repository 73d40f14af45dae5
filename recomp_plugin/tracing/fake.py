"""Tensors with a shape and no data, on which a model of any size can run one step."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recomp_plugin._torch.fake import NEEDS_DATA, FakeMode, FakeTensor, in_kernel_invocation_manager
from recomp_plugin._torch.operators import GROUPED_MM, ITEM
from recomp_plugin._torch.tensors import ORDINARY, Deferred, is_alias_of, tensors_in, tree_map_only
from recomp_plugin._torch.zero import is_partitioned, whole_shape
from recomp_plugin.tape.operators import operator
from recomp_plugin.tape.pure_calls import run_call
from recomp_plugin.tracing.tracer import Tracer

# Fake CUDA tensors abort a CPU build under autograd, so every dry run is on this device.
_CPU = torch.device("cpu")

_META = torch.device("meta")
_MOST_REAL_ELEMENTS = 1 << 21
_DEVICE = torch.ops.prim.device.default
_CHOOSES = "topk", "argmax", "max"
_INDEX = torch.ops.aten.index.Tensor


class ShapeMode(FakeMode):
    """Fake tensors, except that tokens, positions, masks and scalars keep their values.

    Models branch on those. transformers, for one, skips an attention mask that masks nothing, but
    must build it when it cannot look, and that would overstate every layer.
    """

    def __init__(self, is_estimate: bool = False) -> None:
        """One that ``is_estimate`` has not been asked for by the user. Its routers spread the rows
        evenly, and it stops before a foreign kernel."""
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._guesses_routes, self._decomposing = is_estimate, False
        if is_estimate:
            self.refuse_addresses()
        self._results: dict[Hashable, Any] = {}

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A leaf like ``tensor`` that shares nothing with it. Call this outside the mode."""
        is_parameter = isinstance(tensor, nn.Parameter)
        if type(tensor) is Tensor and not tensor.is_meta and self._stays_real(tensor):
            return tensor.detach().to(_CPU, copy=True).requires_grad_(tensor.requires_grad)
        if type(tensor) in ORDINARY and not is_partitioned(tensor):
            layout = torch.empty_like(tensor, device="meta")
        else:  # A sharded weight, say, which is gathered before a layer computes with it.
            layout = torch.empty(tuple(whole_shape(tensor)), dtype=tensor.dtype, device="meta")
        fake = FakeTensor(self, layout, _CPU).requires_grad_(tensor.requires_grad)
        return nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake

    def _stays_real(self, tensor: Tensor) -> bool:
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.numel() == 1
        return tensor.numel() <= _MOST_REAL_ELEMENTS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, Deferred) for kind in types):
            return NotImplemented
        if func is _DEVICE and not self.in_kernel_invocation:
            return _CPU
        if func is _DEVICE or self._decomposing:
            return self.dispatch(func, types, args, kwargs)
        op, inputs = operator(func), tensors_in((args, kwargs))
        if op.is_function:
            with self:
                return run_call(*args)
        if not any(isinstance(tensor, FakeTensor) for tensor in inputs):
            return self._from_values(func, types, args, kwargs)
        if func is ITEM and args[0].is_floating_point():
            return 1.0  # A loss that is read for a log.
        if func is _INDEX:
            args = args[0], _positions(args[1])
        if func is GROUPED_MM and args[0].dtype is not torch.bfloat16:
            # Torch's rule for it knows bf16 alone, though the kernels take every type.
            halves = [self._build((t.shape, t.stride(), torch.bfloat16)) for t in args[:2]]
            result = self._infer(func, types, (*halves, *args[2:]), kwargs)
            return self._build((result.shape, result.stride(), args[0].dtype))
        if op.writes or not op.base:
            result = self._infer(func, types, args, kwargs)
            return args[0] if op.in_place else result
        if op.is_view:
            with in_kernel_invocation_manager(self):
                result = op.call(*args, **kwargs)
            return self._wrap(result)
        result = self._remembered(func, types, args, kwargs, inputs)
        if self._guesses_routes and op.base in _CHOOSES and args[0].is_floating_point():
            return tree_map_only(Tensor, partial(_evenly, args[0].shape[-1]), result)
        return result

    def _infer(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Torch's own rules, with no values among the operators that they call in turn."""
        self._decomposing = True
        try:
            return self.dispatch(func, types, args, kwargs)
        finally:
            self._decomposing = False

    def _from_values(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """An operator that reads no fake tensor runs for real, unless its results are large."""
        op = operator(func)
        on_meta = kwargs.get("device") == _META or any(t.is_meta for t in tensors_in(args))
        if not (op.is_view or op.writes or on_meta):
            try:
                result = self._infer(func, types, args, kwargs)
            except NEEDS_DATA:
                pass
            else:
                if not all(map(self._stays_real, tensors_in(result))):
                    return result
        return op.call(*args, **kwargs)

    def _remembered(self, func: Any, types: Any, args: Any, kwargs: Any, inputs: Any) -> Any:
        """Layers repeat, and torch's own cache takes several times as long to say so."""
        key = id(func), _key(args), _key(tuple(kwargs.items()))
        if key in self._results:
            return self._build(self._results[key])
        result = self._infer(func, types, args, kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        if all(t is None or (isinstance(t, FakeTensor) and _is_fresh(t, inputs)) for t in outputs):
            layouts = [t if t is None else (t.shape, t.stride(), t.dtype) for t in outputs]
            self._results[key] = layouts if isinstance(result, tuple) else layouts[0]
        return result

    def _build(self, layout: Any) -> Any:
        if isinstance(layout, list):
            return tuple(map(self._build, layout))
        if layout is None:
            return None
        size, stride, dtype = layout
        return self._wrap(torch.empty_strided(size, stride, dtype=dtype, device="meta"))

    def _wrap(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return type(result)(map(self._wrap, result))
        if isinstance(result, Tensor) and not isinstance(result, FakeTensor):
            return FakeTensor(self, result, _CPU)
        return result


class ShapeTracer(Tracer):
    """Autograd asks a fake tensor for its device several times an operator, which is no event."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].device
        return super().__torch_dispatch__(func, types, args, kwargs)


def _evenly(choices: int, like: Tensor) -> Tensor:
    is_choice = like.dtype is torch.int64
    return (torch.arange(like.numel()) % choices).view(like.shape) if is_choice else like


def _positions(indices: list[Any]) -> list[Any]:
    """Spell out masks whose values are known, since they decide the shape of what they select."""
    spelt: list[Any] = []
    for index in indices:
        is_mask = type(index) is Tensor and index.dtype is torch.bool and index.dim()
        spelt += index.nonzero().unbind(1) if is_mask else [index]
    return spelt


def _key(item: Any) -> tuple[Any, ...]:
    if isinstance(item, Tensor):
        return item.dtype, item.shape, item.layout is torch.strided and item.stride()
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    return type(item), item


def _is_fresh(tensor: Tensor, inputs: list[Tensor]) -> bool:
    return (
        tensor.layout is torch.strided
        and tensor.storage_offset() == 0
        and not any(is_alias_of(tensor, other) for other in inputs)
    )
