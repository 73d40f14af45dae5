"""What one observed step did, as plain data.

Time is a counter: operator n runs at time n, and whatever is freed before the next one is freed at
n + 0.5.

Invariant: lifetimes are *natural*. They leave out what layers saved for backward, since that is the
plan's to decide. So one trace, taken under any plan, predicts every other.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recomp_plugin.planning.placement import RECOMPUTE, LossHead, Placement, Trips

Floats = NDArray[np.float64]
NEVER = math.inf
# In place of a share of what a compiled graph could drop: what the policy asks for.
PREFERRED = -1.0
# Of its widest tensors, a gated MLP's backward holds three and two gradients.
_ROUTED_AT_ONCE = 5


class Kind(enum.Enum):
    ELEMENTWISE = "elementwise"
    SOFTMAX = "softmax"
    RANDOM = "random"
    MATMUL = "matmul"
    FUSED_ATTENTION = "fused attention"


class Origin(enum.Enum):
    STEP = "allocated by the step"
    STATIC = "a weight or module buffer"
    INPUT = "alive before the step"
    # Exists only under some plans: stored forms and generator states.
    PLAN = "allocated by a plan"
    # Exists only under some ways of running the loss head.
    LOSS = "allocated by the loss head"


@dataclass(slots=True)
class Buffer:
    """One allocation."""

    size: int
    shape: tuple[int, ...]
    origin: Origin
    born: float = NEVER
    died: float = NEVER
    is_float: bool = False
    loss_heads: frozenset[LossHead] = frozenset()
    # The custom function or foreign operator that was given it, or made it.
    kernel: str = ""
    # Whether an operator on a side stream has used it.
    on_side_stream: bool = False

    @property
    def is_brief(self) -> bool:
        """Whether it is one operator's workspace."""
        return not self.shape and self.died < self.born + 0.5


@dataclass(slots=True)
class Version:
    """A buffer between two writes."""

    buffer: int
    overwritten: bool = False
    # Why it must be kept whatever its producer, if it must.
    pin: str = ""
    # The layer calls that read it; -1 stands for code outside the layers.
    readers: set[int] = field(default_factory=set)


@dataclass(slots=True)
class Operation:
    """One operator call inside a layer. ``cost`` indexes ``Costs.flops`` and ``Costs.seconds``."""

    name: str
    kind: Kind
    time: float
    cost: int
    position: int
    inputs: list[int]
    outputs: list[int]
    scratch: list[int]
    pin: str = ""
    in_place: bool = False
    reusable: bool = False
    generator_state: int = -1
    # Any other placement marks a step that restores the result before it from a stored form.
    placement: Placement = RECOMPUTE
    # Whether the traced step itself left its results to be rebuilt.
    was_dropped: bool = False
    # The name of the module that ran it, within the layer.
    module: str = ""
    # Whether it is a cast that repeats an earlier one. Its input is then that one's result.
    repeats: bool = False


@dataclass(slots=True)
class Save:
    """One tensor that autograd saved inside a layer."""

    version: int
    # How many operators the layer had run by then.
    position: int
    # The number of the autograd node that saved it.
    node: int
    unpacked: list[float] = field(default_factory=list)
    # When its node had done with it, which is when it goes if it has been rebuilt.
    used: float = NEVER
    released: float = NEVER


@dataclass(slots=True)
class TracedVariant:
    """One of the ways in which a graph can be compiled."""

    # The buffers that it saves: those that it makes, and those that it is given.
    made: list[int]
    given: list[int]
    # Buffers for the most that its forward, and its backward, add to the level.
    peaks: tuple[int, int]
    # What it replays beyond the compiler's own choice, and the dearest tier among that.
    cost: int
    tier: str
    is_measured: bool = False


