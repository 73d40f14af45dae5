"""Predict a trace's costs at a batch shape that was never traced.

Almost every size in a step is a product of powers of the batch's dimensions: b·s·h, b·a·s². So each
buffer and operator gets its own power law, fitted in log space to traces of the same structure.
A fit is confirmed by a spare trace, or by whole powers between two traces that differ in one
length. Until then only a bound is given, from a trace at least as large in every dimension.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from recomp_plugin.planning.placement import LossHead
from recomp_plugin.planning.trace import Costs, Floats, Origin, Trace

Dims = tuple[int, ...]

MAX_SAMPLES = 10
# In log space: a direction in which the samples spread less than this is not known.
_LEAST_SPREAD = 0.02
# A size that misses its power law by more than this, in log space, follows the total instead.
_WILD = 0.35
_MOST_MARGIN = 0.05
# Of one length in a size or a count of FLOPs.
_HIGHEST_POWER = 3
# Where a dimension falls to 1, a view may keep all of a tensor that was otherwise copied from.
_VIEW_MARGIN = 0.1


@dataclass(frozen=True)
class CostEstimate:
    costs: Costs
    # The share by which sizes may be higher still.
    margin: float = 0.0
    # Whether it is close, rather than merely safe.
    is_tight: bool = True


class TraceFamily:
    """Traces of one structure. The largest is kept whole; of the others, only the costs."""

    def __init__(self, dims: Dims, trace: Trace) -> None:
        self.dims = dims
        self.trace = trace
        self.samples: dict[Dims, Costs] = {dims: trace.costs()}

    def add(self, dims: Dims, trace: Trace) -> None:
        costs = trace.costs()
        if dims in self.samples:
            # Sizes may depend on the data, as where a mask picks rows. The largest are planned for.
            sizes = np.maximum(costs.sizes, self.samples[dims].sizes)
            # But a library's buffer that an earlier step found in a gap is not made again.
            fresh = trace.gaps + trace.estimates
            sizes[fresh] = costs.sizes[fresh]
            costs = replace(costs, sizes=sizes)
        if dims == self.dims or costs.sizes.sum() > self.samples[self.dims].sizes.sum():
            self.dims, self.trace = dims, trace
        self.samples[dims] = costs
        if len(self.samples) > MAX_SAMPLES:
            del self.samples[next(old for old in self.samples if old not in (self.dims, dims))]
        for stale in ("_fit", "_shapes"):
            vars(self).pop(stale, None)

    def estimate(self, dims: Dims) -> CostEstimate | None:
        if dims in self.samples:
            return CostEstimate(self.samples[dims])
        # A dimension of 1 turns copies into views, so such a trace understates all others.
        if any(new > 1 and all(old[i] == 1 for old in self.samples) for i, new in enumerate(dims)):
            return None
        falls = any(
            new == 1 and all(old[i] > 1 for old in self.samples) for i, new in enumerate(dims)
        )
        fitted = self._fit.predict(dims) if len(self.samples) > 1 else None
        if fitted is not None:
            return CostEstimate(
                self._costs(*fitted[:2]), fitted[2] + _VIEW_MARGIN * falls, not falls
            )
        larger = [old for old in self.samples if all(map(int.__ge__, old, dims))]
        bounds = (self._shrunk(old, dims) for old in larger)
        bound = min(bounds, key=lambda costs: costs.sizes.sum(), default=None)
        return None if bound is None else CostEstimate(bound, _VIEW_MARGIN * falls, False)

    @cached_property
    def _fit(self) -> _PowerLaws:
        buffers = self.trace.buffers
        brief = [b.origin in (Origin.STEP, Origin.LOSS) and b.is_brief for b in buffers]
        blocks = [b.origin is Origin.LOSS and LossHead.WHOLE not in b.loss_heads for b in buffers]
        return _PowerLaws(self.samples, np.array(brief), np.array(brief) & blocks)

    def _costs(self, sizes: Floats, flops: Floats) -> Costs:
        largest = self.samples[self.dims]
        return Costs(sizes, flops, largest.seconds * (flops + 1) / (largest.flops + 1))

    @cached_property
    def _shapes(self) -> tuple[list[Dims], NDArray[np.intp], set[Dims]]:
        """The distinct shapes, which of them each buffer has, and the weights' sorted shapes."""
        buffers = self.trace.buffers
        numbers: dict[Dims, int] = {}
        which = np.array([numbers.setdefault(b.shape, len(numbers)) for b in buffers], np.intp)
        weights = {tuple(sorted(b.shape)) for b in buffers if b.origin is Origin.STATIC}
        return list(numbers), which, weights

    def _shrunk(self, old: Dims, new: Dims) -> Costs:
        """Scale a buffer down by a batch dimension that appears in its shape, and only once."""
        ratios: dict[int, float] = {}
        for before, after in zip(
            self.dims, (n / o for o, n in zip(old, new, strict=True)), strict=True
        ):
            ratios[before] = max(after, ratios.get(before, 0.0))
        varying = {size: ratio for size, ratio in ratios.items() if ratio < 1}
        shapes, which, weights = self._shapes
        widths = {size for shape in weights for size in shape}

        def scale(shape: Dims) -> float:
            if tuple(sorted(shape)) in weights:
                return 1.0
            # Batch and sequence are often folded into one dimension.
            return min(
                (
                    ratio
                    for size, ratio in varying.items()
                    for n in shape
                    if (n == size and (size > 16 or n == shape[0]))
                    or (n not in widths and any(n == size * other for other in ratios))
                    or (n == shape[0] and n == size * self.dims[0])
                ),
                default=1.0,
            )

        costs = self.samples[old]
        sizes = np.ceil(costs.sizes * np.array([scale(shape) for shape in shapes])[which])
        return Costs(sizes, costs.flops, costs.seconds)


