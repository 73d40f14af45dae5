"""What ``attach`` returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from recomp_plugin.budget.updates import weakly
from recomp_plugin.config import Options
from recomp_plugin.model.layers import inside_compiler
from recomp_plugin.model.models import check_model, layers_of
from recomp_plugin.model.wrapper import owners_within
from recomp_plugin.parallel.notices import announce
from recomp_plugin.parallel.parallelism import Parallelism
from recomp_plugin.report.plan import Plan
from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.step.controller import Controller
from recomp_plugin.step.inspection import ONE_LAYER, inspect_model
from recomp_plugin.step.listeners import attach_listeners
from recomp_plugin.step.reporter import PerUpdate
from recomp_plugin.step.session import Session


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
        holds_gradients: bool = False,
        on_step: Callable[[dict[str, float]], None] | None = None,
        log: Callable[..., None] | None = None,
        is_last: Callable[[], bool] | None = None,
    ) -> None:
        """``outermost`` is the host's wrapper around ``model``, such as DDP, if there is one.

        A host whose optimizers may come later, or be replaced, gives a function that lists them.
        It says ``holds_gradients`` if it accumulates them, or clears them after the next forward.
        Each step's metrics go to ``on_step``; or to ``log``, with the updates so far as ``step``.
        ``is_last`` says whether an update follows the step, and the others are then not logged.
        """
        check_model(model)
        others = [other for listener in attach_listeners for other in listener(model, options)]
        outermost = model if outermost is None else outermost
        parallel = Parallelism(outermost, options, every_rank)
        try:
            layers = parallel.fit_layers(model, layers_of(model, options.selectors))
            layers = inside_compiler(layers)
            listed = optimizers if callable(optimizers) else weakly(optimizers)
            controller = Controller(model, options, listed, parallel, layers, holds_gradients)
        except BaseException:
            parallel.close()
            raise
        if others:
            controller.guard.count_too(others)
        for owner in owners_within(model):
            owner.remove()
            controller.notices.warn(
                "twice", "This model was already attached; the new options replace the old."
            )
        if not layers:
            controller.notices.warn("one layer", ONE_LAYER)
        self._provisional = inspect_model(controller, layers)
        announce(self._provisional.summary)
        self._reporter, updates = controller.reporter, controller.guard.updates
        self._reporter.on_step = on_step
        if log is not None:
            self._reporter.on_step = PerUpdate(log, updates.count, is_last).note
        self._session = Session(controller, layers)
        self.evaluation = self._session.evaluation

    @property
    def plan(self) -> Plan | ProvisionalPlan:
        """The plan for the last step's shape; provisional before the first step."""
        return self._reporter.plan or self._provisional

    @property
    def metrics(self) -> dict[str, float]:
        """The ``recompute/`` metrics of the last finished step; empty before the first."""
        return dict(self._reporter.metrics)

    def step(self, batch: Any = None) -> AbstractContextManager[None]:
        """Enclose a forward and its loss, so that a loss outside the model is planned as well.

        Backward may run inside the block or after it. With ``batch``, the step begins here and is
        known by the batch's shapes, rather than at the first call into the model. Entered
        without gradients, it encloses an evaluation.
        """
        return self._session.scope(batch)

    def remove(self) -> None:
        """Leave the model as it was found. Outstanding forwards can still run their backward."""
        self._session.remove()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
