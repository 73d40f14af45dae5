"""One scale for all that a plan can do: replay, pack a mask, offload, or take the loss in blocks.

A price is nanoseconds of the step, or FLOPs where the options or a dry run leave time out. Each
thing costs the device's time and the host's. A device that runs behind the host hides most of the
host's, unless the model is so small that it waits for the host.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from recomp_plugin.planning.graph import Ints, Layer
from recomp_plugin.planning.placement import DEFERRED, LossHead, Trips
from recomp_plugin.planning.trace import Costs, Floats, Trace

# Replaying fused attention is priced above all else, so it is the last resort.
LAST_RESORT = 1000
# The host's work, in plain calls of an operator from Python: for an operator or a view in a model,
# with its share of modules and autograd; for a loss head in blocks, or on deferred logits; and for
# offloading a storage, or being ready to offload a saved tensor.
_MODEL_CALLS = 4
_BLOCKS_CALLS, _DEFERRED_CALLS = 800, 4000
_TRIP_CALLS, _SAVE_CALLS = 100, 1
# Taken for such a call on a CPU, and where plans go by FLOPs.
_CALL_NANOSECONDS = 1e3
# The host's time counts in full from the second of these shares of the device's, and hardly at all
# below the first.
_HIDDEN, _BINDING, _LEAST_WEIGHT = 0.5, 0.9, 0.02


class Pricing:
    def __init__(
        self, trace: Trace, layers: Sequence[Layer], by_time: bool, replay_seconds: float
    ) -> None:
        """``replay_seconds`` is what the engine adds to the host's time for each replay."""
        self._trace, self._by_time, self._replay_seconds = trace, by_time, replay_seconds
        self._fused = [int(layer.costs[i]) for layer in layers for i in layer.graph.fused]
        self._calls = np.ones(len(trace.flops))
        self._calls[list(trace.host_calls)] = list(trace.host_calls.values())
        self._saves = sum(len(call.saves) for call in trace.calls)
        plain = (len(trace.flops) + trace.views) * _MODEL_CALLS * trace.call_seconds
        # A plan commonly replays about half of the layers' operators.
        self._host_seconds = plain + sum(len(layer.costs) for layer in layers) * replay_seconds / 2

    def is_timed(self, costs: Costs) -> bool:
        return self._by_time and bool(costs.seconds.any())

    def _host_weight(self, costs: Costs) -> float:
        if not self._trace.call_seconds:
            return 1.0
        share = self._host_seconds / costs.seconds.sum()
        return float(np.clip((share - _HIDDEN) / (_BINDING - _HIDDEN), _LEAST_WEIGHT, 1))

    def _call(self, costs: Costs) -> float:
        if not (self.is_timed(costs) and self._trace.call_seconds):
            return _CALL_NANOSECONDS
        return 1e9 * self._trace.call_seconds * self._host_weight(costs)

    def operators(self, costs: Costs) -> Floats:
        """By entry of ``costs``, the price of running that again."""
        prices = np.array(costs.flops)
        if self.is_timed(costs):
            host = self._replay_seconds * self._host_weight(costs)
            prices = 1e9 * (costs.seconds + host * self._calls)
        prices[self._fused] += LAST_RESORT * prices.sum()
        return prices

    def step(self, costs: Costs) -> float:
        """The price of plain training's step."""
        prices = 1e9 * costs.seconds if self.is_timed(costs) else costs.flops
        return float(prices.sum() - prices[self._trace.extra_costs].sum())

    def loss_costs(self, way: LossHead) -> Ints:
        """The entries of ``costs`` that this way adds to plain training."""
        costs = self._trace.loss_costs.items()
        return np.array([cost for cost, ways in costs if way in ways], np.intp)

    def loss_head(self, way: LossHead, costs: Costs) -> float:
        own = (1e9 * costs.seconds if self.is_timed(costs) else costs.flops)[self.loss_costs(way)]
        calls = _DEFERRED_CALLS if way in DEFERRED else _BLOCKS_CALLS * (way is LossHead.BLOCKS)
        return float(own.sum()) + calls * self._call(costs)

    def offloads(self, offloads: Sequence[Trips], costs: Costs) -> float:
        """The host's part. Plans only make the device wait for the link where nothing else fits."""
        count = sum(map(len, offloads))
        if not self._trace.call_seconds:  # This only breaks ties.
            return count
        return (count and count * _TRIP_CALLS + self._saves * _SAVE_CALLS) * self._call(costs)
