"""Trace a backward pass one autograd node at a time.

The tracer's mode is on inside nodes only. The engine's own work and the user's hooks then run
exactly as they do in a planned step.
"""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from recomp_plugin._torch.autograd import BackwardPass, next_node_number, number_of
from recomp_plugin._torch.modes import Mode
from recomp_plugin._torch.tensors import Deferred, count_holders, local, tensors_in
from recomp_plugin.devices.meter import Meter
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.trace import NEVER, Origin, Save
from recomp_plugin.tape.storage import storage_of
from recomp_plugin.tracing.ledger import Ledger

# Under a dispatch mode these take another formula, which rounds differently. They run unwatched,
# and are taken to need as much workspace as they return.
_MODE_SENSITIVE = re.compile(
    r"(Prod|Cumprod|Cummax|Cummin|Trace|MaskedSelect|Linalg(?!VectorNorm)\w*|Ormqr)Backward\d"
    r"|(MaskedFill|IndexFill|Max|Min)Backward1|(Median|Nanmedian)Backward0"
)


def _is_mode_sensitive(node: Any) -> bool:
    return bool(_MODE_SENSITIVE.fullmatch(node.name()))


def _note_arrival(meter: Meter, node: Any, gradients: Any) -> None:
    """A leaf's first gradient becomes its buffer, which is no activation."""
    if gradients[0] is not None and node.variable.grad is None:
        meter.beside += _bytes(gradients[0])


class GraphWatch(Protocol):
    """See ``compiled/run.py``."""

    def enter_node(self) -> None: ...

    def exit_node(self) -> None: ...