@dataclass(slots=True)
class TracedCall:
    """One call of one layer. ``key`` is its name and how often it ran before in this step."""

    key: tuple[str, int]
    form: Hashable
    start: float
    # Buffers the size of its inputs as views, which a later step can check before running it.
    inputs: list[int]
    path: list[Hashable] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    # Which of the step's forwards it belongs to.
    forward: int = 0
    # Whether it has saved-tensor hooks of its own, under which ours cannot be switched.
    has_hooks: bool = False
    # Why only the Python engine can run it; empty if the native one can.
    python_only: str = ""
    # The rows of its first input, such as tokens.
    rows: int = 0
    # When it returned, and when backward came to its outputs.
    end: float = NEVER
    resumed: float = NEVER
    # How the traced step offloaded its storages; and whether it ran on a side stream.
    offloaded: Trips = ()
    on_side_stream: bool = False
    # Whether it has run a custom autograd function.
    has_functions: bool = False
    # Whether the model would have checkpointed it; whether the traced step did; and whether that
    # is leaner than any recording.
    can_checkpoint: bool = False
    was_checkpointed: bool = False
    needs_checkpoint: bool = False
    # A buffer the size of the generator's state, which a checkpoint keeps.
    random_state: int = -1
    # The buffers of its arguments, which a checkpoint keeps whether or not it reads them.
    arguments: set[int] = field(default_factory=set)
    # The name of its module's class.
    kind: str = ""
    # Whether it checkpoints parts of itself, in a way that has not been taken over.
    has_checkpoint: bool = False
    # For a call of a compiled graph, by the share that each keeps of what could be dropped; then
    # the one that ran, and the one that the policy asks for.
    variants: dict[float, TracedVariant] = field(default_factory=dict)
    share: float = 1.0
    preferred: float = 1.0

    def first_read(self, after: float = 0.0) -> float:
        """When backward first reads what it saved."""
        times = (time for save in self.saves for time in save.unpacked)
        return min((time for time in times if time > after), default=NEVER)


class LinkFacts(NamedTuple):
    """Of the place that activations are offloaded to."""

    limit: float = math.inf
    # 0 if it has not been measured.
    bytes_per_second: float = 0.0
    # For plans that go by FLOPs. This is pinned memory beside an H100.
    bytes_per_flop: float = 44e9 / 5e14


@dataclass(frozen=True)
class Costs:
    """Everything about a trace that changes with the batch's shape."""

    sizes: Floats
    flops: Floats
    # On the device. What the host adds depends on the engine, and not on the shape.
    seconds: Floats


