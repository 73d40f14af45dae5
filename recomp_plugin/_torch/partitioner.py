"""The two places at which the package enters a compile, and what it reads from the compiler there.

Dynamo hands its graph to the backend, and the backend's partitioner splits forward from backward.
Nothing here imports the compiler before the user has.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import fx

from recomp_plugin._torch.compiler import constant_while_tracing
from recomp_plugin._torch.listeners import CompileListener, current
from recomp_plugin._torch.modes import unrecorded
from recomp_plugin._torch.tensors import inner_tensors, is_weight, tensors_in

Function = Callable[..., Any]
MODULE = "torch._functorch.partitioners"
_LAYER, _MARKS = "recomp_plugin.layer", "recomp_plugin_marks"


@dataclass(frozen=True)
class Symbolic:
    """A size that changes from call to call."""

    expression: Any
    # 0 if it depends on the data.
    example: int = field(compare=False)

    def value(self, symbols: Mapping[Any, int], unknown: int) -> int:
        found = self.expression.subs(symbols)
        return int(found) if found.is_number else self.example or unknown


def size_of(size: Any) -> int | Symbolic:
    if isinstance(size, int) or size.node.expr.is_number:
        return size if isinstance(size, int) else int(size.node.expr)
    return Symbolic(size.node.expr, size.node.hint or 0)


def symbols_of(graph: fx.GraphModule) -> dict[Any, int]:
    """For each symbol of dynamo's graph, which argument gives it."""
    values = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    sizes = {v.node.expr: at for at, v in enumerate(values) if isinstance(v, torch.SymInt)}
    return {expression: at for expression, at in sizes.items() if expression.is_Symbol}


def _memory_of(value: Any) -> set[int]:
    tensors = (part for tensor in tensors_in(value) for part in inner_tensors(tensor))
    return {tensor.untyped_storage()._cdata for tensor in tensors if torch._C._has_storage(tensor)}


def needs_backward(graph: fx.GraphModule) -> bool:
    """Not if it only hands on its inputs, or views of them."""
    inputs, outputs = (
        tensors_in([node.meta.get("example_value") for node in nodes])
        for nodes in (
            graph.graph.find_nodes(op="placeholder"),
            graph.graph.output_node().all_input_nodes,
        )
    )
    given = _memory_of(inputs)
    return any(tensor.requires_grad and not _memory_of(tensor) <= given for tensor in outputs)