class NodeWatch:
    def __init__(
        self, mode: Mode, ledger: Ledger, meter: Meter | None, read: Callable[[], int]
    ) -> None:
        """``read`` enters a reading of ``meter`` in the trace."""
        self.active = False
        # Sequence numbers of the nodes that traced code made, and when such code last ended.
        self.traced: list[range] = []
        self.gap_start = 0.0
        # The same for each call of a compiled graph, whose nodes run unwatched.
        self.graphs: list[tuple[range, GraphWatch]] = []
        self._graph: GraphWatch | None = None
        # Bytes that untraced code, such as a loss outside the model, turned out to have saved.
        self.found_late = 0
        self._mode, self._read = mode, read
        self._ledger = ledger
        self._meter = meter if meter is not None and not meter.is_blind else None
        self._first_node = next_node_number()
        # Whether untraced code made the running node; and whether before the step began.
        self._outside = self._is_older = False
        # Such a node may rebuild what it saved, as another attached model's does. The level when
        # it began or last ran an operator; and the bytes rebuilt that no operator has read yet.
        self._level = 0
        self._rebuilt = 0
        # What this step's own layers have handed to a backward that builds a graph.
        self.unpacked: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # The saves that the running node has read for the last time, each with its storage and how
        # many hold that beside the node.
        self.in_use: list[tuple[Save, weakref.ref[UntypedStorage], int]] = []
        self._arrived: set[tuple[Any, int]] = set()
        self._sums: dict[tuple[Any, int], int] = {}

    @contextmanager
    def watching(self, backward: BackwardPass) -> Iterator[None]:
        hooks = []
        for node in backward.nodes():
            if hasattr(node, "variable"):
                hooks.append(node.register_hook(partial(self._accumulated, node)))
                if self._meter is not None:
                    hooks.append(node.register_prehook(partial(_note_arrival, self._meter, node)))
            else:
                hooks.append(node.register_prehook(partial(self._enter, node)))
                hooks.append(node.register_hook(partial(self._exit, node)))
        self.active = True
        try:
            yield
        finally:
            self.active = False
            self._arrived.clear()
            self._sums.clear()
            for hook in hooks:
                hook.remove()

    def is_of_this_step(self, node: Any) -> bool:
        return self._first_node <= number_of(node) < next_node_number()

    def note_level(self) -> None:
        if self.active and self._outside and self._meter is not None:
            self._level = self._read()

    def note_uses(self) -> None:
        """Call before an operator: the node may have done with what it read."""
        for save, reference, others in self.in_use:
            if (storage := reference()) is None or count_holders(storage) <= others:
                save.used = min(save.used, self._ledger.time + 0.5)

    def note_inputs(self, tensors: list[Tensor]) -> None:
        """Enter what a node that untraced code made turns out to have saved."""
        ledger = self._ledger
        if self._outside and self._meter is not None:
            growth = self._read() - self._level
            self._rebuilt += max(0, growth)
        for tensor in tensors if self._outside else ():
            if ledger.find(tensor) is None and not (
                self.unpacked and storage_of(tensor) in self.unpacked
            ):
                origin = Origin.INPUT if self._is_older else Origin.STEP
                entry = ledger.entry(tensor, origin, NEVER if self._is_older else self.gap_start)
                if entry is None or entry.buffer.origin is not origin:
                    continue
                buffer = entry.buffer
                if 0 < buffer.size <= self._rebuilt:
                    self._rebuilt -= buffer.size
                    buffer.origin, buffer.born = Origin.STEP, ledger.before_next
                elif not self._is_older:
                    self.found_late += buffer.size

    def _enter(self, node: Any, gradients: Any) -> None:
        ledger, name = self._ledger, node.name()
        self._receive(node, gradients)
        self._outside = not any(number_of(node) in stretch for stretch in self.traced)
        self._is_older = number_of(node) < self._first_node
        self.note_level()
        if self._outside and name.startswith("NllLoss"):
            ledger.trace.loss_out_of_reach = True
        # A loss head that can run in several ways says what each would take.
        for ways, (size, shape) in getattr(node, "loss_head_workspace", {}).items():
            time = ledger.tick()
            index = ledger.allocate(size, Origin.LOSS, time, time + 0.25, shape)
            ledger.trace.buffers[index].loss_heads = ways
            ledger.trace.loss_heads |= {LossHead.BLOCKS}
        self._graph = next((own for made, own in self.graphs if number_of(node) in made), None)
        if self._graph is not None:
            self._graph.enter_node()
        elif not _is_mode_sensitive(node):
            self._mode.start()

    def _receive(self, node: Any, gradients: Any) -> None:
        """Enter gradients that the engine made: sums of several, or a hook's results."""
        ledger = self._ledger
        for slot, gradient in enumerate(gradients):
            total = self._sums.pop((node, slot), None)
            is_made = gradient is not None and not isinstance(gradient, Deferred)
            if is_made and ledger.find(local(gradient)) is None:
                if total is not None:
                    ledger.trace.buffers[total].died = NEVER
                ledger.gradient(local(gradient), ledger.time, total)
            elif total is not None:  # It was added in place after all.
                ledger.trace.buffers[total].size = 0

    def _exit(self, node: Any, gradients: Any, _: Any) -> None:
        ledger = self._ledger
        self.in_use.clear()
        if self._graph is not None:
            self._graph.exit_node()
        if not self._mode.stop():
            time = ledger.tick()
            for gradient in (t for t in tensors_in(gradients) if not isinstance(t, Deferred)):
                ledger.gradient(local(gradient), time)
                if self._graph is None:
                    ledger.allocate(_bytes(gradient), Origin.STEP, time, time + 0.25)
        for edge, gradient in zip(node.next_functions, gradients, strict=False):
            if gradient is None or edge in self._sums:
                continue
            if edge in self._arrived:
                # The engine adds the two next, perhaps into a third, and any others to that sum.
                time, shape = ledger.tick(), () if gradient.is_nested else tuple(gradient.shape)
                total = ledger.allocate(_bytes(gradient), Origin.STEP, time, time + 0.25, shape)
                self._sums[edge] = total
            self._arrived.add(edge)

    def _accumulated(self, node: Any, _: Any, gradients: Any) -> None:
        ledger = self._ledger
        self._receive(node, gradients)
        gradient = node.variable.grad
        if gradient is not None:
            time = ledger.tick()
            ledger.trace.gradients.append((time, _bytes(gradient)))
            entry = ledger.find(local(gradient))
            if entry is not None:  # The tensor became the gradient buffer, which is static.
                entry.buffer.died = time


def _bytes(tensor: Tensor) -> int:
    shard = local(tensor)
    if shard.is_nested or shard.is_sparse:
        return 0
    return math.prod(shard.shape) * int(shard.itemsize)
