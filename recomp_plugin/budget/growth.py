"""Tell, while a step runs, that it holds more than its plan allows for.

Its inputs' shapes need not show that: a mask may pick more rows, or a router more tokens.
"""

from __future__ import annotations

from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin.devices.meter import Meter
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.step_plan import StepPlan

# Beyond this a step is watched even if it has room, since its trace no longer gives its peak.
_GROWN = 1.05


class Growth:
    def __init__(self, meter: Meter, communication_bytes: int) -> None:
        """A parallel strategy's buffers may add ``communication_bytes`` to a reading."""
        # Whether the allocator is read before every layer.
        self.reads_layers = False
        # The level over the predicted one, when the step was first found to be too high.
        self.ratio = 1.0
        self._meter = meter
        self._communication_bytes = communication_bytes
        self._tolerance = 0
        self._noise = 0
        self._prediction: Prediction | None = None

    def follow(self, plan: StepPlan) -> None:
        device, prediction = self._meter.device, plan.prediction
        if prediction is not None and device.counts_allocations:
            self._prediction = prediction
            self._noise = device.noise(prediction.records)
            # At a shape that has run before, a heap's libraries have little reason to grow.
            is_settled = plan.is_exact and not device.counts_only_tensors
            beyond = device.tolerance // 8 if is_settled else device.tolerance
            self._tolerance = self._noise + self._communication_bytes + beyond
            room = min(prediction.limits.activations, prediction.limits.total)
            self.reads_layers = plan.is_constrained and room > self._tolerance

    def will_overrun(self, level: int, expected: float) -> bool:
        """Whether a step that goes on in this proportion to its prediction will pass its limits."""
        surplus = level - self._tolerance - expected
        if self._prediction is None or surplus <= 0:
            return False
        profile = self._prediction.profile
        is_over = surplus / max(1.0, expected) * profile.activation_peak + profile.excess > 0
        return is_over and self._note(level, expected)

    def is_on_course(self, level: int) -> bool:
        """Whether backward starts at the predicted level, for all that a reading can tell."""
        prediction = self._prediction
        return prediction is not None and abs(level - prediction.kept_bytes) <= self._noise

    def starts_backward_higher(self, level: int) -> bool:
        if self._prediction is None:
            return False
        expected = self._prediction.kept_bytes * (1 + self._prediction.limits.margin)
        if level - self._tolerance > _GROWN * expected:
            return self._note(level, expected)
        return self.will_overrun(level, expected)

    def _note(self, level: int, expected: float) -> bool:
        if self._meter.is_disturbed():
            return False
        if self.ratio == 1:
            self.ratio = (level - self._communication_bytes) / max(1.0, expected)
        return True

    def keeps_more_graph(self, backward: BackwardPass) -> bool:
        """Whether this pass holds on to a graph, and no such pass was traced."""
        if self._prediction is None or not backward.keeps_graph:
            return False
        return backward.is_last not in self._prediction.planner.trace.kept_passes