@dataclass
class Trace:
    buffers: list[Buffer] = field(default_factory=list)
    versions: list[Version] = field(default_factory=list)
    calls: list[TracedCall] = field(default_factory=list)
    flops: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    # Entries of ``flops`` that plain training does not run.
    extra_costs: list[int] = field(default_factory=list)
    # Those that take the host more or less than one call of an operator, and how many they take.
    host_calls: dict[int, float] = field(default_factory=dict)
    # How many entries there were when the last layer returned, and when backward came back to it.
    head_costs: tuple[int, int] = (0, 0)
    # The host's time for one plain call, on a device that runs behind it.
    call_seconds: float = 0.0
    # Whether code between the layers has worked on a side stream.
    has_side_streams: bool = False
    # When each parameter's gradient first arrives, and its bytes.
    gradients: list[tuple[float, int]] = field(default_factory=list)
    # When the last layer returned, when backward began, and when the step ended.
    last_layer_end: float = 0.0
    backward_start: float = NEVER
    end: float = NEVER
    retains_graph: bool = False
    # For each backward that kept its graph: True, or False if it only built another, as for a
    # gradient penalty.
    kept_passes: set[bool] = field(default_factory=set)
    # How often logits were made for an operator that is not followed; and the first such operator
    # that the loss came from.
    logit_reads: int = 0
    unfollowed: str = ""
    # Views made in forward, which have no operator's entry.
    views: int = 0
    # The most rows that any logits have.
    logit_rows: int = 0
    link: LinkFacts = field(default_factory=LinkFacts)
    loss_out_of_reach: bool = False
    # The ways that its loss head can take beside the plain one, and the one that it took.
    loss_heads: frozenset[LossHead] = frozenset()
    loss_head: LossHead = LossHead.BLOCKS
    # Entries of ``flops``, and the ways of the loss head that run them.
    loss_costs: dict[int, frozenset[LossHead]] = field(default_factory=dict)
    # By module: the rows of each that ran in tiles, and why others did not. Then the entries of
    # ``flops`` for running tiles again in backward.
    tiles: dict[str, int] = field(default_factory=dict)
    untiled: dict[str, str] = field(default_factory=dict)
    tile_costs: list[int] = field(default_factory=list)
    # Where rows were picked by a mask: when, how many it took, and of how many.
    selections: list[tuple[float, int, int]] = field(default_factory=list)
    # What the allocator showed: when, the activations then, and their most since the last.
    readings: list[tuple[float, int, int]] = field(default_factory=list)
    # Buffers for what untraced code between two stretches has left allocated.
    gaps: list[int] = field(default_factory=list)
    # Buffers whose sizes a later trace knows better.
    estimates: list[int] = field(default_factory=list)
    # Buffers that follow one another through the step, for what it showed and no operator did.
    unexplained: list[int] = field(default_factory=list)
    # The most of that which was too small to be entered.
    negligible: int = 0
    # An empty buffer just before backward, for ``with_rest``.
    rest: int = 0

    def costs(self) -> Costs:
        sizes = np.array([buffer.size for buffer in self.buffers], dtype=np.float64)
        return Costs(sizes, np.array(self.flops), np.array(self.seconds))

    def with_rest(self, costs: Costs, size: int) -> Costs:
        """``costs`` with so many more bytes on top of what the step holds as backward starts."""
        sizes = costs.sizes.copy()
        sizes[self.rest] = size
        return replace(costs, sizes=sizes)

    def first_reads(self) -> list[float]:
        """In order, when backward first reads each call that it comes to."""
        return sorted(time for call in self.calls if (time := call.first_read()) < NEVER)

    @cached_property
    def unread_calls(self) -> list[int]:
        """The calls whose saved tensors the finished step's backward never came for."""
        calls = enumerate(self.calls)
        return [i for i, call in calls if call.saves and not any(s.unpacked for s in call.saves)]

    def at_most(self, costs: Costs) -> Costs:
        """``costs`` for a step whose loss head picks every row that it could."""
        return replace(costs, sizes=costs.sizes * self._most_scales)

    @cached_property
    def _most_scales(self) -> Floats:
        scales = np.ones(len(self.buffers))
        for time, taken, offered in self.selections:
            for index, buffer in enumerate(self.buffers if time > self.last_layer_end else ()):
                is_block = buffer.origin is Origin.LOSS and buffer.is_brief
                picked = buffer.shape[:1] == (taken,) or is_block
                if picked and time <= buffer.born < NEVER:
                    scales[index] = max(scales[index], offered / max(1, taken))
        return scales

    def routing_room(self, costs: Costs) -> float:
        """What a layer's backward may take beyond the trace, if one of its masks picks every row.

        The layers' total can stay as it was, as where a router sends all tokens to one expert.
        """
        widest, share = self._widest_routed
        return _ROUTED_AT_ONCE * share * float(costs.sizes[widest].max(initial=0))

    @cached_property
    def _widest_routed(self) -> tuple[list[int], float]:
        inside = [each for each in self.selections if each[0] <= self.last_layer_end]
        time, taken, offered = max(inside, key=lambda each: each[1], default=(0.0, 0, 0))
        call = next((call for call in reversed(self.calls) if call.start < time), None)
        if call is None or not taken:
            return [], 0.0
        picked = [
            index
            for index, buffer in enumerate(self.buffers)
            if buffer.shape[:1] == (taken,) and buffer.origin is Origin.STEP
        ]
        return picked, (min(offered, call.rows) if call.rows >= taken else offered) / taken - 1

    def structure(self) -> Hashable:
        """Equal for traces whose buffers and operators correspond one to one."""
        calls = tuple((call.key, call.form, call.start, tuple(call.path)) for call in self.calls)
        births = tuple(buffer.born for buffer in self.buffers)
        return hash((calls, births, len(self.flops), self.retains_graph))
