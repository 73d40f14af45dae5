"""Run a layer under torch's own checkpoint, where that holds less than recording could."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from recomp_plugin.engines.executor import Executor, LayerCall
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.tape.tape import Tape


class CheckpointExecutor:
    def __init__(self, inner: Executor | None) -> None:
        """``inner`` watches the first run: to trace it, or to guard other layers' anchors."""
        self._inner = inner

    def run_layer(self, call: LayerCall, tape: Tape, result: StepResult) -> Any:
        forward, kwargs = call.forward, call.kwargs
        first: list[Callable[[], Any]] = []
        if self._inner is not None:
            first.append(partial(self._inner.run_layer, call, tape, result))

        def run(*args: Any) -> Any:
            return first.pop()() if first else forward(*args, **kwargs)

        return checkpoint(run, *call.args, use_reentrant=False)
