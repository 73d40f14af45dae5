"""What the kernels that cannot be replayed make a plan keep."""

from __future__ import annotations

from collections import Counter

from recomp_plugin.planning.planner import Prediction

_WORTH_NAMING = 0.1


def always_kept(prediction: Prediction) -> set[int]:
    """The buffers that layers make for their own use, and that no replay could make again."""
    trace, found = prediction.planner.trace, set()
    for layer, choice in zip(prediction.planner.layers, prediction.choices, strict=True):
        graph = layer.graph
        for value in graph.kept(graph.everything) if isinstance(choice, frozenset) else ():
            index = int(layer.buffers[graph.values[value].buffer])
            buffer = trace.buffers[index]
            if layer.call.start < buffer.born and buffer.died < layer.call.end:
                found.add(index)
    return found


def held_by_kernels(prediction: Prediction) -> dict[str, int]:
    """Bytes by name, the most first; empty unless they are over a tenth of the activations."""
    sizes: Counter[str] = Counter()
    for index in sorted(always_kept(prediction)):
        if name := prediction.planner.trace.buffers[index].kernel:
            sizes[name] += int(prediction.costs.sizes[index])
    is_large = sizes.total() > _WORTH_NAMING * prediction.profile.activation_peak
    return dict(sizes.most_common()) if is_large else {}