class _PowerLaws:
    def __init__(
        self,
        samples: dict[Dims, Costs],
        is_workspace: NDArray[np.bool_],
        is_block: NDArray[np.bool_],
    ) -> None:
        """Workspace jumps where the kernel changes. It is bounded, but does not judge the fit.

        The loss head's blocks grow in steps, so each is as large as in the next larger sample.
        """
        points = np.log(np.maximum(1, np.array(list(samples), dtype=np.float64)))
        sizes = np.array([costs.sizes for costs in samples.values()])
        flops = np.array([costs.flops for costs in samples.values()])
        self._count = sizes.shape[1]
        totals = sizes[:, ~is_workspace].sum(axis=1, keepdims=True)
        logs = np.log(np.maximum(0.25, np.hstack([sizes, flops, totals])))
        self._centre, self._mean = points.mean(axis=0), logs.mean(axis=0)
        left, spread, right = np.linalg.svd(points - self._centre, full_matrices=False)
        known = spread > _LEAST_SPREAD
        self._confirmed = len(samples) > known.sum() + 1
        self._axes, self._spread = right[known], spread[known]
        self._slopes = left[:, known].T @ (logs - self._mean)
        misses = logs - self._mean - left[:, known] @ self._slopes
        if len(samples) == 2 and known.any():
            # With nothing to spare, a size misses by as much as its power is not a whole one.
            steps = points[1] - points[0]
            step = steps[np.abs(steps).argmax()]
            powers = (logs[1] - logs[0]) / step
            misses = np.outer([-0.5, 0.5], (powers - powers.round().clip(0, _HIGHEST_POWER)) * step)
            self._confirmed = bool(np.isclose(steps[steps != 0], step).all())
        self._wild = np.abs(misses[:, : self._count]).max(axis=0) > _WILD
        self._shares = (sizes / totals).max(axis=0)
        self._envelope = misses.max(axis=0)
        weighted = np.minimum(1, np.abs(misses[:, : self._count])) * sizes / totals
        self._error = float(weighted[:, ~is_workspace].sum(axis=1).max())
        self._caps = np.where(is_workspace, sizes.max(axis=0), np.inf)
        self._totals, self._blocks = totals.ravel(), sizes * is_block

    def predict(self, dims: Dims) -> tuple[Floats, Floats, float] | None:
        offset = np.log(np.maximum(1, np.array(dims, dtype=np.float64))) - self._centre
        along = self._axes @ offset
        unknown = float(np.linalg.norm(offset - along @ self._axes))
        reach = along / self._spread
        margin = 2 * unknown + self._error * (1 + 2 * math.hypot(*reach))
        if not self._confirmed or margin > _MOST_MARGIN:
            return None
        values = np.exp(self._mean + reach @ self._slopes + self._envelope)
        wild = np.minimum(
            self._shares * values[-1], self._caps * max(1, values[-1] / self._totals.max())
        )
        sizes = np.where(self._wild, wild, values[: self._count])
        if (larger := self._totals >= values[-1]).any():
            sizes = np.maximum(sizes, self._blocks[larger].min(axis=0))
        return np.rint(sizes), np.rint(values[self._count : -1]), margin
