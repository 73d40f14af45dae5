"""What ``attach`` returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.report.plan import Plan
from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.runtime.engine import Engine
from recomp_plugin.runtime.parallel import Parallelism
from recomp_plugin.runtime.step import BATCH


class Handle:
    """Recomputation on one model, until ``remove`` or the end of a ``with`` block."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        optimizers: Sequence[Optimizer] | Callable[[], Sequence[Optimizer]] = (),
        *,
        outermost: nn.Module | None = None,
        every_rank: bool = False,
        on_step: Callable[[dict[str, float]], None] | None = None,
    ) -> None:
        """``outermost`` is the host's wrapper around ``model``, such as DDP, if there is one.

        A host whose optimizers may come later, or be replaced, gives a function that lists them.
        """
        if not isinstance(model, nn.Module):
            raise ConfigError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        parallel = Parallelism(model if outermost is None else outermost, options, every_rank)
        listed = optimizers if callable(optimizers) else tuple
        try:
            self._engine = Engine(
                model, options, optimizers() if callable(optimizers) else optimizers, parallel
            )
        except BaseException:
            parallel.close()
            raise
        self._engine.list_optimizers = listed
        self._engine.on_step = on_step

    @property
    def plan(self) -> Plan | ProvisionalPlan:
        """The plan for the last step's shape; provisional before the first step."""
        return self._engine.plan

    @property
    def metrics(self) -> dict[str, float]:
        """The ``recompute/`` metrics of the last finished step; empty before the first."""
        return dict(self._engine.metrics)

    def step(self, batch: Any = None) -> AbstractContextManager[None]:
        """Enclose a forward and its loss, so that a loss outside the model is planned as well.

        Backward may run inside the block or after it. With ``batch``, the step begins here and is
        known by the batch's shapes, rather than at the first call into the model.
        """
        return self._engine.scope("" if batch is None else BATCH, batch)

    def remove(self) -> None:
        """Leave the model as it was found. Outstanding forwards can still run their backward."""
        self._engine.remove()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
