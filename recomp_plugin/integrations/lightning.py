"""The Lightning callback, for both ``lightning.pytorch`` and ``pytorch_lightning``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.integrations.common import check_strategy
from recomp_plugin.model.stand_in import StandIn
from recomp_plugin.report.plan import Plan
from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.step.evaluation import Evaluation
from recomp_plugin.step.evaluator import Evaluator, evaluator_for
from recomp_plugin.step.handle import Handle

_PEAK = "recompute/peak_mib"


# Each namespace checks callbacks against its own class, and lightning installs both.
class SelectiveRecompute(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Recompute cheap activations in backward, and log memory and overhead at every step.

    It takes the keywords of ``Options``. It puts nothing in checkpoints: a resumed run learns its
    plan again in its first step.
    """

    def __init__(
        self,
        policy: str = "selective",
        *,
        memory_budget: int | float | str | None = None,
        activation_budget: int | float | str | None = None,
        max_rho: float = 50,
        cost: str = "time",
        layers: str | type | Sequence[str | type] | None = None,
        engine: str = "auto",
        exact: bool = True,
        offload: str | Path | None = None,
        offload_limit: int | float | str | None = None,
        replayable: str | type | Sequence[str | type] | None = None,
        **unknown: Any,
    ) -> None:
        self.options = Options.from_arguments(locals())
        self._handle: Handle | None = None
        self._evaluator: Evaluator | None = None
        self._stand_ins: list[StandIn] = []
        self._unlogged: dict[str, float] = {}

    @property
    def plan(self) -> Plan | ProvisionalPlan | None:
        """The plan for the last step's shape; None before ``fit``."""
        return self._handle.plan if self._handle else None

    @property
    def metrics(self) -> dict[str, float]:
        """The ``recompute/`` metrics of the last finished step."""
        return self._handle.metrics if self._handle else {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None, "_evaluator": None, "_stand_ins": []}

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Not a Lightning hook: it is the first that the Hugging Face ``Trainer`` calls."""
        raise ConfigError(
            "SelectiveRecompute is the callback for Lightning. Give the Hugging Face Trainer "
            "recomp_plugin.SelectiveRecomputeCallback, which takes the same options."
        )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            check_strategy(trainer.strategy)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Not in setup, where configure_model has not yet built, placed or sharded the model.
        self._detach()
        strategy = trainer.strategy
        handle = self._handle = Handle(
            pl_module,
            self.options,
            lambda: strategy.optimizers,
            outermost=strategy.model,
            every_rank=trainer.world_size > 1,
            holds_gradients=True,
            on_step=self._note,
        )

        def enclose(training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with handle.step(args[0] if args else None):
                return training_step(*args, **kwargs)

        # No pair of hooks encloses training_step alone, where the loss is often computed.
        self._stand_ins.append(StandIn(strategy, "training_step", enclose))
        self._enclose_evaluation(strategy, handle.evaluation)

    def _enclose_evaluation(self, strategy: Any, evaluation: Evaluation) -> None:
        for step in ("validation_step", "test_step"):
            self._stand_ins.append(StandIn(strategy, step, evaluation.enclose))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Outside ``fit``, nothing is attached yet."""
        if not self._stand_ins:
            strategy = trainer.strategy
            self._evaluator = evaluator_for(
                pl_module, self.options, lambda: strategy.optimizers, strategy.model
            )
            if self._evaluator is not None:
                self._enclose_evaluation(strategy, self._evaluator.evaluation)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._evaluator is not None:
            self._detach()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def _note(self, metrics: dict[str, float]) -> None:
        """Of a batch with several backward passes, the one that needs most memory is logged."""
        if metrics[_PEAK] >= self._unlogged.get(_PEAK, 0):
            self._unlogged = metrics

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        metrics, self._unlogged = self._unlogged, {}
        for name, value in metrics.items():
            # A number would be copied to the GPU, and that waits for it.
            scalar = torch.tensor(value, device="cpu")
            # A training_step that takes an iterator demands a batch size, though nothing uses it.
            pl_module.log(name, scalar, on_step=True, on_epoch=False, batch_size=1)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def _detach(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().remove()
        evaluator, self._evaluator, self._unlogged = self._evaluator, None, {}
        if evaluator is not None:
            evaluator.remove()
        if self._handle is not None:
            self._handle.remove()
