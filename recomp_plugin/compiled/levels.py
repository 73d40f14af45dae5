"""Plans for compiled layers, each of which takes one of a few levels in place of a free choice.

A level is compiled into the layer, so there are few, and they only ever rise. Plans form one
ladder: every layer goes up to a level, first to last, before any goes to the next.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping
from functools import cache

from recomp_plugin.config import Options
from recomp_plugin.planning import tiers
from recomp_plugin.planning.graph import NOTHING, Choice, Graph
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.planning.trace import NEVER, Costs, Kind, Origin, Trace
from recomp_plugin.policies import Drops

# Each replays what the one before does, and its own tier as well.
LEVELS = NONE, ATTENTION, ELEMENTWISE, MATMUL, FULL = (
    "none", "attention", "elementwise", "matmul", "full",
)  # fmt: skip


def preferred_level(options: Options) -> str:
    """What the policy asks for before any budget does."""
    if options.drops is not Drops.CHEAP_SPANS:
        return {Drops.NOTHING: NONE, Drops.ATTENTION: ATTENTION}.get(options.drops, FULL)
    # Elementwise spans cost up to about 8 FLOPs a byte, and matmuls of any real depth over 256.
    return ATTENTION if options.max_rho < 1 else ELEMENTWISE if options.max_rho < 256 else MATMUL


def leanest_level(options: Options) -> str:
    return FULL if options.rules.searches else preferred_level(options)


def level_replays(level: str, kind: Kind, in_attention: bool) -> bool:
    """Whether ``level`` replays an operator that can be replayed at all."""
    tier = tiers.tier_of(kind, in_attention)
    return LEVELS.index(FULL if tier == tiers.FUSED else tier) <= LEVELS.index(level)


def hold_gradients(trace: Trace, whole: bool) -> None:
    """A compiled backward returns all of its gradients together, when it ends.

    That is the step's end for a ``whole`` model, and otherwise where the layer before begins.
    """
    starts = trace.first_reads()

    def delayed(time: float) -> float:
        at = bisect.bisect(starts, time)
        if whole or at == len(starts):
            return trace.end
        return starts[at] - 0.25 if at else time

    arrivals = {time for time, _ in trace.gradients}
    for buffer in trace.buffers:
        if buffer.origin is Origin.STEP and buffer.died in arrivals and buffer.born < NEVER:
            buffer.died = delayed(buffer.died)
    trace.gradients = [(delayed(time), size) for time, size in trace.gradients]


class LevelPlanner:
    """The plans of one trace, each a level for each layer's name."""

    def __init__(self, trace: Trace, options: Options) -> None:
        self.planner = Planner(trace, options, segment=1)
        self.planner.has_learning_steps = False
        self.names: Collection[str] = dict.fromkeys(call.key[0] for call in trace.calls)
        self._options = options
        self._choices: dict[tuple[Graph, str], Choice] = {}

    def decide(self, levels: Mapping[str, str], costs: Costs, limits: MemoryLimits) -> Prediction:
        choices = [
            self._choice(each.graph, levels[each.call.key[0]]) for each in self.planner.layers
        ]
        return self.planner.fit_loss_head(choices, costs, limits)

    def climb(self, floor: Mapping[str, str], costs: Costs, limits: MemoryLimits) -> dict[str, str]:
        """The lowest rung from ``floor`` up that fits, or the one that comes nearest."""
        top = LEVELS.index(leanest_level(self._options))
        moves = [(name, level) for level in LEVELS[1 : top + 1] for name in self.names]
        graphs = {layer.call.key[0]: layer.graph for layer in self.planner.layers}

        def rung(count: int) -> dict[str, str]:
            levels = dict(floor)
            for name, level in moves[:count]:
                # A level that adds nothing to this layer would only be one more graph to compile.
                if self._choice(graphs[name], level) > self._choice(graphs[name], levels[name]):
                    levels[name] = level
            return levels

        @cache
        def excess(count: int) -> float:
            return self.decide(rung(count), costs, limits).profile.excess

        # A higher level can have a higher peak, where rebuilds meet gradients that are held.
        landings = range(0, len(moves) + 1, max(1, len(self.names)))
        high = next((count for count in landings if excess(count) <= 0), None)
        if high is None:
            return rung(min(landings, key=excess))
        low = max(0, high - len(self.names))
        return rung(bisect.bisect_left(range(high), True, low, key=lambda at: excess(at) <= 0))

    def _choice(self, graph: Graph, level: str) -> Choice:
        if level == NONE:
            return NOTHING
        if (graph, level) not in self._choices:
            allowed = (
                index
                for index in graph.replayable
                if level_replays(level, graph.ops[index].kind, index in graph.attention)
            )
            self._choices[graph, level] = graph.needed(frozenset(allowed))
        return self._choices[graph, level]
