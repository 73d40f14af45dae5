"""Read the compiler's joint graph of forward and backward, and name what a choice saves in it.

Invariant: reading adds no guard on a size, and keeps neither the graph nor its fake tensors.
"""

from __future__ import annotations

import math
import operator as builtin
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.utils.checkpoint import CheckpointPolicy

from recomp_plugin._torch import partitioner
from recomp_plugin._torch.modes import no_dispatch_modes
from recomp_plugin._torch.partitioner import Symbolic, size_of
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.compiled.dataflow import OUTSIDE, Dataflow, Node, Phase, Sizes
from recomp_plugin.planning.trace import Kind
from recomp_plugin.tape.operators import Operator, operator

# In a functional graph, these repeat exactly though the tape has no need to know them.
_FUNCTIONAL = (
    "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training", "bernoulli",
    "empty", "empty_like", "lift_fresh_copy", "select_scatter", "slice_scatter",
)  # fmt: skip
_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE


class Spec(NamedTuple):
    shape: tuple[int | Symbolic, ...]
    dtype: torch.dtype


class Shapes:
    """What it takes to size a dataflow at any values of its symbols."""

    def __init__(self) -> None:
        self.values: list[Spec] = []
        # By node: its operator and arguments if it multiplies, and its results.
        self.calls: list[tuple[Operator | None, Any, tuple[int, ...]]] = []

    @property
    def needs_data(self) -> bool:
        return any(isinstance(n, Symbolic) and not n.example for v in self.values for n in v.shape)

    def at(self, symbols: Mapping[Any, int], unknown: int = 1) -> Sizes:
        """A size that depends on the data is ``unknown``. Readings make up for that."""
        number = cache(partial(Symbolic.value, symbols=symbols, unknown=unknown))

        def shape_of(spec: Spec) -> tuple[int, ...]:
            return tuple(number(n) if isinstance(n, Symbolic) else n for n in spec.shape)

        def example(given: Any) -> Any:
            return torch.empty(shape_of(given), device="meta") if type(given) is Spec else given

        shapes, flops = list(map(shape_of, self.values)), []
        with no_dispatch_modes():
            for op, args, makes in self.calls:
                if op is None or not makes:
                    flops.append(float(sum(math.prod(shapes[value]) for value in makes)))
                else:
                    given, result = list(map(example, args)), example(self.values[makes[0]])
                    flops.append(op.flops(given, tensors_in(given), [result]))
        sizes = [math.prod(s) * v.dtype.itemsize for s, v in zip(shapes, self.values, strict=True)]
        return Sizes(shapes, sizes, flops)


