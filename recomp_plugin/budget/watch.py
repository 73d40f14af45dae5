"""Measure one step, and tell while it runs that it holds more than its plan allows for.

Its inputs' shapes need not show that: a mask may pick more rows, or a router more tokens.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin.devices.meter import Meter, Peak
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.step_plan import StepPlan

# Beyond this a step is traced again even if it has room.
_GROWN = 1.05


class Usage(NamedTuple):
    # The peak from the last layer's forward to its backward, when all that is kept is in memory;
    # and the peak at any other time.
    head: Peak
    layers: Peak
    # Activations when the step ended.
    left: int = 0
    # The level over the predicted one, when the step was first found to be too high.
    growth: float = 1.0

    @property
    def peak(self) -> Peak:
        return self.head.higher(self.layers)

    def without(self, size: int) -> Usage:
        """With so many bytes taken to be no activations."""
        head, layers = (Peak(total, own - size) for total, own in (self.head, self.layers))
        return Usage(head, layers, self.left, self.growth)


class StepWatch:
    def __init__(self, meter: Meter, communication_bytes: int) -> None:
        """A parallel strategy's buffers may add ``communication_bytes`` to a reading."""
        self.meter, self.is_open = meter, True
        # Whether the level is compared with the plan before every layer.
        self.reads_layers = False
        self._communication_bytes = communication_bytes
        self._prediction: Prediction | None = None
        self._head = self._layers = Peak()
        self._growth = 1.0
        # The bytes of gradients that have no buffer yet, and arrive in the layers' backward.
        self._arriving = 0

    def follow(self, plan: StepPlan, is_compiled: bool) -> None:
        meter = self.meter
        meter.skips_peaks = not (plan.is_exact or plan.traces) and meter.device.marks_trials()
        if not (is_compiled or meter.is_blind):
            self._prediction, self.reads_layers = plan.prediction, plan.is_constrained

    def will_overrun(self, expected: float, level: int | None = None) -> bool:
        """Whether a step that goes on in this proportion to its prediction will exceed a limit."""
        level = self.meter.read() if level is None else level
        surplus = level - self._communication_bytes - self.meter.device.slack - expected
        if self._prediction is None or surplus <= 0:
            return False
        profile = self._prediction.profile
        is_over = surplus / max(1.0, expected) * profile.activation_peak + profile.excess > 0
        if is_over and self._growth == 1:
            self._growth = (level - self._communication_bytes) / max(1.0, expected)
        return is_over

    def enter_head(self) -> None:
        self._layers = self._layers.higher(self.meter.take())

    def begin_backward(self, backward: BackwardPass, passing: int, arriving: int) -> bool:
        """Returns whether the step is unlike the one that was traced."""
        meter, prediction = self.meter, self._prediction
        self._head = self._head.higher(meter.take(passing))
        level = meter.level - meter.beside
        early = 0 if prediction is None else round(arriving * prediction.head_gradients)
        meter.beside, self._arriving = meter.beside + early, arriving - early
        if prediction is None:
            meter.beside, self._arriving = meter.beside + arriving, 0
            return False
        if backward.keeps_graph and backward.is_last not in prediction.planner.trace.kept_passes:
            return True
        expected = prediction.kept_bytes * (1 + prediction.limits.margin)
        is_higher = level - self._communication_bytes - meter.device.slack > _GROWN * expected
        return self.will_overrun(expected, level) or is_higher

    def leave_head(self, *_: Any) -> None:
        self._head = self._head.higher(self.meter.take())
        self.meter.beside += self._arriving
        self._arriving = 0

    def end_backward(self, passing: int | None = None) -> None:
        self.meter.beside += self._arriving
        self._layers, self._arriving = self._layers.higher(self.meter.take(passing)), 0

    def close(self) -> None:
        self.is_open = False

    def usage(self) -> Usage:
        left = self.meter.level - self.meter.beside
        return Usage(self._head, self._layers, left, self._growth).without(
            self._communication_bytes
        )
