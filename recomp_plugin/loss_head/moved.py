"""Nodes that move rows about and do no arithmetic: slices, masks, and the gradients of both."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recomp_plugin.loss_head.rows import Node, Rows, Runs, View, block_rows


class Placed(Node):
    """Views written over another node, or over zeros as in the gradient of a slice."""

    def __init__(
        self,
        matrix: Tensor,
        device: torch.device,
        parts: Sequence[tuple[View, Runs]] = (),
        under: Node | None = None,
    ) -> None:
        """``matrix`` has its size and type. Each view goes to its runs, which are rising."""
        inputs = [view.node for view, _ in parts] + ([under] if under else [])
        columns = matrix.shape[-1]
        super().__init__(matrix.numel() // columns, columns, matrix.dtype, inputs)
        self._device, self._parts, self._under = device, parts, under
        self.is_zero = not inputs

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[View, int, int, int, slice]]:
        """A view and a range of its rows; then the row and the columns that those go to."""
        for view, (starts, length, columns) in self._parts:
            first = bisect.bisect_right(starts, start - length)
            for run in range(first, bisect.bisect_left(starts, stop)):
                low, high = max(start, starts[run]), min(stop, starts[run] + length)
                shift = run * length - starts[run]
                yield view, low + shift, high + shift, low, columns

    def _uncovered(self, start: int, stop: int) -> list[Rows]:
        if self._under is None:
            return []
        overlaps = self._overlaps(start, stop)
        covered = [(row, row + b - a) for v, a, b, row, _ in overlaps if v.columns == self.columns]
        edges = [start, *(edge for ends in sorted(covered) for edge in ends), stop]
        gaps = zip(edges[::2], edges[1::2], strict=True)
        return [Rows(self._under, low, high) for low, high in gaps if low < high]

    def needs(self, start: int, stop: int) -> list[Rows]:
        overlaps = self._overlaps(start, stop)
        written = [rows for view, low, high, *_ in overlaps for rows in view.needs(low, high)]
        return self._uncovered(start, stop) + written

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Tensor:
        result = torch.zeros(stop - start, self.columns, dtype=self.dtype, device=self._device)
        for _, low, high in self._uncovered(start, stop):
            result[low - start : high - start] = next(parts)
        for view, low, high, row, columns in self._overlaps(start, stop):
            result[row - start : row - start + high - low, columns] = view.read(low, high, parts)
        return result

    def takes(self, start: int, stop: int, is_resident: bool) -> tuple[int, int]:
        return (stop - start) * self.row_bytes, 0


class Selection:
    """The rising numbers of some rows, on the device and on the host."""

    def __init__(self, numbers: Tensor, on_host: NDArray[np.int64]) -> None:
        self.numbers, self.on_host = numbers, on_host


class Selected(Node):
    """The rows that a mask selects."""

    def __init__(self, view: View, selection: Selection) -> None:
        super().__init__(len(selection.on_host), view.columns, view.node.dtype, [view.node])
        self._view, self._selection = view, selection

    def _spans(self, start: int, stop: int) -> list[tuple[int, int, int, int]]:
        """Ranges of its own rows, each with the range of the view's that they lie in.

        Every range costs operator calls of its own, so short gaps are worked out too, up to
        about a block of the view in all.
        """
        numbers = self._selection.on_host[start:stop]
        gaps = np.diff(numbers) - 1
        order = np.argsort(gaps, kind="stable")
        spare = max(0, 5 * block_rows(self._view.rows) // 4 - len(numbers))
        cuts = np.sort(order[np.cumsum(gaps[order]) > spare]) + 1
        ranges = pairwise([0, *cuts.tolist(), len(numbers)])
        return [(start + a, start + b, int(numbers[a]), int(numbers[b - 1]) + 1) for a, b in ranges]

    def needs(self, start: int, stop: int) -> list[Rows]:
        spans = self._spans(start, stop)
        return [rows for *_, low, high in spans for rows in self._view.needs(low, high)]

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Tensor:
        numbers = self._selection.numbers
        result = numbers.new_empty((stop - start, self.columns), dtype=self.dtype)
        for first, last, low, high in self._spans(start, stop):
            block, target = self._view.read(low, high, parts), result[first - start : last - start]
            if len(block) == len(target):
                target.copy_(block)
            else:
                torch.index_select(block, 0, numbers[first:last] - low, out=target)
        return result

    def takes(self, start: int, stop: int, is_resident: bool) -> tuple[int, int]:
        spans = self._spans(start, stop)
        joined = [high - low for *_, low, high in spans if len(self._view.needs(low, high)) > 1]
        return (stop - start) * self.row_bytes, max(joined, default=0) * self.row_bytes


class Unselected(Node):
    """The gradient of ``Selected``: zeros, with a view's rows where they were taken from."""

    def __init__(self, view: View, selection: Selection, rows: int, adds: bool) -> None:
        """With ``adds`` they are added to the zeros, which takes the sign off a zero."""
        super().__init__(rows, view.columns, view.node.dtype, [view.node])
        self._view, self._selection, self._adds = view, selection, adds

    def _range(self, start: int, stop: int) -> list[int]:
        found: list[int] = np.searchsorted(self._selection.on_host, (start, stop)).tolist()
        return found

    def needs(self, start: int, stop: int) -> list[Rows]:
        low, high = self._range(start, stop)
        return self._view.needs(low, high) if low < high else []

    def compute(self, start: int, stop: int, parts: Iterator[Tensor]) -> Tensor:
        numbers, (low, high) = self._selection.numbers, self._range(start, stop)
        result = numbers.new_zeros((stop - start, self.columns), dtype=self.dtype)
        if low < high:
            result[numbers[low:high] - start] = self._view.read(low, high, parts)
        return result.add_(0) if self._adds else result

    def takes(self, start: int, stop: int, is_resident: bool) -> tuple[int, int]:
        size = (stop - start) * self.row_bytes
        return size, size * (len(self.needs(start, stop)) > 1)
