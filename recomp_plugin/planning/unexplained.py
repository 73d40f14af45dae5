"""Find what the allocator showed in a traced step and no operator did.

Compiled helpers, foreign kernels and other models allocate unseen. Invariant: once the sizes found
here are in the trace, no plan's peak is below what the readings imply by more than its margin.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from recomp_plugin.planning.timeline import Profile
from recomp_plugin.planning.trace import Trace

# A reading follows its operator's workspace, and comes before whatever the caller then frees.
_AFTER_WORKSPACE = 0.3
# A prediction's own margin covers this share.
_NEGLIGIBLE = 0.005


def stretches(trace: Trace) -> list[tuple[float, float]]:
    """Each layer's forward, each layer's backward, and the times before, between and after."""
    marks = {0.0, trace.last_layer_end, trace.backward_start, trace.end}
    marks.update(call.start for call in trace.calls)
    marks.update(trace.first_reads())
    return list(pairwise(sorted(marks)))


def unexplained_bytes(trace: Trace, profile: Profile, untraced: int) -> list[int]:
    """A size for each of ``trace.unexplained``. ``profile`` is the course that the step took.

    ``untraced`` is the most that the readings include which is counted elsewhere.
    """
    sizes = np.zeros(len(trace.unexplained))
    if trace.readings and trace.unexplained:
        times, levels, peaks = np.array(trace.readings).T
        model, cells = profile.activations, profile.cells(times + _AFTER_WORKSPACE)
        highest = np.maximum(np.maximum.reduceat(model, np.append(0, cells))[:-1], model[cells])
        # What stays when the step is over is a library's buffer, and no later step makes it again.
        lasting = max(0.0, levels[-1] - model[cells[-1]])
        excess = np.maximum(levels - model[cells], peaks - highest) - lasting - untraced
        births = [trace.buffers[index].born for index in trace.unexplained]
        which = np.searchsorted(births, times, side="right") - 1
        # Between the layers' forward and backward every plan holds a constant, so only the peak of
        # that time matters.
        reads = trace.first_reads()
        between = (times >= trace.last_layer_end) & (times < min(reads, default=trace.end))
        tops = np.zeros(len(sizes))
        np.maximum.at(tops, which, highest)
        excess -= between * (tops[which] - highest)
        np.maximum.at(sizes, which, excess)
        sizes[sizes <= _NEGLIGIBLE * profile.activation_peak] = 0
    return [int(size) for size in sizes]
