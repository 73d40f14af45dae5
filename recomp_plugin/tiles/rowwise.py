"""Tell from operators and shapes whether code takes each row by itself.

The code is run on a prime number of rows, so a dimension counts rows if that prime divides it. The
rows are all alike, so a router sends them all to the same experts, and any capacity binds.
Invariant: an operator is allowed only if it is listed, and is refused before it can change anything
that the run has not made.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import Mode
from recomp_plugin._torch.operators import schema_of
from recomp_plugin._torch.tensors import has_own_dispatch, tensors_in
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tape.operators import Operator, is_pointwise, name_set, operator
from recomp_plugin.tape.storage import address_of, geometry_of, storage_of
from recomp_plugin.tiles.path import constants_of
from recomp_plugin.tiles.shapes import on_shapes

# These move whole rows about, as a router does.
_ADDRESSING = name_set(
    "index index_select gather embedding scatter scatter_add index_add index_put index_copy nonzero"
)
# Whether these mix rows shows in the shapes of their results.
_BY_SHAPE = _ADDRESSING | name_set(
    "view _unsafe_view _reshape_alias expand permute transpose t unsqueeze squeeze detach alias "
    "stack repeat clone copy _to_copy where masked_fill fill zero floor_divide zeros_like "
    "ones_like empty_like full_like new_zeros new_ones new_empty new_full mm addmm bmm baddbmm mv "
    "_grouped_mm native_layer_norm _fused_rms_norm gelu silu mish elu softplus hardswish "
    "hardsigmoid hardtanh leaky_relu threshold _prelu_kernel histc bincount"
)
# On integers these count or order a router's choices, which is allowed across rows.
_COUNTING = name_set("sum any all max min amax amin aminmax sort")
# These are allowed along any dimension that does not count rows.
_ALONG = _COUNTING | name_set(
    "mean var std var_mean prod linalg_vector_norm logsumexp argmax argmin _softmax _safe_softmax "
    "_log_softmax cumsum topk cat slice select split split_with_sizes unbind glu flip"
)
# Row numbers may be used to address rows, and for nothing else.
_ON_NUMBERS = _ADDRESSING | name_set("div floor_divide clone copy _to_copy repeat empty_like")
_POSITION = "depends on a row's position"


class Unsuited(Exception):
    """Its message says what the part does that rules out tiles."""


class Storages:
    """The memory of some tensors, which is not kept alive by being listed."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._storages.update(s for s in map(storage_of, tensors) if s is not None)

    def __len__(self) -> int:
        return len(self._storages)

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._storages


