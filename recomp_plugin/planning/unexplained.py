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
    """Each layer's forward and each layer's backward, within which plans peak at different times;
    and every moment between the two, where the loss head's ways do."""
    reads = trace.first_reads()
    marks = {0.0, trace.backward_start, trace.end, *reads, *(call.start for call in trace.calls)}
    marks.update(range(int(trace.last_layer_end), int(min(reads, default=trace.end))))
    return list(pairwise(sorted(marks)))


def unexplained_bytes(trace: Trace, profile: Profile, untraced: int, recurs: bool) -> list[int]:
    """A size for each of ``trace.unexplained``. ``profile`` is the course that the step took.

    ``untraced`` is the most that the readings include which is counted elsewhere. What stays when
    the step is over is taken for a library's buffer that is made once, unless it ``recurs``.
    """
    sizes = np.zeros(len(trace.unexplained))
    if trace.readings and trace.unexplained:
        times, levels, peaks = np.array(trace.readings).T
        model, cells = profile.activations, profile.cells(times + _AFTER_WORKSPACE)
        highest = np.maximum(np.maximum.reduceat(model, np.append(0, cells))[:-1], model[cells])
        lasting = 0.0 if recurs else max(0.0, levels[-1] - model[cells[-1]])
        births = np.array([trace.buffers[index].born for index in trace.unexplained])
        which = np.searchsorted(births, times, side="right") - 1
        # A peak came at some time since the last reading, and a single moment must reach it.
        is_moment = np.diff(births, append=trace.end)[which] <= 1
        is_higher = peaks > highest + _NEGLIGIBLE * profile.activation_peak
        reached = np.where(is_moment & is_higher, model[profile.cells(times)], highest)
        excess = np.maximum(levels - model[cells], peaks - reached)
        # A layer's backward has all that it saved in memory under any plan, so its peak decides.
        tops = np.zeros(len(sizes))
        np.maximum.at(tops, which, highest)
        in_layer = (times >= min(trace.first_reads(), default=trace.end)) & ~is_moment
        excess = np.where(in_layer, peaks - tops[which], excess)
        np.maximum.at(sizes, which, excess - lasting - untraced)
        is_small = sizes <= _NEGLIGIBLE * profile.activation_peak
        trace.negligible = int(sizes[is_small].max(initial=0))
        sizes[is_small] = 0
    return [int(size) for size in sizes]
