"""Get the memory counter, or say what is measured less well without it."""

from __future__ import annotations

from concurrent.futures import wait

from recomp_plugin.budget.statics import Statics
from recomp_plugin.config import NATIVE, Options
from recomp_plugin.devices.counter import open_counter
from recomp_plugin.devices.meter import Meter
from recomp_plugin.engines.build import COUNTER
from recomp_plugin.parallel.notices import Notices

_ON_A_DEVICE = (
    "Memory is read from torch's statistics, so a peak between two readings is missed unless it "
    "is the highest so far."
)
_ON_A_CPU = (
    "Memory is not measured: peak_mib is worked out from the tensors of a traced step, which "
    "leaves out kernel workspace, and budgets get a margin of 10%."
)


class Counting:
    def __init__(self, options: Options, notices: Notices) -> None:
        """A budget waits for the counter's short build. Otherwise it is used once it is there."""
        self._notices, self._has_budget = notices, options.has_budget
        self._build = COUNTER.start() if options.has_budget or options.builds else None
        if self._build is not None and (options.has_budget or options.engine == NATIVE):
            wait([self._build])
        self._is_awaited = False
        # Why the figures are rough; empty if they are not.
        self.shortfall = ""

    @property
    def has_news(self) -> bool:
        return self._is_awaited and self._build is not None and self._build.done()

    def meter_for(self, statics: Statics) -> Meter:
        build, device = self._build, statics.device
        self._is_awaited = build is not None and not build.done()
        counter = open_counter(device, None if self._is_awaited else COUNTER.if_any())
        meter = Meter(device, counter)
        meter.skips_peaks = device.marks_trials()
        meter.adopt(statics.addresses(), statics.present() + statics.gradients_present())
        meter.read(into=[0, 0])
        is_rough = not (counter.is_exact or device.torch_device.type == "meta")
        self.shortfall = (_ON_A_CPU if meter.is_blind else _ON_A_DEVICE) * is_rough
        if is_rough and build is not None and not self._is_awaited and self._has_budget:
            cause = (
                build.exception() or f"The allocator of {device.torch_device} cannot be counted."
            )
            self._notices.warn("counter", f"{cause} {self.shortfall}")
        return meter