class RowCheck(Mode):
    """With ``only_shapes``, floats are neither worked out nor stored, so any size can be tried."""

    def __init__(self, lead: Sequence[int], kernels: KnownKernels, only_shapes: bool) -> None:
        self._primes, self._rows = [size for size in lead if size > 1], math.prod(lead)
        self._kernels, self._only_shapes = kernels, only_shapes
        # What it has made; and of that, row numbers, and what has been counted over the rows.
        self.made, self._numbers, self._counts = Storages(), Storages(), Storages()
        # Views of some of the rows, and what made each. Code may measure one, but not read it.
        self._cuts: dict[Hashable, str] = {}
        # Set even if the code catches the exception.
        self.reason = ""
        self.flops, self.routes, self.has_foreign = 0.0, False, False
        # Each pointwise operator with its numbers, which must not change with the row count.
        self.constants: set[Hashable] = set()
        self.operators: set[str] = set()

    def has_rows(self, tensor: Tensor) -> bool:
        return any(map(self._counts_rows, tensor.shape))

    def _counts_rows(self, size: int) -> bool:
        return size > 0 and any(size % prime == 0 for prime in self._primes)

    def refuse(self, reason: str) -> Unsuited:
        self.reason = self.reason or reason
        return Unsuited(self.reason)

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            self.has_foreign = True
            return NotImplemented
        op, kwargs = self._kernels.facts(operator(func)), kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        self._check_effects(op, args, kwargs, inputs)
        reads_rows = any(map(self.has_rows, inputs))
        if reads_rows and not self._is_rowwise(op, args, kwargs, inputs):
            if not op.only_views:
                raise self.refuse(f"mixes rows in {op.name}")
            views = func(*args, **kwargs)
            self._cuts.update(dict.fromkeys(map(_place, tensors_in(views)), op.name))
            return views
        result = on_shapes(op, args, kwargs) if self._only_shapes else func(*args, **kwargs)
        outputs = tensors_in(result)
        if not (op.is_view or op.writes):
            self.made.add(outputs)
        self.operators.add(op.name)
        self._follow_counts(op, inputs, outputs, reads_rows)
        if reads_rows or any(map(self.has_rows, outputs)):
            self._check_results(op, inputs, outputs, reads_rows)
            self._follow_numbers(op, args, kwargs, inputs, outputs)
            self.flops += 0 if op.is_view else op.flops(args, inputs, outputs)
            self.routes |= op.base in _ADDRESSING
        return result

    def _check_effects(self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> None:
        self.has_foreign |= op.is_pure
        for name in filter(None, map(self._cuts.get, map(_place, inputs)) if self._cuts else ()):
            raise self.refuse(f"mixes rows in {name}")
        if op.foreign or op.collective:
            raise self.refuse(f"calls {op.name}, which is not known to take each row by itself")
        if op.batch_norm:
            raise self.refuse("mixes rows in a batch norm")
        if op.draws(args) and not op.multiplies:
            raise self.refuse(f"draws random numbers in {op.name}")
        if any(tensor not in self.made for tensor in op.written(args, kwargs)):
            raise self.refuse("writes to its input or to a buffer")

    def _is_rowwise(self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> bool:
        if op.base in _ALONG:
            is_across = any(self._counts_rows(inputs[0].shape[d]) for d in _dims(op, args, kwargs))
            counts = op.base in _COUNTING and not inputs[0].is_floating_point()
            return not is_across or counts or (op.base == "slice" and _is_whole(*args[2:]))
        if op.base in _ADDRESSING:  # An index from the data could name any row, or one twice.
            indices = (i for dim, i in _indices(op, args) if self._counts_rows(args[0].shape[dim]))
            return all(index.dtype is torch.bool or index in self._numbers for index in indices)
        if op.base in _BY_SHAPE or (op.is_pure and op.multiplies):
            return True
        self.constants.update(constants_of(op, args))
        return is_pointwise(op.base)

    def _check_results(
        self, op: Operator, inputs: list[Tensor], outputs: list[Tensor], reads_rows: bool
    ) -> None:
        if not reads_rows and inputs and op.base in _ALONG:  # Such as a table, cut to the length.
            raise self.refuse(_POSITION)
        counts = op.base in ("histc", "bincount") or op.base.startswith("new_")
        counts |= not any(tensor.is_floating_point() for tensor in inputs)
        for size in filter(None, (output.numel() for output in outputs)):
            is_squared = any(size % prime**2 == 0 for prime in self._primes)
            if is_squared or (size % self._rows and not counts):
                raise self.refuse(f"mixes rows in {op.name}")

    def _follow_counts(
        self, op: Operator, inputs: list[Tensor], outputs: list[Tensor], reads_rows: bool
    ) -> None:
        """They may say which experts run, and on how many rows, and nothing else."""
        has_counts = any(tensor in self._counts for tensor in inputs)
        if op.is_view or op.base.startswith("new_") or op.base == "_grouped_mm":
            return
        if reads_rows and has_counts and op.base != "eq":
            raise self.refuse(f"mixes rows in {op.name}")
        if reads_rows or (
            has_counts and not (op.base == "index" and inputs[0] not in self._counts)
        ):
            self._counts.add(t for t in outputs if t.numel() and not self.has_rows(t))

    def _follow_numbers(
        self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        given = [tensor in self._numbers for tensor in inputs]
        if op.base in ("arange", "linspace"):
            is_plain = op.base == "arange" and tuple(args[:-1]) in ((), (0,))
            is_plain |= op.base == "arange" and tuple(args[::2]) == (0, 1)
            if not is_plain or outputs[0].is_floating_point() or len(outputs[0]) % self._rows:
                raise self.refuse(_POSITION)
            self._numbers.add(outputs)
        elif op.base == "nonzero":
            self._numbers.add(outputs)
        elif op.base == "sort":
            if any(self._counts_rows(inputs[0].shape[dim]) for dim in _dims(op, args, kwargs)):
                self._numbers.add(outputs[1:])
        elif any(given) and not op.is_view:
            addresses = op.base in _ADDRESSING
            makes_floats = not addresses and any(t.is_floating_point() for t in outputs)
            reads_table = addresses and not self.has_rows(inputs[0])
            # Each row has one number for each expert that it is sent to.
            is_division = op.base in ("div", "floor_divide")
            joins_rows = is_division and int(args[1]) * self._rows != inputs[0].numel()
            if op.base not in _ON_NUMBERS or makes_floats or reads_table or joins_rows:
                raise self.refuse(_POSITION)
            if given[0] or (op.writes and given[-1] and not outputs[0].is_floating_point()):
                self._numbers.add(outputs)


def _indices(op: Operator, args: Any) -> list[tuple[int, Tensor]]:
    """Each index with the dimension of the first argument that it addresses."""
    if op.base in ("index", "index_put"):
        return [(dim, index) for dim, index in enumerate(args[1]) if index is not None]
    if op.base == "nonzero":
        return []
    return [(0, args[1])] if op.base == "embedding" else [(args[1], args[2])]


def _place(tensor: Tensor) -> Hashable:
    return address_of(tensor), geometry_of(tensor)


def _dims(op: Operator, args: Any, kwargs: Any) -> Sequence[int]:
    for index, argument in enumerate(schema_of(op.func).arguments):
        if argument.name in ("dim", "dims"):
            dims = args[index] if index < len(args) else kwargs.get(argument.name)
            dims = argument.default_value if dims is None else dims
            return [dims] if isinstance(dims, int) else dims or ()
    return ()


def _is_whole(start: int | None = None, end: int | None = None, step: int = 1) -> bool:
    return not start and step == 1 and (end is None or end >= 1 << 62)
