"""Run the loss head of a forward that has no backward, where plain logits would not fit.

No plan covers such a forward, so each projection goes by the room that there is when it is called.
Invariant: its logits stay deferred after the forward, for a loss outside the model, and a later
read gives the forward's values or raises.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.fsdp import GATHERED
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import kernels_only, under_fake_tensors
from recomp_plugin.devices import Device
from recomp_plugin.loss_head.projection import Projection
from recomp_plugin.loss_head.rows import Node
from recomp_plugin.loss_head.watch import LossWatch, bytes_of_blocks
from recomp_plugin.planning.placement import WHOLE, LossHead
from recomp_plugin.planning.trace import Origin, Trace
from recomp_plugin.tape.storage import private_copy
from recomp_plugin.tape.tape import Tape

# The bytes that a plain loss is taken to hold for each logit: four copies in single precision, as
# for an entropy; and eight, as for distillation, until a training step has shown the loss.
_FOR_A_LOGIT, _FOR_A_LOGIT_UNSEEN = 16, 32


class PlainHead:
    """A bound on what logits and their loss take in a plain forward."""

    def __init__(self, trace: Trace | None) -> None:
        self.trace = trace
        self._for_a_logit = _FOR_A_LOGIT_UNSEEN if trace is None else _FOR_A_LOGIT
        self._for_a_row = 0 if trace is None else _forward_peak(trace) // max(1, trace.logit_rows)

    def bytes_for(self, rows: int, columns: int) -> int:
        return rows * max(self._for_a_logit * columns, self._for_a_row)


def _forward_peak(trace: Trace) -> int:
    own = (b for b in trace.buffers if b.origin is Origin.LOSS and b.loss_heads >= WHOLE)
    made = [buffer for buffer in own if buffer.born < trace.backward_start]
    return max((sum(b.size for b in made if b.born <= a.born < b.died) for a in made), default=0)


class EvaluationHead(LossWatch):
    def __init__(
        self, device: Device, plain: PlainHead, room: Callable[[], float], exact: bool
    ) -> None:
        super().__init__(LossHead.RESIDENT)
        self._device, self._plain, self._room, self._exact = device, plain, room, exact
        self.defers, self.room = True, None if exact else room
        self._has_trained_weight = False

    def leave_layer(self) -> None:
        """Another model's head may be watching already, as a student's does for its teacher."""
        if current.projection is None:
            super().leave_layer()

    def _takes(self, rows: int, columns: int) -> bool:
        if self._trains or under_fake_tensors():
            return False
        # A loss that mixed deferred logits with ordinary ones would have to make them.
        others = () if self.head is None else self.head.projections
        is_paired = any(other.columns == columns for other in others)
        return is_paired or self._plain.bytes_for(rows, columns) > self._room()

    def _defer(self, given: list[Tensor], func: Any, factors: Any) -> Projection | None:
        *bias, hidden, weight = factors
        if hidden.device != self._device.torch_device:
            return None
        if self.tape is None:
            self.tape = Tape(self._device)
            self.tape.begin_forward()
            self.tape.end_forward()
        self._has_trained_weight |= any(tensor.requires_grad for tensor in given[1:])
        # With no graph to save it, its owner is free to overwrite the input.
        return super()._defer(given, func, (*bias, private_copy(hidden), weight))

    def end_forward(self) -> None:
        """From now on nothing sees the weights being written."""
        self.enter_layer()
        tape, self.tape = self.tape, None
        if tape is None:
            return
        try:
            for projection in self._remakeable():
                storages = [factor.untyped_storage() for factor in projection.factors]
                is_sharded = any(id(storage) in GATHERED for storage in storages)
                if is_sharded or (projection.data is None and self._can_copy(projection)):
                    with suppress(torch.OutOfMemoryError):
                        projection.outlive()
                for storage in storages:
                    tape.note_escape(storage)
        finally:
            tape.anchors.clear()
            tape.close()

    def make_way(self) -> None:
        """Logits that are still held give up their memory, and are made again if they are read."""
        self.end_forward()
        if (head := self.head) is None:
            return
        with kernels_only(), suppress(torch.OutOfMemoryError):
            # A small piece would keep all that it is made from.
            for cell in list(head.cells):
                if isinstance(node := cell.content, Node) and self._is_piece(node):
                    cell.hand_over()
            cell = node = None
            for projection in self._remakeable():
                if _factor_bytes(projection) < projection.nbytes:
                    projection.make_way()
                if self._exact or self._has_trained_weight or self._can_copy(projection):
                    projection.outlive()
            head.make_room(math.inf)
        head.room = None

    def _remakeable(self) -> list[Projection]:
        projections = () if self.head is None else self.head.projections
        return [projection for projection in projections if projection.can_be_remade()]

    def _is_piece(self, node: Node) -> bool:
        sources = [source for source in node.sources if isinstance(source, Projection)]
        can_be_made = all(s.data is not None or s.can_be_remade() for s in sources)
        whole = max((source.nbytes for source in sources), default=0)
        return can_be_made and node.rows * node.row_bytes < min(whole / 2, self._room() / 2)

    def _can_copy(self, projection: Projection) -> bool:
        loss = bytes_of_blocks(self._device, projection.rows, projection.columns)
        return min(_factor_bytes(projection), projection.nbytes) + loss <= self._room()


def _factor_bytes(projection: Projection) -> int:
    return sum(factor.nbytes for factor in projection.factors)
