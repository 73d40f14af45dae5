"""What a step is told before it runs, and what it reports afterwards.

Invariant: both are plain data, and are all that passes between a step and its controller.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from recomp_plugin.config import Options
from recomp_plugin.planning.placement import LossHead, Trips
from recomp_plugin.planning.planner import Prediction
from recomp_plugin.planning.program import (
    DROP,
    DROP_ALL,
    DROP_ALL_IN_SEGMENT,
    KEEP_ALL,
    LayerProgram,
)
from recomp_plugin.planning.trace import Trace
from recomp_plugin.policies import Drops

# A layer's name, and how often it has run before in this step.
CallKey = tuple[str, int]


class PlannedCall(NamedTuple):
    number: int
    program: LayerProgram
    # With inputs of another form, or of more bytes, the step has outgrown its plan.
    form: Hashable
    most_input_bytes: float
    python_only: str
    # The activations that are predicted when it begins.
    level: float
    offloads: Trips
    # Whether checkpointing is its leanest way.
    needs_checkpoint: bool


@dataclass(frozen=True, eq=False)
class StepPlan:
    """A program for each layer call, and the loss head's way."""

    # For a call that the plan does not cover, and for all that follow once it is outgrown.
    leanest: LayerProgram
    calls: Mapping[CallKey, PlannedCall] = field(default_factory=dict)
    loss_head: LossHead = LossHead.WHOLE
    # None for a learning step.
    prediction: Prediction | None = None
    traces: bool = True
    # Whether this very shape has been traced.
    is_exact: bool = False
    # Whether memory, and not the policy alone, shaped the plan or soon would.
    is_constrained: bool = False
    # Whether any call offloads.
    offloads: bool = False
    # Whether row-wise modules run in tiles.
    tiles: bool = False


def learning_plan(options: Options, traces: bool = True) -> StepPlan:
    rules = options.rules
    leanest = DROP_ALL_IN_SEGMENT if rules.has_segments else DROP_ALL
    program = leanest if rules.recomputes else KEEP_ALL
    return StepPlan(program, traces=traces, offloads=options.offloads)


def step_plan(prediction: Prediction, traces: bool = False, is_exact: bool = True) -> StepPlan:
    planner, limits, profile = prediction.planner, prediction.limits, prediction.profile
    options, timeline = planner.options, planner.timeline
    leanest = learning_plan(options).leanest
    off_path = DROP if options.has_budget or options.drops is Drops.EVERYTHING else None
    padded = 1 + limits.margin
    sizes = (timeline.call_inputs(prediction.costs) * padded).tolist()
    levels = (profile.activations[profile.cells(timeline.call_starts)] * padded).tolist()
    calls, offloads = {}, prediction.offloads or [()] * len(planner.layers)
    for number, (layer, choice) in enumerate(zip(planner.layers, prediction.choices, strict=True)):
        call, is_free = layer.call, leanest is DROP_ALL or layer.call.variants
        program = layer.program(choice, off_path) if is_free else leanest
        fields = number, program, call.form, sizes[number], call.python_only, levels[number]
        calls[call.key] = tuple.__new__(
            PlannedCall, (*fields, offloads[number], call.needs_checkpoint)
        )
    return StepPlan(
        leanest,
        calls,
        prediction.loss_head,
        prediction,
        traces,
        is_exact,
        options.has_budget or 2 * profile.total_peak > limits.total or limits.aimed() is not limits,
        bool(prediction.offloads),
    )


@dataclass
class StepResult:
    """How long a step took, and where it took another course than its plan."""

    trace: Trace | None = None
    # The host's time in the forwards of compiled graphs.
    graph_seconds: float = 0.0
    # Whether a layer left its program, or fewer layers ran.
    departed: bool = False
    # Whether it was larger than its plan, and the numbers of the calls that then ran leanest.
    outgrown: bool = False
    lean_calls: set[int] = field(default_factory=set)
    # Whether a later forward was smaller than the plan expected.
    shrank: bool = False
    # For each call that the native engine ran, whether it followed its program.
    native_calls: dict[CallKey, bool] = field(default_factory=dict)
    # For each call that the Python engine ran in the native one's place, the reason.
    python_calls: dict[CallKey, str] = field(default_factory=dict)
    # By layer, what the native engine met in it and could not follow.
    obstacles: dict[str, str] = field(default_factory=dict)
    calls: int = 0
    # The bytes that it offloaded, and the first copy that failed.
    offloaded_bytes: int = 0
    offload_failure: Exception | None = None
    seconds: float = 0.0
    # The part of ``seconds`` that plain training would not have taken; NaN if it is not known.
    overhead_seconds: float = math.nan
    # The host's time after that, in closing the step.
    closing_seconds: float = 0.0
