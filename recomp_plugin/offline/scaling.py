"""The largest batch and the longest sequence that fit, from a few traces.

Each size in a step is linear in the batch and quadratic in the sequence, so two or three traces
give all the others.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recomp_plugin._torch.tensors import tensors_in, tree_map_only
from recomp_plugin.config import Options
from recomp_plugin.loss_head.rows import block_rows
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.trace import Costs, Floats, Origin, Trace
from recomp_plugin.policies import POLICIES
from recomp_plugin.report.forecast import Footprint, LargestBatch

_MOST, _COARSE_STEPS = 1 << 24, 16
# Sizes are rounded to an allocator's blocks, which would pass for a curve.
_ROUNDING = 1024


def length_of(inputs: Any) -> int | None:
    """Of the first input that looks like tokens."""
    tokens = (t for t in tensors_in(inputs) if t.dim() == 2 and not t.is_floating_point())
    return next((tensor.shape[1] for tensor in tokens), None)


def resized(inputs: Any, dim: int, old: int, new: int) -> Any:
    def resize(tensor: Tensor) -> Tensor:
        if tensor.dim() <= dim or tensor.shape[dim] != old:
            return tensor
        is_large = tensor.is_floating_point() or tensor.numel() * new > _MOST * old
        source = tensor.detach().to("meta") if is_large else tensor
        rows = torch.arange(new, device=source.device) % old
        return source.index_select(dim, rows).requires_grad_(tensor.requires_grad)

    if new == old:
        return inputs
    # A tensor that is given twice, as tokens and as labels, stays one.
    made = {id(tensor): resize(tensor) for tensor in tensors_in(inputs)}
    return tree_map_only(Tensor, lambda tensor: made[id(tensor)], inputs)


class Scaling:
    """One dimension of the batch, with the others as they were given."""

    def __init__(
        self, trace: Callable[[int], Trace], points: Sequence[int], most: int = _MOST
    ) -> None:
        """``points`` are the sizes to trace, evenly spaced."""
        self._trace, self._points, self._most = trace, points, most
        self._planners: dict[tuple[int, Options], Planner] = {}
        self._fitted: list[Costs] | None = None

    def largest(self, options: Options, footprint: Footprint) -> dict[str, LargestBatch]:
        if footprint.is_full:
            return dict.fromkeys(POLICIES, LargestBatch(0, None, None))
        # Whatever it plans later, selective learns in a step that drops as much as full.
        learnt = {name: "full" if rules.searches else name for name, rules in POLICIES.items()}
        sizes = {name: self._size(options.under(name), footprint) for name in set(learnt.values())}
        found = {}
        for name, size in ((name, sizes[learnt[name]]) for name in POLICIES):
            found[name] = LargestBatch(0, None, None)
            if size:
                plan = self._decide(options.under(name), footprint, size)
                found[name] = LargestBatch(size, footprint.peak(plan), plan.overhead_flops_pct)
        return found

    def holds_at(self, size: int) -> bool:
        """Whether what ``largest`` has taken for ``size`` has the operators of its own trace."""
        return not self._are_alike() or self._are_alike(size)

    def _size(self, options: Options, footprint: Footprint) -> int:
        def too_large(size: int) -> bool:
            return not footprint.holds(self._decide(options, footprint, size))

        low, high = 0, min(self._points[0], self._most)
        while low < self._most and not too_large(high):
            low, high = high, min(2 * high, self._most)
        # Where each size needs a trace of its own, a near answer has to do.
        step = max(1, low // _COARSE_STEPS) if low >= _COARSE_STEPS and not self._are_alike() else 1
        return low + step * bisect.bisect_left(range(low + step, high, step), True, key=too_large)

    def _decide(self, options: Options, footprint: Footprint, size: int) -> Prediction:
        # A size of one turns copies into views, so no other says anything of it.
        is_traced = size == 1 or size in self._points or not self._are_alike()
        traced = size if is_traced else self._points[0]
        if (traced, options) not in self._planners:
            self._planners[traced, options] = Planner(self._trace(traced), options)
        planner = self._planners[traced, options]
        costs = planner.costs if is_traced else self._costs(size)
        return planner.decide(costs, footprint.limits(), quickly=True)

    def _are_alike(self, *others: int) -> bool:
        traces = list(map(self._trace, (*self._points, *others)))
        return len({(len(trace.buffers), len(trace.flops)) for trace in traces}) == 1

    def _costs(self, size: int) -> Costs:
        first = self._trace(self._points[0])
        if self._fitted is None:
            self._fitted = [self._trace(point).costs() for point in self._points]
            self._blocks = [
                index
                for index, buffer in enumerate(first.buffers)
                if buffer.origin is Origin.LOSS and buffer.is_brief
                if LossHead.WHOLE not in buffer.loss_heads
            ]
        at = (size - self._points[0]) / (self._points[1] - self._points[0])
        sizes = _through([costs.sizes for costs in self._fitted], at, _ROUNDING)
        if first.logit_rows:  # The loss head's blocks grow in steps, and only so far.
            rows = math.ceil(first.logit_rows * size / self._points[0])
            share = min(rows, block_rows(rows)) / min(
                first.logit_rows, block_rows(first.logit_rows)
            )
            own = self._fitted[0].sizes[self._blocks]
            is_fixed = own == self._fitted[1].sizes[self._blocks]
            sizes[self._blocks] = own * np.where(is_fixed, max(1, share), share)
        flops = _through([costs.flops for costs in self._fitted], at, 0)
        return Costs(sizes.round(), flops, self._fitted[0].seconds)


def _through(values: list[Floats], at: float, noise: float) -> Floats:
    """The line or parabola through ``values``, which lie at 0, 1 and 2."""
    found = values[0] + at * (values[1] - values[0])
    if len(values) > 2:
        bend = values[2] - 2 * values[1] + values[0]
        found = found + at * (at - 1) / 2 * np.where(bend > noise, bend, 0)
    return found.clip(0)