class Inputs:
    """Those of dynamo's graph that may hold other values by the time of backward."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._written: list[torch.Tensor] = []
        self._buffers: list[torch.Tensor] = []
        for node, tensor in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=False):
            example = node.meta.get("example_value")
            if not (isinstance(tensor, torch.Tensor) and isinstance(example, torch.Tensor)):
                continue
            if not example.is_inference() and example._version:
                self._written.append(tensor)
            elif hasattr(tensor, "_dynamo_static_input_type") or "_buffers_" in node.name:
                self._buffers += [] if is_weight(tensor) else [tensor]
        # Norms update their running statistics without counting a version.
        has_statistics = any(name in graph.code for name in ("batch_norm", "instance_norm"))
        self.are_written = bool(self._written) or has_statistics

    def changing(self, joint: fx.Graph, saved: Sequence[fx.Node]) -> set[fx.Node]:
        """In a joint graph: those that forward writes, and the buffers that plain training leaves
        their owners free to write, since it has not ``saved`` them."""
        copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        kept = _memory_of([node.meta.get("val") for node in saved])
        free = {
            n for n in _like(self._buffers, joint) if kept.isdisjoint(_memory_of(n.meta["val"]))
        }
        return {node.args[0] for node in copies} | _like(self._written, joint) | free


def _like(tensors: Sequence[torch.Tensor], joint: fx.Graph) -> set[fx.Node]:
    """The inputs that stand for ``tensors``. One that cannot be followed is known by its type."""
    nodes = {n: n.meta.get("val") for n in joint.find_nodes(op="placeholder")}
    fakes: Any = torch._guards.TracingContext.get().fake_mode
    memory, types = set(), set()
    for tensor in tensors:
        fake = fakes.fake_tensor_converter._get_memo(tensor)
        memory |= _memory_of(fake)
        types |= {(tensor.dtype, tensor.dim())} if fake is None else set()
    return {
        node
        for node, value in nodes.items()
        if isinstance(value, torch.Tensor)
        and (not memory.isdisjoint(_memory_of(value)) or (value.dtype, value.dim()) in types)
    }


# Layers within a larger graph.


@dataclass
class _Marks:
    listener: CompileListener
    count: int = 0
    # For each layer that is being traced, the last node before it.
    open: list[fx.Node] = field(default_factory=list)


def _traced_graph() -> Any:
    tracing = sys.modules.get("torch._dynamo.symbolic_convert")
    frame = None if tracing is None else getattr(tracing.tls, "current_tx", None)
    return None if frame is None or torch.compiler.is_exporting() else frame.output


def begin_layer(listener: CompileListener) -> bool:
    """Returns whether dynamo is tracing for a backend."""
    if (output := _traced_graph()) is not None:
        marks = vars(output).setdefault(_MARKS, _Marks(listener))
        marks.open.append(output.current_tracer.graph._root.prev)
    return output is not None


@constant_while_tracing
def end_layer() -> bool:
    """Of layers within one another, the outermost counts."""
    output = _traced_graph()
    marks = vars(output).get(_MARKS)
    if marks is not None and marks.open and (node := marks.open.pop()) is not None:
        while not marks.open and (node := node.next).op != "root":
            inner = output.nn_modules.get(node.target) if node.op == "get_attr" else None
            for each in (node, *(inner.graph.nodes if isinstance(inner, fx.GraphModule) else ())):
                each.meta["custom"] = each.meta.get("custom", {}) | {_LAYER: marks.count}
        marks.count += not marks.open
    return True


def layer_of(node: fx.Node) -> int | None:
    layer: int | None = node.meta.get("custom", {}).get(_LAYER)
    return layer


# Stand-ins.


def backend_call(original: Function) -> Function:
    @wraps(original)
    def call(output: Any, graph: fx.GraphModule, inputs: Any, *rest: Any, **kwargs: Any) -> Any:
        marks, run = (
            vars(output).get(_MARKS),
            partial(original, output, graph, inputs, *rest, **kwargs),
        )
        listener = current.compiler if marks is None else marks.listener
        with unrecorded():  # Under DDP, dynamo leaves dispatch modes on while it compiles.
            if listener is None or output.export:
                return run()
            layers = 0 if marks is None else marks.count
            return listener.compile(graph, inputs, run, layers, output.root_tx.f_code)

    return call


def split(original: Function) -> Function:
    def extract(
        joint: fx.GraphModule, saved: Any, saved_sym_nodes: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        torchs, listener, sizes = sys.modules[MODULE], current.partition, saved_sym_nodes
        if listener is None:
            return original(joint, saved, sizes, *rest, **kwargs)
        # If the model's own checkpoint has tagged any, the caller sees to the draws.
        sees_to_draws = torchs.has_recomputable_rng_ops(joint)
        draws = listener.choose(joint, saved, sizes, kwargs["num_fwd_outputs"])
        halves = original(joint, saved, sizes, *rest, **kwargs)
        if draws and not sees_to_draws:
            return torchs.functionalize_rng_ops(joint, *halves, len(sizes))
        return halves

    return extract


def bucket_end(original: Function) -> Function:
    def may_end(bucket: Any) -> bool:
        listener, first = current.partition, bucket.nodes[-1]
        is_within = layer_of(first) is not None and layer_of(first) == layer_of(first.prev)
        is_kept_whole = listener is not None and (listener.is_one_layer or is_within)
        return not is_kept_whole and bool(original(bucket))

    return may_end


# During a compile.


def always_asked() -> AbstractContextManager[Any]:
    """A hit in AOTAutograd's cache would skip the partitioner. Inductor's own cache stays on."""
    from torch._functorch import config

    found: AbstractContextManager[Any] = config.patch(  # type: ignore[attr-defined]
        enable_autograd_cache=False, enable_remote_autograd_cache=False
    )
    return found


def with_partitioner(function: Function, graph: fx.GraphModule, inputs: Any) -> Function:
    """The ``eager`` backend has none. ``aot_eager`` runs the same kernels."""
    if getattr(function, "__self__", function) is not graph or not needs_backward(graph):
        return function
    compiled: Function = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return compiled


def guard_on(holds: Callable[[], bool]) -> None:
    """The graph that is being compiled only runs while this ``holds``."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def recomputation_plan(builder: Any, _: Any) -> None:
        why = ["recomp_plugin has chosen other tensors to save"]
        builder.add_python_lambda_leaf_guard_to_root(
            ["holds()"], why, closure_vars={"holds": holds}
        )

    install_guard(GlobalStateSource().make_guard(recomputation_plan))


def allow_another_graph() -> None:
    """Dynamo stops compiling a function at a limit, of which variants are to take no part."""
    config = torch._dynamo.config
    config.recompile_limit += 1
    config.accumulated_recompile_limit += 1


def fusion_test() -> Callable[[fx.Node], bool]:
    """Whether the backend joins a node with its neighbours. Only Inductor does."""
    inductor = sys.modules.get("torch._inductor.virtualized")
    if inductor is None or isinstance(inductor.V.fake_mode, inductor.NullHandler):
        return lambda _: False
    known, cat = sys.modules[MODULE].get_default_op_list(), torch.ops.aten.cat.default
    return lambda node: bool(
        known.is_fusible(node)
        or node.target is cat
        or getattr(node.target, "namespace", "") == "prims"
    )


def is_for_backward(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return "tangents" in str(node.target) or "bwd_" in str(node.target)
    return bool(sys.modules[MODULE]._must_be_in_backward(node))


def is_overload(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_symbolic(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def needs_data(node: fx.Node) -> bool:
    """Whether the sizes of its results do."""
    return bool(node.meta.get("unbacked_bindings"))
