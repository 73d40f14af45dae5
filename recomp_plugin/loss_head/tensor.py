"""A tensor that stands for logits, or for something made from them row by row, until it is needed.

It works below autograd, so the graph is plain training's own, and gradients are deferred as well.
Invariant: an operator that ``rules`` does not follow gets ordinary tensors with the same bytes,
sizes and strides as in plain training.
"""

from __future__ import annotations

import time
import weakref
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import current_pass, number_of
from recomp_plugin._torch.compiler import is_compiler_working, never_compile
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import (
    kernels_only,
    no_dispatch_modes,
    no_function_subclasses,
    splitting_composites,
)
from recomp_plugin._torch.operators import has_kernel
from recomp_plugin._torch.tensors import (
    Deferred,
    is_alias_of,
    is_batched,
    refuse_address,
    set_data,
    tensors_in,
    tree_map_only,
)
from recomp_plugin.loss_head import gradients, rules
from recomp_plugin.loss_head.call import Call
from recomp_plugin.loss_head.cell import Cell
from recomp_plugin.loss_head.head import Head
from recomp_plugin.loss_head.projection import Projection
from recomp_plugin.loss_head.rows import Node
from recomp_plugin.tape.operators import Operator, operator
from recomp_plugin.tape.storage import geometry_of, is_plain

_SPREADING_NODES = "Sum", "Mean", "Gather", "Index", "Topk", "Max", "Min"
# Methods that reach a tensor's memory, or ask for its exact type, with no operator.
_WITH_NO_OPERATOR = frozenset(
    """numpy tolist data_ptr const_data_ptr storage storage_type is_shared share_memory_ apply_ map_
    map2_ __array__ __dlpack__ __reduce_ex__ __repr__ __format__""".split()  # noqa: SIM905
)


class DeferredLogits(Deferred):
    # None while the compiler traces it.
    cell: Any
    made: Tensor

    @classmethod
    def over(cls, cell: Cell, like: Tensor) -> DeferredLogits:
        tensor: DeferredLogits = cls.shaped_like(like, cell.head.torch_device)
        if cell.head.extension is not None:
            with no_function_subclasses():
                tensor = cell.head.extension.with_memory_on_demand(tensor)
        else:
            refuse_address(tensor)
        tensor.cell = cell
        return tensor

    def ordinary(self) -> Tensor:
        if self.cell is None:
            return self.made
        with kernels_only(), no_function_subclasses():
            return _view(self.cell.hand_over(), self)

    def become(self, value: Tensor) -> None:
        """From now on it is a view of the memory of ``value``, laid out as that is."""
        if isinstance(value, Deferred):
            cell = value.cell
        else:
            with kernels_only():
                cell = Cell.around(self.cell.head, value.detach())
        with no_function_subclasses():
            set_data(self, self.over(cell, value))
        self.cell = cell

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.become(value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_function_subclasses():
            name = getattr(func, "__name__", "")
            if name in _WITH_NO_OPERATOR:
                return _run_on_memory(name, args, kwargs or {})
            if all(issubclass(kind, cls) or kind is Tensor for kind in types):
                if torch.is_inference_mode_enabled():
                    with splitting_composites(), torch.no_grad():
                        return func(*args, **(kwargs or {}))
                result = func(*args, **(kwargs or {}))
                for tensor in tensors_in((args, kwargs)):
                    cell = tensor.cell if isinstance(tensor, cls) else None
                    if cell is not None and cell.head.narrowing:
                        _defer_gradients(cell.head, result)
                return result
        return NotImplemented

    @classmethod
    @never_compile
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = operator(func), kwargs or {}
        if any(getattr(tensor, "cell", True) is None for tensor in tensors_in((args, kwargs))):
            return _run_in_compiler(op, args, kwargs)
        with no_function_subclasses():
            tensors = tensors_in((args, kwargs))
            own = [tensor for tensor in tensors if isinstance(tensor, cls)]
            head = own[0].cell.head
            is_late = not head.is_open and current_pass() == -1
            defers = current.layer is None
            if torch.is_inference_mode_enabled() and has_kernel(func, "CompositeImplicitAutograd"):
                defers = False
            has_graph = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            if op.reshapes:
                with no_dispatch_modes():
                    return op.func(*args, **kwargs)
            if defers:
                start = time.perf_counter()
                with kernels_only():
                    result = _follow(op, args, kwargs, own, has_graph)
                head.host_seconds += time.perf_counter() - start
                if result is not None:
                    for projection in head.projections if is_late else ():
                        projection.end_late_read()
                    return result
            only_reads = defers and not (is_late or has_graph or op.writes or op.is_view)
            if has_graph:
                head.notes.note_unfollowed(op.name)
            return _run_plainly(op, args, kwargs, own, only_reads)

    # With these two the compiler sees through it, and makes the graph that it would make without.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        with no_dispatch_modes():
            self.made = self.ordinary()
        return ["made"], None

    @staticmethod
    def __tensor_unflatten__(parts: Any, _: Any, size: Any, stride: Any) -> Tensor:
        return _around(parts["made"])

    def _leaf(self) -> Tensor:
        return self.ordinary().detach().requires_grad_(self.requires_grad)

    def untyped_storage(self) -> Any:
        if self.cell is None or is_compiler_working():
            return super().untyped_storage()
        return self.ordinary().untyped_storage()

    def __deepcopy__(self, memo: Any) -> Any:
        return (self._leaf() if self.is_leaf else self.clone()).__deepcopy__(memo)


def _run_on_memory(name: str, args: Any, kwargs: Any) -> Any:
    leaves = {id(t): t._leaf() for t in tensors_in(args) if isinstance(t, DeferredLogits)}  # noqa: SLF001
    first, *rest = (leaves.get(id(item), item) for item in args)
    result = getattr(first, name)(*rest, **kwargs)
    return args[0] if result is first else result


def _view(memory: Tensor, like: Tensor) -> Tensor:
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())


