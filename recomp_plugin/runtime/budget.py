"""Hold steps to the user's budgets and to the device's own limit."""

from __future__ import annotations

import math
from dataclasses import replace

from recomp_plugin.config import Options
from recomp_plugin.errors import BudgetError
from recomp_plugin.planning.planner import Decision
from recomp_plugin.planning.timeline import Room
from recomp_plugin.report.refusal import ACTIVATIONS, LOSS_HEAD, refuse_static, refuse_step
from recomp_plugin.runtime import device as devices
from recomp_plugin.runtime.statics import Statics

MEMORY, ACTIVATION = "memory_budget", "activation_budget"
# CUDA's cache may hand out a block up to a megabyte larger than was asked for.
_CUDA_MARGIN = 0.02


class Budget:
    def __init__(self, options: Options, statics: Statics) -> None:
        self._options = options
        # Bytes that steps were measured to use beyond their prediction.
        self.unexplained = 0
        # For each budget, the smallest that fits every shape seen so far.
        self.minimums = {MEMORY: 0, ACTIVATION: 0}
        self.measure_device(statics)

    def measure_device(self, statics: Statics, held: int = 0) -> None:
        """Call between steps, or give the bytes that the running step has allocated."""
        device = self.device = statics.device
        memory = devices.memory_of(device)
        present = statics.weights + statics.gradients_present() + statics.optimizer_present
        # On CUDA, whatever else is allocated counts too: another model, an average of the weights.
        self.bystanders = 0
        if device.type == "cuda":
            self.bystanders = max(
                0, devices.allocated(device) - present - held - statics.communication_present()
            )
        usable = int((memory.free + held) * (1 - devices.margin(device)))
        self.device_limit = present + self.bystanders + usable
        self.device_most = present + self.bystanders + memory.free + held
        sizes = {option: self._options.size(option) for option in (MEMORY, ACTIVATION)}
        self.limits = {o: size.resolve(memory.capacity) for o, size in sizes.items() if size}

    def total(self, statics: Statics) -> int:
        """The limit that binds, on the scale of the measured peak."""
        beside = statics.fixed + statics.gradients + self.bystanders
        totals = [size + beside * (option == ACTIVATION) for option, size in self.limits.items()]
        return min(totals, default=self.device_limit)

    def room(self, statics: Statics, fresh_gradients: bool, leftovers: int) -> Room:
        total = min(self.limits.get(MEMORY, math.inf), self.device_limit)
        room = Room(
            self.limits.get(ACTIVATION, math.inf) - self.unexplained,
            total - statics.fixed - self.bystanders - self.unexplained,
            statics.gradients,
            fresh_gradients,
            leftovers,
        )
        return replace(room, margin=_CUDA_MARGIN) if self.device.type == "cuda" else room

    def check_setup(self, statics: Statics) -> BudgetError | None:
        """Refuse when static state leaves no room at all."""
        static = statics.breakdown()
        if self._options.policy == "none" or statics.device.type == "meta":
            return None
        for name, limit in ((MEMORY, self.limits.get(MEMORY)), ("The device", self.device_most)):
            # A parameter that takes no part in the loss gets neither gradient nor state, so the
            # device itself is not held to the forecast.
            needed = sum(static.values()) if name == MEMORY else statics.weights + statics.gradients
            if limit is not None and needed > limit:
                return refuse_static(name, limit, static)
        return None

    def predicted(self, decision: Decision, statics: Statics) -> int:
        return decision.profile.total_peak + statics.fixed + self.bystanders

    def _needs(self, decision: Decision, statics: Statics) -> dict[str, int]:
        timeline, costs = decision.planner.timeline, decision.costs
        stepping = statics.fixed + statics.gradients + statics.optimizer_step + self.bystanders
        stepping += timeline.survivors(costs) + timeline.inputs(costs)
        total = max(self.predicted(decision, statics), stepping)
        return {MEMORY: total, ACTIVATION: decision.profile.activation_peak}

    def check_step(
        self, ran: Decision | None, planned: Decision, statics: Statics
    ) -> BudgetError | None:
        """Refuse if the learning step that ``ran``, or the steps to come, break a budget."""
        if not self.limits:
            return None
        steps = [self._needs(d, statics) for d in (ran, planned) if d is not None]
        failed = [o for o, limit in self.limits.items() if any(needs[o] > limit for needs in steps)]
        if ran is None and not failed:
            return None
        # A fresh run learns this shape again, perhaps with gradients and old outputs in memory.
        planner, costs = planned.planner, planned.costs
        leftovers = max(planned.room.leftover_bytes, planner.timeline.survivors(costs))
        room = replace(self.room(statics, False, leftovers), activations=0.0)
        hardest = planner.learning(costs, room)
        if not planner.has_learning_steps:
            room = replace(room, margin=planned.room.margin)
            hardest = planner.same_choices(planned, costs, room)
        elif self._options.policy == "attention":
            hardest = max(hardest, planner.decide(costs, room), key=lambda d: d.profile.excess)
        for option, size in self._needs(hardest, statics).items():
            self.minimums[option] = max(self.minimums[option], size)
        if not failed:
            return None
        option = failed[0]
        minimum = max(self.minimums[option], *(needs[option] for needs in steps))
        return refuse_step(
            option,
            self.limits[option],
            minimum,
            self._breakdown(hardest, statics),
            self._options.policy,
            planner.trace.loss_out_of_reach,
        )

    def _breakdown(self, decision: Decision, statics: Statics) -> dict[str, int]:
        """The loss head is what the step adds between the last layer's forward and backward."""
        profile, trace = decision.profile, decision.planner.trace
        reads = (t for call in trace.calls for save in call.saves for t in save.unpacked)
        back = min((time for time in reads if time > trace.turn), default=trace.end)
        during = profile.activations[(profile.times >= trace.head) & (profile.times < back)]
        is_peak = len(during) and during.max() >= profile.activations.max()
        head = int(during.max() if is_peak else profile.at(trace.turn)) - profile.at(trace.head)
        static = statics.breakdown()
        static["optimizer"] += statics.optimizer_step * (
            statics.optimizer_step > profile.activation_peak
        )
        if self.bystanders:
            static["other tensors"] = self.bystanders
        head = max(0, head)
        return static | {ACTIVATIONS: profile.activation_peak - head, LOSS_HEAD: head}
