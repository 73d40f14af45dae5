"""Matrices that are not in memory, and whose rows are worked out when they are asked for.

A node is immutable. It calls the operator that plain training calls, on a range of rows.
Invariant: a row comes out with the same bits whatever range it is asked for in.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recomp_plugin._torch.tensors import tree_map_only, version_of
from recomp_plugin.errors import RebuildError

_BLOCKS, _MOST_ROWS = 32, 1024
# Keeps every block at the alignment that its rows have in the whole, for any vocabulary.
_ROW_MULTIPLE, _ALIGNMENT = 16, 32
# A trial's blocks start at these rows, and have at least so many.
_TRIAL_STARTS, _TRIAL_ROWS = (1, 2), 3
# Each run of a view costs operator calls of its own.
_MOST_RUNS = 1024


def block_rows(rows: int, least: int = 0, multiple: int = _ROW_MULTIPLE) -> int:
    size = -(-rows // (_BLOCKS * multiple)) * multiple
    return max(least, min(size, _MOST_ROWS))


def blocks(rows: int, least: int = 0, multiple: int = _ROW_MULTIPLE) -> list[tuple[int, int]]:
    """The last takes in a remainder of so few rows that a kernel might treat it in another way."""
    fewest, step = max(least, multiple), block_rows(rows, least, multiple)
    return list(pairwise([*range(0, max(1, rows - fewest + 1), step), rows]))


class Node:
    """A matrix whose rows follow one another in memory, if it is in memory."""

    def __init__(
        self, rows: int, columns: int, dtype: torch.dtype, inputs: Sequence[Node] = ()
    ) -> None:
        self.rows, self.columns, self.dtype = rows, columns, dtype
        self.row_bytes = columns * dtype.itemsize
        self.depth: int = 1 + max((node.depth for node in inputs), default=0)
        # The nodes with no inputs that it is made from.
        self._sources: list[Node] = list({s: None for node in inputs for s in node.sources})
        # For a node with no inputs: whether a loss has taken it in blocks.
        self.has_loss = False
        # And whether it is logits that need no gradient.
        self.is_constant = False
        self.readers: weakref.WeakSet[Node] = weakref.WeakSet()
        for node in inputs:
            node.readers.add(self)

    @property
    def sources(self) -> list[Node]:
        return self._sources or [self]

    @property
    def leads_to_loss(self) -> bool:
        return any(source.has_loss for source in self.sources)

    def held_bytes(self) -> int:
        return 0

    def needs(self, start: int, stop: int) -> list[Rows]:
        return []

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Any:
        """``parts`` are the rows that ``needs`` listed."""
        raise NotImplementedError

    def write(self, start: int, stop: int, parts: Iterator[Tensor], target: Tensor) -> None:
        target.copy_(self.compute(start, stop, parts))

    def takes(self, start: int, stop: int, is_resident: bool) -> tuple[int, int]:
        """The bytes that ``compute`` allocates: for its result, and for a moment."""
        raise NotImplementedError


class Rows(NamedTuple):
    node: Node
    start: int
    stop: int


class Runs(NamedTuple):
    """Where a view's rows lie in a matrix: runs of equal length, and a range of columns."""

    starts: list[int]
    length: int
    columns: slice

    @staticmethod
    def of(view: Tensor, width: int) -> Runs | None:
        """None if the view's last dimension is not within a row, or its rows are scattered."""
        if not view.dim() or not view.numel() or view.stride(-1) != 1:
            return None
        row, column = divmod(int(view.storage_offset()), width)
        axes = [axis for axis in zip(view.shape[:-1], view.stride(), strict=False) if axis[0] > 1]
        if column + view.shape[-1] > width or any(step % width for _, step in axes):
            return None
        length = 1
        while axes and axes[-1][1] == length * width:
            length *= axes.pop()[0]
        if view.numel() > _MOST_RUNS * length * view.shape[-1]:
            return None
        starts = np.array([row])
        for size, step in axes:
            starts = np.add.outer(starts, np.arange(size) * (step // width)).ravel()
        return Runs(starts.tolist(), length, slice(column, column + view.shape[-1]))

    @property
    def are_rising(self) -> bool:
        """Whether each row comes after the one before, so that none comes twice."""
        return all(low + self.length <= high for low, high in pairwise(self.starts))


class View(NamedTuple):
    """Some rows and columns of a node, as an operand."""

    node: Node
    runs: Runs

    @staticmethod
    def whole(node: Node) -> View:
        return View(node, Runs([0], node.rows, slice(0, node.columns)))

    @property
    def rows(self) -> int:
        return len(self.runs.starts) * self.runs.length

    @property
    def columns(self) -> int:
        return int(self.runs.columns.stop - self.runs.columns.start)

    @property
    def row_bytes(self) -> int:
        return self.columns * self.node.dtype.itemsize

    def needs(self, start: int, stop: int) -> list[Rows]:
        starts, length, _ = self.runs
        found = []
        for run in range(start // length, -(-stop // length)):
            low, high = max(start, run * length), min(stop, (run + 1) * length)
            shift = starts[run] - run * length
            found.append(Rows(self.node, low + shift, high + shift))
        return found

    def read(self, start: int, stop: int, parts: Iterator[Tensor]) -> Tensor:
        pieces = [next(parts)[:, self.runs.columns] for _ in self.needs(start, stop)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    @property
    def misalignment(self) -> int:
        """Of its first row in plain training, whose kernels copy a view that has gaps."""
        is_dense = len(self.runs.starts) == 1 and self.row_bytes == self.node.row_bytes
        return is_dense * self.runs.starts[0] * self.row_bytes % _ALIGNMENT


class PerRow(NamedTuple):
    """An ordinary tensor with an entry for each row, as an operand."""

    tensor: Tensor

    @property
    def row_bytes(self) -> int:
        return self.tensor.nbytes // len(self.tensor)

    @property
    def misalignment(self) -> int:
        return _misalignment(self.tensor)


class Map(Node):
    """An operator that takes each row by itself.

    On a GPU, the order in which a row is added up depends on its address, and that of a temporary's
    row on how many rows come before it. So with ``sums_by_address``, a block is given as many
    rows of zeros in front as put its own rows where they lie in the whole.
    """

    def __init__(
        self,
        like: Tensor,
        rows: int,
        call: Callable[..., Any],
        operands: Sequence[Any],
        scratch_bytes: int,
        sums_by_address: bool = False,
    ) -> None:
        """``like`` has the result's size and type, and ``scratch_bytes`` is for all rows."""
        self._views = [operand for operand in operands if isinstance(operand, View)]
        super().__init__(rows, like.numel() // rows, like.dtype, [v.node for v in self._views])
        self._call, self._operands = call, operands
        self._scratch_bytes = -(-scratch_bytes // rows)
        self._padded = [o for o in operands if sums_by_address and isinstance(o, View | PerRow)]
        sizes = [operand.row_bytes for operand in self._padded]
        # After so many rows, all of them are aligned as their first is.
        self._period = _ALIGNMENT // math.gcd(_ALIGNMENT, *sizes)
        # If it is set, this takes a target and then the operands, and spares a copy.
        self.call_into: Callable[..., Any] | None = None
        # All of its rows, if they are held; and its entry in a trace, for the ways that hold them.
        self.held: Tensor | None = None
        self.note: object = None

    def needs(self, start: int, stop: int) -> list[Rows]:
        if self.held is not None:
            return []
        return [rows for view in self._views for rows in view.needs(start, stop)]

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Any:
        if self.held is not None:
            return self.held[start:stop]
        return self._apply(start, self._blocks(start, stop, parts))

    def write(self, start: int, stop: int, parts: Iterator[Tensor], target: Tensor) -> None:
        if self.call_into is None or self.held is not None or start % self._period:
            super().write(start, stop, parts, target)
        else:
            self.call_into(target, *self._aligned(0, self._blocks(start, stop, parts)))

    def trials(self, least_rows: int = 0) -> Iterator[tuple[Any, Any]]:
        """Its first few rows as a whole tensor gives them, beside the same in blocks."""
        stop = min(self.rows, max(least_rows, _TRIAL_ROWS) + max(_TRIAL_STARTS))
        parts = (_run(_program(rows)) for rows in self.needs(0, stop))
        blocks = self._blocks(0, stop, parts)
        whole = self._apply(0, blocks)
        for start in (start for start in _TRIAL_STARTS if stop - start >= max(1, least_rows)):
            pairs = zip(self._operands, blocks, strict=True)
            given = [block[start:] if isinstance(o, View | PerRow) else block for o, block in pairs]
            yield _from_row(start, whole), self._apply(start, given)

    def _blocks(self, start: int, stop: int, parts: Iterator[Tensor]) -> list[Any]:
        blocks = []
        for operand in self._operands:
            if isinstance(operand, View):
                operand = operand.read(start, stop, parts)
            elif isinstance(operand, PerRow):
                operand = operand.tensor[start:stop]
            blocks.append(operand)
        return blocks

    def _apply(self, start: int, blocks: list[Any]) -> Any:
        lead = start % self._period
        result = self._call(*self._aligned(lead, blocks))
        return _from_row(lead, result) if lead else result

    def _aligned(self, lead: int, blocks: list[Any]) -> list[Any]:
        if not self._padded:
            return blocks
        return [
            _after_zeros(block, lead, o.misalignment) if isinstance(o, View | PerRow) else block
            for o, block in zip(self._operands, blocks, strict=True)
        ]

    def takes(self, start: int, stop: int, is_resident: bool) -> tuple[int, int]:
        lead = start % self._period
        # With rows in front, the result cannot be written in its place.
        scratch = self._scratch_bytes + self.row_bytes * bool(lead and self.call_into)
        for view in self._views:
            scratch += view.row_bytes * (len(view.needs(start, stop)) > 1)
        for operand in self._padded:
            is_shifted = isinstance(operand, View) and bool(
                operand.needs(start, stop)[0].start * operand.node.row_bytes % _ALIGNMENT
            )
            scratch += operand.row_bytes * bool(lead or is_shifted or operand.misalignment)
        return (lead + stop - start) * self.row_bytes, (lead + stop - start) * scratch


def _from_row(start: int, result: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[start:], result)


def _misalignment(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize % _ALIGNMENT


def _after_zeros(block: Tensor, rows: int, misalignment: int) -> Tensor:
    """``block`` behind so many rows of zeros, the first of which has this misalignment."""
    if not rows and _misalignment(block) == misalignment:
        return block
    gap, width = misalignment // block.itemsize, block.shape[1]
    padded = block.new_empty(gap + rows * width + block.numel())[gap:].view(-1, width)
    padded[:rows], padded[rows:] = 0, block
    return padded


class Stored(Node):
    """A matrix that has been made."""

    def __init__(self, data: Tensor, note: object) -> None:
        """``note`` is its entry in a trace."""
        super().__init__(len(data), data.shape[1], data.dtype)
        self.data, self.note = data, note

    def held_bytes(self) -> int:
        return self.data.nbytes

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Tensor:
        return self.data[start:stop]

    def takes(self, start: int, stop: int, is_resident: bool) -> tuple[int, int]:
        return 0, 0


class Given(Stored):
    """An ordinary tensor that nobody can change, as an operand."""

    def __init__(self, data: Tensor, owner: object = None) -> None:
        """A trace knows the memory by ``owner``, which must therefore live as long."""
        super().__init__(data, owner)
        self.is_constant = True

    def held_bytes(self) -> int:
        return 0


class Lent(Given):
    """An operand that has not been copied. Its owner may change it once backward is over."""

    def __init__(self, data: Tensor, owner: Tensor) -> None:
        super().__init__(data, owner)
        self._owner, self._version = owner, version_of(owner)

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Tensor:
        if version_of(self._owner) != self._version:
            raise RebuildError(
                "A product of logits and another tensor is read after that tensor has been changed "
                "in place. Reduce the product before the change, or multiply by a clone."
            )
        return super().compute(start, stop, parts)


class Pass:
    """Works out a node from its first rows to its last, and holds one block at a time."""

    def __init__(self, node: Node, least_rows: int = 0, only_rows: bool = False) -> None:
        """``only_rows`` if no product is taken, so that aligned rows can go a few at a time."""
        self.node = node
        is_aligned = not any(each.columns % _ROW_MULTIPLE for each in (node, *node.sources))
        multiple = _TRIAL_ROWS + 1 if only_rows and is_aligned else _ROW_MULTIPLE
        self._programs = [_program(Rows(node, *b)) for b in blocks(node.rows, least_rows, multiple)]

    def __iter__(self) -> Iterator[tuple[slice, Any]]:
        """The caller lets go of each block before it asks for the next."""
        for program in self._programs:
            last = program[-1][0]
            yield slice(last.start, last.stop), _run(program)

    def into(self, result: Tensor) -> Tensor:
        for program in self._programs:
            _run(program, result)
        return result

    def can_overwrite(self, source: Node) -> bool:
        """Whether no block reads a row of ``source`` that comes before its own."""
        return all(
            rows.node is not source or rows.start >= program[-1][0].start
            for program in self._programs
            for rows, _, _ in program
        )

    def workspace(self, is_resident: bool, is_written: bool) -> int:
        """The most bytes that it holds. ``is_resident`` if the projections are in memory, and
        ``is_written`` if it goes ``into`` a tensor."""
        most = 0
        for program in self._programs:
            held: dict[Rows, int] = {}
            for rows, _, frees in program:
                held[rows], scratch = rows.node.takes(rows.start, rows.stop, is_resident)
                if is_written and rows.node is self.node and getattr(self.node, "call_into", None):
                    held[rows] = 0
                most = max(most, sum(held.values()) + scratch)
                for gone in frees:
                    del held[gone]
        return most


# In order: the rows to work out, the rows that they need, and those that are then let go.
_Program = list[tuple[Rows, list[Rows], list[Rows]]]


def _program(wanted: Rows) -> _Program:
    order: dict[Rows, list[Rows]] = {}
    _visit(wanted, order)
    uses = Counter(rows for needs in order.values() for rows in needs)
    program = []
    for rows, needs in order.items():
        uses.subtract(needs)
        program.append((rows, needs, [each for each in set(needs) if not uses[each]]))
    return program


def _visit(rows: Rows, order: dict[Rows, list[Rows]]) -> None:
    if rows not in order:
        needs = rows.node.needs(rows.start, rows.stop)
        for each in needs:
            _visit(each, order)
        order[rows] = needs


def _run(program: _Program, result: Tensor | None = None) -> Any:
    held: dict[Rows, Any] = {}
    for rows, needs, frees in program[:-1]:
        held[rows] = rows.node.compute(rows.start, rows.stop, map(held.__getitem__, needs))
        for gone in frees:
            del held[gone]
    (node, start, stop), needs, _ = program[-1]
    parts = map(held.__getitem__, needs)
    if result is None:
        return node.compute(start, stop, parts)
    return node.write(start, stop, parts, result[start:stop])
