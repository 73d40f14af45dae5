"""What stands for one of plain training's allocations, under all of its deferred views.

Invariant: a node never changes. So memory that is handed to code which may write it is nobody
else's, and whatever was worked out from the old contents still gives them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.modes import kernels_only
from recomp_plugin.loss_head.head import Head
from recomp_plugin.loss_head.projection import Projection
from recomp_plugin.loss_head.rows import Node, Pass, Stored
from recomp_plugin.planning.placement import BLOCKS, DEFERRED, NEVER_MADE, RESIDENT, WHOLE


class Cell:
    def __init__(
        self, head: Head, node: Node, shape: tuple[int, ...], in_blocks: object = None
    ) -> None:
        """``in_blocks`` is the entry in a trace that it shares under ``LossHead.BLOCKS``."""
        self.head = head
        # A tensor once it is an ordinary one, with nothing deferred.
        self.content: Node | Tensor = node
        # Whether it belongs to a cross-entropy that ``blocked`` could have taken.
        self.is_blockable = head.in_cross_entropy
        # For a projection's gradient, what its backward is about to ask for: see ``gradients``.
        self.answers: dict[str, Any] = {}
        self.spreads = False
        size, hold = node.rows * node.row_bytes, head.notes.hold
        self.notes = hold(size, shape, WHOLE), in_blocks or hold(size, shape, BLOCKS)
        head.cells.add(self)

    @classmethod
    def around(cls, head: Head, content: Node | Tensor, spreads: bool = False) -> Cell:
        """``spreads`` if it is a small gradient, and what is made of it is to be deferred."""
        cell = cls.__new__(cls)
        cell.head, cell.content, cell.answers = head, content, {}
        cell.is_blockable, cell.notes, cell.spreads = False, (None, None), spreads
        return cell

    @classmethod
    def in_place_of(cls, other: Cell, node: Node) -> Cell:
        """One for which plain training would have used the memory of ``other``."""
        cell = cls.around(other.head, node)
        cell.notes = other.notes
        other.head.cells.add(cell)
        return cell

    def read(self) -> Tensor:
        """Its memory, which the caller neither writes nor keeps."""
        node = self.content
        if isinstance(node, Tensor):
            return node
        if isinstance(node, Projection):
            return node.whole()
        if not isinstance(node, Stored):
            shape = node.rows, node.columns
            self.head.make_room(2 * node.rows * node.row_bytes)
            note = self.head.notes.hold(node.rows * node.row_bytes, shape, DEFERRED)
            data = torch.empty(shape, dtype=node.dtype, device=self.head.torch_device)
            has_loss = node.leads_to_loss
            self.content = node = Stored(begin_pass(self.head, node).into(data), note)
            node.has_loss = has_loss
        return node.data

    def hand_over(self) -> Tensor:
        """Its memory, for any use. From now on nothing about it is deferred."""
        data = self.read()
        if isinstance(self.content, Node):
            self.content = data = data.clone() if self.content.readers else data
            self.notes = None, None
            self.head.notes.adopt(data)
        return data

    def nbytes(self) -> int:
        """What it keeps in memory. With this it passes for a storage."""
        if isinstance(self.content, Tensor):
            return self.content.nbytes
        return sum(source.held_bytes() for source in self.content.sources)


def make_constants(head: Head) -> None:
    """A teacher's pass may come before the step's plan, which then turns out to defer nothing."""
    cells: list[Any] = [cell for cell in head.cells if isinstance(cell.content, Node)]
    # The deepest go first, so that nothing still reads the others and they need no copy.
    cells.sort(key=lambda cell: cell.content.depth)
    with kernels_only():
        while cells:
            if all(source.is_constant for source in cells[-1].content.sources):
                cells[-1].hand_over()
            cells.pop()


def begin_pass(
    head: Head, node: Node, least_rows: int = 0, beside: int = 0, is_gradient: bool = False
) -> Pass:
    """``beside`` is the bytes of results that no trace knows of yet."""
    projections = [source for source in node.sources if isinstance(source, Projection)]
    walk = Pass(node, least_rows, only_rows=all(each.is_lent for each in projections))
    if head.room is not None:
        head.make_room(beside + walk.workspace(True, is_written=True))
    for projection in projections:
        projection.prepare()
        projection.note_pass()
    if head.notes.is_tracing:
        head.notes.passing(beside + walk.workspace(True, is_written=True), RESIDENT)
        head.notes.passing(beside + walk.workspace(False, is_written=not is_gradient), NEVER_MADE)
    return walk