def _run_plainly(
    op: Operator, args: Any, kwargs: Any, own: list[DeferredLogits], only_reads: bool
) -> Any:
    is_new = any(isinstance(tensor.cell.content, Node) for tensor in own)
    # Logits that have only been read can still be overwritten by their gradient.
    borrowed = [
        t.cell.content for t in own if only_reads and isinstance(t.cell.content, Projection)
    ]
    borrowed = [projection for projection in borrowed if not projection.is_lent]
    with kernels_only():
        made = {id(t): _view(t.cell.read() if only_reads else t.cell.hand_over(), t) for t in own}
    args, kwargs = tree_map_only(DeferredLogits, lambda t: made[id(t)], (args, kwargs))
    head = own[0].cell.head
    result = head.notes.run_plainly(op.func, args, kwargs)
    if head.is_open and is_new and (tell := head.on_read()):
        tell()
    for projection in borrowed:
        projection.take_back()
    for tensor in own if op.writes else ():  # Such as ``resize_``, ``set_`` or ``out=``.
        real = made[id(tensor)]
        if geometry_of(real) != geometry_of(tensor) or not is_alias_of(real, tensor.cell.read()):
            tensor.become(real)
    written = {id(made[id(tensor)]): tensor for tensor in own if op.writes}
    return tree_map_only(Tensor, lambda t: written.get(id(t), t), result) if written else result


def _around(inner: Tensor) -> DeferredLogits:
    tensor: DeferredLogits = DeferredLogits.shaped_like(inner, inner.device)
    tensor.cell, tensor.made = None, inner
    return tensor


def _run_in_compiler(op: Operator, args: Any, kwargs: Any) -> Any:
    inner_args, inner_kwargs = tree_map_only(DeferredLogits, attrgetter("made"), (args, kwargs))
    result = op.func(*inner_args, **inner_kwargs)
    return (
        args[0] if op.in_place else tree_map_only(Tensor, _around, result) if op.is_view else result
    )


def _follow(op: Operator, args: Any, kwargs: Any, own: list[Any], has_graph: bool) -> Any:
    """None if the operator needs real tensors."""
    if not any(isinstance(t.cell.content, Node) or t.cell.spreads for t in own):
        return None
    if (result := gradients.answer(op, args)) is not None:
        return result
    head, cell = _leading_head(own), own[0].cell
    for tensor in own:
        # No trace of this step knows logits from before it, such as a teacher's.
        if tensor.cell.head is not head:
            tensor.cell.hand_over()
    made = {id(t): _view(t.cell.content, t) for t in own if isinstance(t.cell.content, Tensor)}
    if made:
        args, kwargs = tree_map_only(DeferredLogits, lambda t: made.get(id(t), t), (args, kwargs))
    if cell.spreads and op.only_views and op.base:
        return tree_map_only(Tensor, partial(DeferredLogits.over, cell), op.func(*args, **kwargs))
    return rules.follow(Call(DeferredLogits.over, head, op, args, kwargs, has_graph))


def _leading_head(own: list[Any]) -> Head:
    """Of several, the one whose logits are being trained."""

    def rank(cell: Cell) -> tuple[bool, bool]:
        is_node = isinstance(cell.content, Node)
        sources = cell.content.sources if isinstance(cell.content, Node) else []
        return cell.spreads or not all(source.is_constant for source in sources), is_node

    leading: Cell = max((tensor.cell for tensor in own), key=rank)
    return leading.head


def _defer_gradients(head: Head, result: Any) -> None:
    """Backward spreads the small gradient of a sum or a gather over a tensor of the logits' size.

    For that one to be deferred, the small one must be of this class when it gets there.
    """
    first, nodes = min(head.narrowing), [tensor.grad_fn for tensor in tensors_in(result)]
    seen = set()
    while nodes:
        node: Any = nodes.pop()
        if node is None or node in seen or number_of(node) < first:
            continue
        seen.add(node)
        if number_of(node) in head.narrowing and node.name().startswith(_SPREADING_NODES):
            node.register_prehook(partial(_spread, weakref.ref(head)))
        nodes += [child for child, _ in node.next_functions]
    head.narrowing.clear()


def _spread(reference: weakref.ref[Head], gradients: Any) -> Any:
    head, (gradient, *rest) = reference(), gradients
    if head is None or gradient is None or torch.is_grad_enabled():
        return None
    if not is_plain(gradient) or is_batched(gradient):
        return None
    with kernels_only():
        return DeferredLogits.over(Cell.around(head, gradient, spreads=True), gradient), *rest
