"""Hold steps to the user's budgets and to the device's own limit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from recomp_plugin.budget.headroom import Headroom
from recomp_plugin.budget.statics import Statics
from recomp_plugin.config import HOST, Options
from recomp_plugin.devices.meter import Meter, Peak
from recomp_plugin.errors import BudgetError, ConfigError
from recomp_plugin.planning.foreign import held_by_kernels
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.planning.trace import Costs
from recomp_plugin.report.refusal import (
    ACTIVATIONS,
    LOSS_HEAD,
    Circumstances,
    refuse_static,
    refuse_step,
)
from recomp_plugin.tracing.signature import signature_of

MEMORY, ACTIVATION, DEVICE = "memory_budget", "activation_budget", "the device's limit"
_MOST_ROUNDING = 0.25
# A refusal names tiles if they would take this share off its minimum.
_LEAST_GAIN = 0.05
# For kernel workspace, where nothing is measured.
_BLIND_MARGIN = 0.1
# Free memory is read again after this many times as long as that took, and counts once it has
# changed the limit by this share.
_READING_SPACING, _LEAST_CHANGE = 300, 0.02


class Budget:
    def __init__(
        self, options: Options, statics: Statics, headroom: Headroom, meter: Meter
    ) -> None:
        self._options, self._headroom = options, headroom
        # Whether gradients are known to stay from one step into the next, as under accumulation.
        self.holds_gradients = False
        # The share by which predictions are raised beyond the device's own margin.
        self._rounding = 0.0
        # Whatever else is allocated counts too: the batch, another model, a teacher's results.
        self.other_allocated_bytes = 0
        # By how much that has risen since the last step. Like any surprise, it is refused only if
        # the next step finds the same.
        self.other_growth = 0
        # What it was in the first step that was accepted, and whether the last was over budget.
        self._other_at_first: int | None = None
        self._was_over = False
        # Of that, what the step itself has made before the model's forward.
        self._held = 0
        # What an optimizer's step was measured to take, and whether steps have been held to that.
        self._update_bytes, self.is_checked = 0, True
        # For each budget, the smallest that fits every shape seen so far; and what no plan lowers.
        self.minimums = {MEMORY: 0, ACTIVATION: 0}
        self._floors = dict(self.minimums)
        # Those of the last step to begin.
        self.inputs = signature_of((), {})
        # When free memory is next read, and the most that a step has taken.
        self._next_reading, self._peak = 0.0, 0
        # Gives the bytes by which tiles would lower the layers' peak.
        self.tile_saving: Callable[[], float] = float
        # And those that the last step with tiles would have kept for backward without them.
        self.kept_without_tiles: Callable[[], int] = int
        self.measure_device(statics, meter)

    def measure_device(self, statics: Statics, meter: Meter) -> None:
        device, start = statics.device, time.perf_counter()
        if self._options.has_budget and device.is_asynchronous and meter.is_blind:
            raise ConfigError(
                f"A budget cannot be held on {device.torch_device}, whose allocator has no "
                "counters. Leave the budget out, and choose what to drop with policy and max_rho."
            )
        memory = device.memory()
        self._next_reading = start + _READING_SPACING * (time.perf_counter() - start)
        meter.read()
        self._margin = _BLIND_MARGIN if meter.is_blind else device.prediction_margin
        self.device_limit = meter.level + int(memory.free * (1 - device.margin))
        self.device_most = meter.level + memory.free
        sizes = {option: self._options.size(option) for option in (MEMORY, ACTIVATION)}
        self.sizes = {o: size.resolve(memory.capacity) for o, size in sizes.items() if size}

    def begin_step(self, statics: Statics, meter: Meter, other: int, held: int) -> None:
        """``other`` bytes are allocated beside static state, and the step has made ``held``."""
        before, self.other_allocated_bytes = self.other_allocated_bytes, _round_up(other, statics)
        grown = (self.other_allocated_bytes - before) * (self._peak > 0)
        if self._peak and self._other_at_first is None:
            self._other_at_first = before
        self.other_growth = grown * (grown > _LEAST_CHANGE * self.sizes.get(MEMORY, math.inf))
        self._held = held and _round_up(held, statics)
        if time.perf_counter() >= self._next_reading:
            self.follow_device(statics, meter)

    def follow_device(self, statics: Statics, meter: Meter) -> None:
        """The process, or another, may have taken more or given some back."""
        before = self.device_limit
        self.measure_device(statics, meter)
        if self.device_limit < (1 - _LEAST_CHANGE) * before and 2 * self._peak > self.device_limit:
            statics.device.return_freed()
            self.measure_device(statics, meter)
        if abs(self.device_limit - before) <= _LEAST_CHANGE * before:
            self.device_limit = before

    def add_other(self, size: int, statics: Statics) -> None:
        self.other_allocated_bytes = _round_up(self.other_allocated_bytes + size, statics)

    def note_update(self, size: int) -> None:
        self._update_bytes, self.is_checked = max(size, self._update_bytes), False

    def note_floor(self, option: str, peak: int) -> None:
        """Something outside the planned part of a step has taken so much."""
        self._floors[option] = max(self._floors[option], peak)

    def note_least(self, peak: Peak) -> None:
        """A step that could not have taken less has taken so much."""
        for option, size in self._as_counted(peak).items():
            self.minimums[option] = max(self.minimums[option], self._padded(size))

    def _as_counted(self, peak: Peak) -> dict[str, int]:
        return {MEMORY: peak.total, ACTIVATION: peak.activations + self._held}

    def _padded(self, size: int) -> int:
        return math.ceil(size * (1 + MemoryLimits.margin))

    def overrun(self, peak: Peak) -> tuple[str, int, int] | None:
        """The first limit that ``peak`` exceeds, the peak as that counts it, and its size."""
        self._peak = max(self._peak, peak.total)
        self._was_over = peak.total > self.sizes.get(MEMORY, math.inf)
        for option, size in self.sizes.items():
            if (measured := self._as_counted(peak)[option]) > size:
                return option, measured, size
        return (DEVICE, peak.total, self.device_limit) if peak.total > self.device_limit else None

    def note_growth(self, ratio: float, statics: Statics) -> None:
        """A little growth on a device is blocks that are larger than their tensors. A learning step
        keeps too few of those to show it, so it would come back at every step."""
        device = statics.device
        if device.granule > 1 and 1 < ratio <= 1 + _MOST_ROUNDING:
            margin = (1 + device.prediction_margin + self._rounding) * ratio - 1
            self._rounding = min(_MOST_ROUNDING, margin - device.prediction_margin)

    def total(self, statics: Statics) -> int:
        """The limit that binds, on the scale of the measured peak."""
        beside = statics.fixed + statics.gradients + self.other_allocated_bytes
        sizes = self.sizes
        lowest = min(sizes.get(MEMORY, math.inf), beside + sizes.get(ACTIVATION, math.inf))
        return int(lowest) if sizes else self.device_limit

    def limits(
        self,
        statics: Statics,
        fresh_gradients: bool,
        leftovers: int,
        stale_gradients: bool = False,
        outstanding: int = 0,
    ) -> MemoryLimits:
        """``outstanding`` is the activations that are held for other steps' backward."""
        headroom, device = self._headroom, statics.device
        beside = statics.fixed + self.other_allocated_bytes
        activations, total = self.sizes.get(ACTIVATION, math.inf), self.sizes.get(MEMORY, math.inf)
        activations, total = activations - self._held, min(total, self.device_limit) - beside
        return MemoryLimits(
            activations,
            total,
            statics.gradients,
            fresh_gradients,
            leftovers,
            self._margin + self._rounding,
            spare_margin=device.prediction_margin - MemoryLimits.margin,
            stale_gradients=stale_gradients,
            counts_inputs=False,
            aim_activations=min(activations - outstanding, headroom.ceiling),
            aim_total=max(0, headroom.share * self.device_limit - beside),
        )

    def check_setup(self, statics: Statics) -> BudgetError | None:
        """Refuse when static state leaves no room at all."""
        static = statics.breakdown()
        if not self._options.rules.recomputes or statics.device.torch_device.type == "meta":
            return None
        if statics.may_shrink:  # The first step refuses what does not fit by then.
            return None
        for name, limit in ((MEMORY, self.sizes.get(MEMORY)), ("The device", self.device_most)):
            # A parameter that takes no part in the loss gets neither gradient nor state, so the
            # device itself is not held to the forecast.
            needed = sum(static.values()) if name == MEMORY else statics.weights + statics.gradients
            if limit is not None and needed > limit:
                return refuse_static(name, limit, static, statics.is_sharded)
        return None

    def predicted(self, prediction: Prediction, statics: Statics) -> int:
        return prediction.profile.total_peak + statics.fixed + self.other_allocated_bytes

    def _needs(self, prediction: Prediction, statics: Statics) -> dict[str, int]:
        beside = statics.fixed + self.other_allocated_bytes
        total = beside + prediction.peak_with_update(
            max(statics.optimizer_step, self._update_bytes)
        )
        return {MEMORY: total, ACTIVATION: prediction.profile.activation_peak + self._held}

    def _leeway(self, planned: Prediction) -> int:
        """The caller's tensors come and go, and no minimum can foresee them. So while steps are
        measured to fit, those are no reason to refuse one."""
        if self._other_at_first is None or self._was_over:
            return 0
        leftovers = min(planned.limits.leftover_bytes, _LEAST_CHANGE * self.sizes.get(MEMORY, 0))
        return max(0, self.other_allocated_bytes - self._other_at_first) + int(leftovers)

    def check_step(
        self,
        planned: Prediction,
        statics: Statics,
        ran: Prediction | None = None,
        measured: Peak | None = None,
        lasting: int = 0,
    ) -> BudgetError | None:
        """Refuse if the steps to come break a budget, or the learning step that ``ran`` has.

        That has left ``lasting`` bytes behind, which may or may not be made again.
        """
        self.is_checked = not self.other_growth
        if not self.sizes or self.other_growth:
            return None
        steps = [self._needs(d, statics) for d in (ran, planned) if d is not None]
        for needs in steps:
            needs[MEMORY] -= self._leeway(planned)
        steps += [] if measured is None else [self._as_counted(measured)]
        failed = [o for o, limit in self.sizes.items() if any(needs[o] > limit for needs in steps)]
        if ran is None and not failed:
            return None
        # A fresh run learns this shape again, perhaps with gradients and old outputs in memory.
        planner, costs = planned.planner, planned.costs
        leftovers = max(
            planned.limits.leftover_bytes, planner.timeline.survivors(costs, planner.leanest_head)
        )
        limits = self.limits(statics, False, leftovers)
        limits = replace(limits, activations=0.0, aim_activations=math.inf, aim_total=math.inf)
        hardest = _hardest(planner, costs, limits)
        needs = {o: max(each[o] for each in steps) if o in failed else 0 for o in self.minimums}
        if measured is not None:
            needs = {o: max(needs[o], self._padded(size)) for o, size in steps[-1].items()}
        needs = {o: max(needs[o], size) for o, size in self._needs(hardest, statics).items()}
        if_held = 0
        if self._options.rules.searches:
            # What plain training fits is never refused, whatever the margins and the learning step.
            bare = replace(limits, margin=0.0, margin_bytes=0, spare_margin=0.0)
            if_held = min(needs[MEMORY], self._needs(planner.plain(costs, bare), statics)[MEMORY])
            # Over several ranks accumulation is common, and a second refusal is dear.
            is_held = self.holds_gradients or statics.communication > 0
            is_fresh = planned.limits.fresh_gradients and not is_held
            plain = planner.plain(costs, replace(bare, fresh_gradients=is_fresh))
            needs = {o: min(needs[o], size) for o, size in self._needs(plain, statics).items()}
            failed = [option for option in failed if needs[option] > self.sizes[option]]
        needs[ACTIVATION] += lasting
        for option, size in needs.items():
            self.minimums[option] = max(self.minimums[option], size)
        if not failed:
            return None
        return self.refuse(failed[0], hardest, statics, if_held, is_predicted=True)

    def refuse(
        self,
        option: str,
        leanest: Prediction,
        statics: Statics,
        if_held: int = 0,
        is_predicted: bool = False,
    ) -> BudgetError:
        """Unless it ``is_predicted``, nothing is known of what other options would take."""
        floor, trace = self._floors[option], leanest.planner.trace
        self.minimums[option] = max(self.minimums[option], self._padded(floor))
        # In a fresh run the other tensors may be rounded up once more.
        grain = _grain(self.other_allocated_bytes, statics)
        if statics.communication:  # Strategies make small tensors after the first update.
            grain += math.ceil(2 * MemoryLimits.margin * self.minimums[option])
        grain *= option == MEMORY
        if trace.tiles:  # With room for its layers, a fresh run has none, and its head holds more.
            higher = leanest.head_peak + self.kept_without_tiles() - leanest.bare_peak
            grain += self._padded(max(0, higher))
        return refuse_step(
            option,
            self.sizes[option],
            self.minimums[option] + grain + trace.negligible,
            self._breakdown(leanest, statics),
            self._options,
            trace,
            statics.lacks_state and option == MEMORY,
            if_held * (option == MEMORY),
            *(self._ways_out(option, leanest, statics) if is_predicted else ({}, {})),
            held_by_kernels(leanest),
            floor * (floor > self.sizes[option]),
            Circumstances(self.inputs.batch, statics.is_sharded, self.device_most),
        )

    def _ways_out(
        self, option: str, leanest: Prediction, statics: Statics
    ) -> tuple[dict[str, int], dict[str, int]]:
        """The minimums that other options would reach, where those are lower; and estimates of
        what tiles would make of them."""
        planner, options = leanest.planner, self._options
        found: dict[str, int] = {}
        tiled: dict[str, int] = {}
        if not options.rules.recomputes:
            return found, tiled
        trace = replace(planner.trace, link=planner.trace.link._replace(limit=math.inf))
        more = replace(
            options.under("full" if options.rules.has_segments else options.policy), offload=HOST
        )
        offload = "a higher offload_limit" if options.offloads else "offload"
        changes = {
            offload: (trace, more),
            "exact=False": (planner.trace, replace(options, exact=False)),
            f"{offload} and exact=False": (trace, replace(more, exact=False)),
        }
        own, saving = self._needs(leanest, statics)[option], cache(self.tile_saving)
        for name, (changed_trace, changed) in changes.items():
            hardest = _hardest(Planner(changed_trace, changed), leanest.costs, leanest.limits)
            size = self._needs(hardest, statics)[option]
            if hardest.loss_head is not leanest.loss_head:  # Its workspace has not been measured.
                size += math.ceil(2 * MemoryLimits.margin * hardest.bare_peak)
            if size < min(own, self.minimums[option]) and size not in found.values():
                found[name] = size
            above_head, least = hardest.bare_peak - hardest.head_peak, _LEAST_GAIN * size
            if options.exact and not changed.exact and above_head > least and saving() > least:
                lower = size - int(min(above_head, saving()))
                if lower < min(tiled.values(), default=math.inf) - least:
                    tiled[name] = lower
        return found, tiled

    def _breakdown(self, prediction: Prediction, statics: Statics) -> dict[str, int]:
        """The loss head is what the step adds between the last layer's forward and backward."""
        profile, trace = prediction.profile, prediction.planner.trace
        is_peak = prediction.head_peak >= prediction.bare_peak
        top = prediction.head_peak if is_peak else profile.at(trace.backward_start)
        head = top - profile.at(trace.last_layer_end)
        static = statics.breakdown()
        static["optimizer"] += statics.optimizer_step * (
            statics.optimizer_step > profile.activation_peak
        )
        if self.other_allocated_bytes:
            static["other tensors"] = self.other_allocated_bytes
        head = max(0, head)
        return static | {ACTIVATIONS: profile.activation_peak - head, LOSS_HEAD: head}


def _grain(size: int, statics: Statics) -> int:
    return 1 << max(12, max(size, statics.weights // 2).bit_length() - 8)


def _round_up(size: int, statics: Statics) -> int:
    """By under 1%, so that a small tensor does not make every limit a new one."""
    if size <= 0:
        return 0
    grain = _grain(size, statics)
    return -(-size // grain) * grain


def _hardest(planner: Planner, costs: Costs, limits: MemoryLimits) -> Prediction:
    """Of a fresh run's steps, the one that needs most. ``limits`` are too low for any."""
    steps = [planner.learning(costs, limits)]
    if not planner.options.rules.can_drop_everything:
        steps.append(planner.decide(costs, limits))
    return max(steps, key=lambda step: step.profile.excess)