class Joint:
    def __init__(
        self,
        module: fx.GraphModule,
        forward_outputs: int,
        changing: set[fx.Node],
        is_one_layer: bool,
    ) -> None:
        """Nothing is replayed that reads one of the ``changing`` inputs."""
        self._graph = graph = module.graph
        self.shapes, self.flow = Shapes(), Dataflow([], [], set(), set(), set())
        results = [*graph.output_node().args[0]]  # type: ignore[misc]
        outputs, self._gradients = (
            [node for node in part if isinstance(node, fx.Node)]
            for part in (results[:forward_outputs], results[forward_outputs:])
        )
        self._forward = _reached(outputs, lambda _: True)
        self._backward: set[fx.Node] = set()
        self._values: dict[fx.Node, tuple[int, ...]] = {}
        self._numbers: dict[fx.Node, int] = {}
        self._layers = dict.fromkeys(self._forward, 0) if is_one_layer else self._find_layers()
        self._fuses = partitioner.fusion_test()
        self._overwritten = changing
        # Torch saves a generator's state in the wrong place if it saves objects too.
        inputs = graph.find_nodes(op="placeholder")
        self._may_draw = all(
            partitioner.is_symbolic(n) or tensors_in(n.meta.get("val")) for n in inputs
        )
        # The layers that the model checkpoints.
        self.checkpointed: set[int] = set()
        for node in graph.nodes:
            if node.op != "output":
                self._read(node)
        self.flow.outputs.update(self._values_of(outputs))
        self.flow.gradients.update(self._values_of(self._gradients))
        self.key = hash((tuple(self.flow.nodes), tuple(self.shapes.values)))

    def _find_layers(self) -> dict[fx.Node, int]:
        """A node that a pass of the compiler's has made takes the layer of those around it."""
        found: dict[fx.Node, int] = {}
        unmarked: list[fx.Node] = []
        before = None
        for node in filter(self._forward.__contains__, self._graph.nodes):
            if (layer := partitioner.layer_of(node)) is None:
                unmarked.append(node)
            else:
                found.update(dict.fromkeys([*unmarked, node] if layer == before else [node], layer))
                unmarked, before = [], layer
        return found

    def _values_of(self, nodes: Iterable[fx.Node]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(value for node in nodes for value in self._values[node]))

    def _new_values(self, result: Any, producer: int) -> tuple[int, ...]:
        first, tensors = len(self.shapes.values), tensors_in(result)
        self.shapes.values += map(_spec, tensors)
        self.flow.producers += [producer] * len(tensors)
        return tuple(range(first, first + len(tensors)))

    def _read(self, node: fx.Node) -> None:
        sources, result, flow = node.all_input_nodes, node.meta.get("val"), self.flow
        if partitioner.is_for_backward(node) or not self._backward.isdisjoint(sources):
            self._backward.add(node)
        if node.op != "call_function":
            self._values[node] = self._new_values(result, -1)
            flow.tangents.update(self._values[node] * (node in self._backward))
        elif not tensors_in(result):
            self._values[node] = ()
        elif _is_result(node):
            earlier = tensors_in(sources[0].meta["val"][: node.args[1]])  # type: ignore[misc]
            self._values[node] = self._values[sources[0]][len(earlier) :][: len(tensors_in(result))]
        elif _is_view(node):
            self._values[node] = self._values[sources[0]]
            if sources[0] in self._overwritten:
                self._overwritten.add(node)
        else:
            self._read_call(node)

    def _read_call(self, node: fx.Node) -> None:
        flow, op = self.flow, _operator(node)
        reads, can_replay = self._values_of(node.all_input_nodes), self._can_replay(node, op)
        layer = self._layers.get(node, OUTSIDE)
        if node in self._forward:
            phase = Phase.FORWARD
            if node.meta.get("recompute") in _RECOMPUTED:
                self.checkpointed.add(layer)
        elif node in self._backward:
            phase = Phase.BACKWARD
        else:
            phase, producers = Phase.EITHER, (flow.producers[value] for value in reads)
            layer = max((flow.nodes[i].layer for i in producers if i >= 0), default=OUTSIDE)
        self._numbers[node] = len(flow.nodes)
        makes = self._values[node] = self._new_values(node.meta["val"], len(flow.nodes))
        name, kind = ("", Kind.ELEMENTWISE) if op is None else (op.name, op.kind)
        fuses, draws = self._fuses(node), op is not None and op.draws(node.args)
        flow.nodes.append(Node(name, kind, phase, layer, reads, makes, fuses, can_replay, draws))
        if op is not None and op.base and (op.multiplies or op.base == "convolution_backward"):
            self.shapes.calls.append((op, map_aggregate(node.args, _described), makes))
        else:
            self.shapes.calls.append((None, (), makes))

    def _can_replay(self, node: fx.Node, op: Operator | None) -> bool:
        if op is None or node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
            return False
        if not self._overwritten.isdisjoint(node.all_input_nodes) or partitioner.needs_data(node):
            return False
        if op.draws(node.args) and not self._may_draw:
            return False
        if op.func.namespace == "prims":  # Inductor's draws are functions of a seed, which is kept.
            return not (op.random or op.written_arguments)
        return (not op.pin or op.name in _FUNCTIONAL) and not op.written_arguments

    def _behind_backward(self, runs: Callable[[fx.Node], bool]) -> set[fx.Node]:
        return _reached(
            [*self._backward, *self._gradients], lambda n: n in self._backward or runs(n)
        )

    def choice_of(self, saved: Iterable[fx.Node]) -> frozenset[int]:
        """The nodes that backward runs again if these are saved."""
        stops = set(saved)
        run = self._behind_backward(lambda node: node not in stops) - stops - self._backward
        return frozenset(self._numbers[node] for node in run if node in self._numbers)

    def saved_by(
        self, choice: Container[int], known: Container[fx.Node]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The tensors and the sizes. Of other objects, only those that are ``known`` are saved."""

        def runs(node: fx.Node) -> bool:
            if node in self._numbers or _is_result(node):
                call = node if node in self._numbers else node.all_input_nodes[0]
                return self._numbers[call] in choice if call in self._numbers else runs(call)
            is_size = isinstance(node.meta.get("val"), torch.SymInt)
            is_object = node in known and not self._values[node]
            return node.op != "placeholder" and not (is_size or is_object)

        needed = self._behind_backward(runs) - self._backward
        saved = [node for node in self._graph.nodes if node in needed and not runs(node)]
        sizes = [node for node in saved if partitioner.is_symbolic(node)]
        others = (node for node in saved if node not in sizes)
        return [node for node in others if self._values[node] or node in known], sizes

    def tag_draws(self, choice: Container[int]) -> bool:
        """Tell the compiler which draws are made again, so that it keeps the generator's state for
        those. Returns whether there are any."""
        found = False
        for node, number in self._numbers.items():
            if (op := _operator(node)) is not None and op.random:
                is_drawn_again = number in choice and node in self._forward and op.draws(node.args)
                node.meta["recompute"] = _RECOMPUTED[0] if is_drawn_again else None
                found |= is_drawn_again
        return found


def _reached(start: Iterable[fx.Node], passes: Callable[[fx.Node], bool]) -> set[fx.Node]:
    found, stack = set(), list(start)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.all_input_nodes if passes(node) else ()
    return found


def _operator(node: fx.Node) -> Operator | None:
    return operator(node.target) if partitioner.is_overload(node.target) else None


def _is_view(node: fx.Node) -> bool:
    if node.target is builtin.getitem:
        return _is_view(node.all_input_nodes[0])
    op = _operator(node)
    return op is not None and op.only_views


def _is_result(node: fx.Node) -> bool:
    """Whether it picks one of a call's several results."""
    return node.target is builtin.getitem and not _is_view(node) and type(node.args[1]) is int


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(map(size_of, tensor.shape)), tensor.dtype)


def _described(argument: Any) -> Any:
    value = argument.meta.get("val") if isinstance(argument, fx.Node) else argument
    return _spec(value) if isinstance(value, Tensor) else value
