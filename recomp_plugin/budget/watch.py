"""Measure one step, and tell while it runs that it holds more than its plan allows for.

Its inputs' shapes need not show that: a mask may pick more rows, or a router more tokens.
"""

from __future__ import annotations

from typing import NamedTuple

from recomp_plugin._torch.autograd import BackwardPass
from recomp_plugin.devices.meter import Meter, Peak
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.step_plan import StepPlan

# Beyond this a step is traced again even if it has room.
_GROWN = 1.05


class Usage(NamedTuple):
    # The step's peak; and its peak outside the time from the last layer's forward to its backward.
    peak: Peak
    in_layers: Peak
    # Activations when its last backward began, and when it ended.
    kept: int
    left: int
    # The level over the predicted one, when the step was first found to be too high.
    growth: float


class StepWatch:
    def __init__(self, meter: Meter, communication_bytes: int) -> None:
        """A parallel strategy's buffers may add ``communication_bytes`` to a reading."""
        self.meter, self.is_open = meter, True
        # Whether the level is compared with the plan before every layer.
        self.reads_layers = False
        self._communication_bytes = communication_bytes
        self._prediction: Prediction | None = None
        self._head, self._layers = [0, 0], [0, 0]
        self._kept, self._growth = 0, 1.0
        # The bytes of gradients that have no buffer yet, and arrive in the layers' backward.
        self._arriving = 0

    def follow(self, plan: StepPlan) -> None:
        meter = self.meter
        meter.skips_peaks = not (plan.is_exact or plan.traces) and meter.device.marks_trials()
        if not meter.is_blind:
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
        self.meter.read(into=self._layers)

    def begin_backward(self, backward: BackwardPass, passing: int, arriving: int) -> bool:
        """Returns whether the step is unlike the one that was traced."""
        meter, prediction = self.meter, self._prediction
        level = self._kept = meter.read(passing, self._head)
        if prediction is None:
            meter.beside += arriving
            return False
        self._arriving = arriving - round(arriving * prediction.head_gradients)
        meter.beside += arriving - self._arriving
        if backward.keeps_graph and backward.is_last not in prediction.planner.trace.kept_passes:
            return True
        expected = prediction.kept_bytes * (1 + prediction.limits.margin)
        is_higher = level - self._communication_bytes - meter.device.slack > _GROWN * expected
        return (level > expected and self.will_overrun(expected, level)) or is_higher

    def leave_head(self) -> None:
        if self.is_open:  # A graph that is kept keeps its hooks.
            self.meter.read(into=self._head)
            self.meter.beside += self._arriving
            self._arriving = 0

    def end_backward(self, passing: int | None = None) -> None:
        self.meter.beside += self._arriving
        self.meter.read(passing, self._layers)
        self._arriving = 0

    def usage(self, lasting: int = 0) -> Usage:
        """``lasting`` bytes are taken to be no activations."""
        beside, (total, own) = self._communication_bytes + lasting, self._layers
        peak = Peak(max(total, self._head[0]), max(own, self._head[1]) - beside)
        left = self.meter.level - self.meter.beside
        return Usage(peak, Peak(total, own - beside), self._kept - beside, left, self._growth)
