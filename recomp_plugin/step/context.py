"""What the controller remembers of a step while that runs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from recomp_plugin.planning.shapes import Dims
from recomp_plugin.planning.step_plan import StepPlan
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.tracing.signature import Signature

# The entry of a step that is known by its batch.
BATCH = "step"


@dataclass
class StepContext:
    # The module whose call began it, or ``BATCH``; and the arguments of that call.
    entry: str
    signature: Signature
    limits: MemoryLimits
    plan: StepPlan
    # Whether it has a tracer.
    can_trace: bool
    # The activations of earlier steps, and of other attached models, that await their backward.
    outstanding_bytes: int
    # Whether it is a learning step whatever the plan cache knows.
    must_learn: bool
    # Its key in the plan cache, which is known once its first layer is called.
    form: Hashable = None
    dims: Dims = ()
    # Whether it holds a compilation, which takes memory that later steps will not.
    is_preparing: bool = False
    gradients_at_backward: int = 0
