"""Leave an allocator room for fragmentation: what must fit a device is its reserved memory.

Invariant: this only lowers what plans aim at. No step is refused for it.
"""

from __future__ import annotations

import math

import torch

from recomp_plugin.devices import Device, Reading
from recomp_plugin.devices.meter import Meter
from recomp_plugin.parallel.notices import Notices
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.sizes import format_bytes

# Shares of the device's limit. On an H100 fixed shapes reserved 1.08 times what they allocated,
# which ``Device.margin`` covers, and changing ones ran out of memory at that limit.
_WITH_CHANGING_SHAPES = 0.75
_FOR_EACH_RETRY, _LEAST = 0.05, 0.6
# Before a plan exists: a lean layer's backward takes this many times the bytes of its inputs, as
# measured on Llama, or of what the step has taken so far.
_OF_INPUTS, _OF_FORWARD = 40, 3
# Of the activations of a plan that has run out of memory.
_AFTER_FAILURE = 0.8


def is_out_of_memory(error: BaseException) -> bool:
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Headroom:
    def __init__(self, notices: Notices) -> None:
        # Plans aim at this share of the device's limit, and at so many bytes of activations.
        self.share = 1.0
        self.ceiling = math.inf
        self._notices = notices
        self._last: Reading | None = None
        self._fragments: bool | None = None

    def note_start(self, reading: Reading, unfinished: Prediction | None) -> None:
        """A step begins. ``unfinished`` is the plan of the one before, if that never ended."""
        last, self._last = self._last or reading, reading
        # cuDNN's search fails to allocate too, and carries on.
        if reading.failures > last.failures and unfinished is not None:
            self.note_failure(unfinished)
        elif reading.retries > last.retries:
            self.share = max(_LEAST, self.share - _FOR_EACH_RETRY)

    def note_failure(self, plan: Prediction) -> None:
        """A step has run out of memory under ``plan``, and the user may try again."""
        self.ceiling = min(self.ceiling, _AFTER_FAILURE * plan.profile.activation_peak)

    def make_room_to_learn(self, meter: Meter, limit: int, inputs: int, logits: int) -> None:
        """A layer is about to run with no plan, on so many bytes. Memory that has been split up
        stays so, and this cannot wait for the step's peak to be known."""
        if self._fragments is None and meter.device.fragments():
            to_come = max(_OF_INPUTS * inputs, _OF_FORWARD * meter.activation_peak, logits)
            self.make_room(meter.device, meter.beside + to_come, limit, shapes_change=False)

    def make_room(self, device: Device, peak: int, limit: int, shapes_change: bool) -> bool:
        """A step is about to take ``peak`` bytes. Return whether it must be planned again."""
        if peak <= _WITH_CHANGING_SHAPES * limit:
            return False
        if self._fragments is None:
            if device.fragments() and (done := device.defragment()):
                self._notices.warn(
                    "fragmentation",
                    f"A step may need most of the {format_bytes(limit)} that the device can "
                    f"give, which leaves little for fragmentation. {done}",
                )
            self._fragments = device.fragments()
        if not (self._fragments and shapes_change and self.share > _WITH_CHANGING_SHAPES):
            return False
        self.share = _WITH_CHANGING_SHAPES
        return True
