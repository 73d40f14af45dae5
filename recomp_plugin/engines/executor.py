"""The interface behind which each engine runs the layers of a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from recomp_plugin.planning.program import LayerProgram
from recomp_plugin.planning.step_plan import CallKey, StepResult
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tracing.signature import Signature


class LayerCall(NamedTuple):
    """One call of one layer, and how the plan wants it run."""

    key: CallKey
    forward: Callable[..., Any]
    args: Any
    kwargs: Any
    signature: Signature
    program: LayerProgram
    # Why only the Python engine can run it; empty if the native one can.
    python_only: str
    # Whether recipes may reach back into the layer before, within a ``sqrt`` segment.
    chained: bool
    # Which of the step's forwards it belongs to.
    forward_number: int
    # See ``LayerBuffers``.
    buffers: Sequence[Tensor]


class Executor(Protocol):
    def run_layer(self, call: LayerCall, tape: Tape, result: StepResult) -> Any:
        """Return the layer's output, and note in ``result`` where it left its program.

        Whatever the program says, backward must then give the bits of plain training.
        """


class Engine(Executor, Protocol):
    """An executor of planned, uncompiled steps."""

    name: str
    # The host's time for recording one operator and calling it again, beside its kernel.
    host_seconds: float

    def run_without_gradients(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Such a forward, a teacher's for instance, may update what an open tape's recipes read."""

    def added_seconds(self, tape: Tape) -> tuple[float, float]:
        """The host's time in recording on ``tape``, and in rebuilding from it."""
