"""Work out a finished step's peak from the allocator's readings.

A step that follows its plan is read at a few places only. Between those it takes the course that
its trace took, and that trace was held to the allocator at every operator.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from recomp_plugin.budget.statics import Statics
from recomp_plugin.devices import Device
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.step.context import StepContext


class Usage(NamedTuple):
    # The peaks that ``memory_budget`` and ``activation_budget`` count.
    total: int
    activations: int
    # By how much they may be too high; infinite if they say nothing of a budget.
    doubt: float = math.inf
    # What the step left behind that its trace does not know, such as a library's buffer.
    lasting: int = 0

    def with_lasting(self, device: Device, operators: int) -> Usage:
        total = self.total + self.lasting * (not device.counts_only_tensors)
        doubt = max(self.doubt, device.noise(operators) + device.tolerance)
        return Usage(total, self.activations + self.lasting, doubt)


def usage_of(
    context: StepContext, result: StepResult, ran: Prediction | None, statics: Statics
) -> Usage:
    """``ran`` is the course that the step was predicted, or traced, to take."""
    device = statics.device
    total, activations = result.peak_bytes, result.activation_peak_bytes
    if ran is None or not device.counts_allocations or context.is_preparing:
        return Usage(total, activations)
    noise: float = device.noise(ran.records)
    course, change = ran.course, 0
    # A graph that is kept lasts too, and its size is only known if the step kept to its plan.
    if result.at_end is not None and (result.trace or not (result.kept_graph and result.outgrown)):
        left = course.left * (result.kept_graph == ran.planner.trace.retains_graph)
        change = result.at_end - max(left, context.output_bytes)
    lasting = 0 if result.is_disturbed else max(0, change - statics.communication_after_backward())
    if result.was_watched and result.after_layer[0]:  # Its forward was only read between layers.
        in_layer = result.after_layer[0] + ran.forward_temporaries(result.after_layer[1])
        total, activations = max(total, in_layer + result.beside[0]), max(activations, in_layer)
    # A heap holds such buffers, and they are no tensors. On a device they count as any other.
    on_heap = lasting * (not device.counts_only_tensors)
    total, activations = total - on_heap, activations - lasting

    if result.is_disturbed and (context.is_compiled or result.was_watched):
        noise = math.inf
    elif result.was_watched:
        # About a quarter of a heap's noise is freed within the step, and so is not in ``lasting``.
        own = int(noise / 4 * max(1, result.calls / max(1, len(ran.choices))))
        total, activations, noise = total - own, activations - own, 0
    elif context.is_compiled:
        # No trace of it was held to the allocator, so a library's growth is not told apart.
        noise += device.tolerance * (not device.counts_only_tensors)
    else:
        is_read = not (result.trace or result.is_disturbed)
        excess = result.at_backward - ran.kept_bytes if is_read else 0
        # Either sign may be what was there before the step, or is left after it.
        excess = max(0, excess - lasting) if excess > 0 else min(0, excess - min(0, change))
        excess *= abs(excess) > noise
        # Less is taken for smaller tensors throughout, and more for something that is held.
        scale, shift = max(0, 1 + min(0, excess) / max(1, ran.kept_bytes)), max(0, excess)
        first, middle, last = result.beside
        in_backward = course.backward * scale
        if last != middle:
            in_backward = (course.levels * scale + course.arrived * (last - middle)).max()
        modelled = int(max(course.forward, course.backward) * scale + shift)
        modelled_total = int(max(course.forward * scale + first, in_backward + middle))
        modelled_total += shift + lasting - on_heap
        # Within the noise, the trace's own count of tensors is the better figure.
        is_near = total <= modelled_total + noise and activations <= modelled + noise
        if is_near or result.is_disturbed:
            total, activations, noise = modelled_total, modelled, noise * (shift > 0)
        else:
            total, activations = max(total, modelled_total), max(activations, modelled)
    if result.has_mark:
        total = result.peak_bytes
        activations = min(activations, total - min(result.beside))
    return Usage(total, activations - statics.communication, noise, lasting)
