"""The callback for the Hugging Face ``Trainer``."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recomp_plugin.config import Options
from recomp_plugin.errors import ConfigError
from recomp_plugin.integrations.common import check_accelerator, unwrap_optimizers
from recomp_plugin.model.stand_in import StandIn
from recomp_plugin.report.plan import Plan
from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.step.evaluator import Evaluator, evaluator_for
from recomp_plugin.step.handle import Handle

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "SelectiveRecomputeCallback needs transformers, whose Trainer needs Accelerate: "
        "pip install 'recomp-plugin[transformers,accelerate]'."
    ) from error


class SelectiveRecomputeCallback(TrainerCallback):
    """Recompute cheap activations in backward, and log memory and overhead beside the loss.

    It takes the keywords of ``Options``, and puts nothing in checkpoints.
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
        self._stand_ins: list[StandIn] = []

    @property
    def plan(self) -> Plan | ProvisionalPlan | None:
        """The plan for the last step's shape; None before ``train``."""
        return self._handle.plan if self._handle else None

    @property
    def metrics(self) -> dict[str, float]:
        """The ``recompute/`` metrics of the last finished step."""
        return self._handle.metrics if self._handle else {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None, "_stand_ins": []}

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _follow_evaluations(calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._detach()
        trainer = calling_trainer()
        check_accelerator(trainer.accelerator)
        self._handle = Handle(
            trainer.model,
            self.options,
            unwrap_optimizers(trainer.optimizer),
            outermost=trainer.model_wrapped,
            every_rank=args.world_size > 1,
            holds_gradients=args.gradient_accumulation_steps > 1,
        )
        self._stand_ins = [
            StandIn(trainer, "compute_loss", self._compute_loss),
            StandIn(trainer, "training_step", self._training_step),
            StandIn(trainer, "log", self._log),
            StandIn(trainer, "prediction_step", self._handle.evaluation.enclose),
        ]
        _follow_evaluations(trainer)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._detach()

    def _compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._handle is None or not torch.is_grad_enabled():  # Evaluation calls it too.
            return original(*args, **kwargs)
        with self._handle.step(args[1] if len(args) > 1 else kwargs.get("inputs")):
            return original(*args, **kwargs)

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException:  # The Trainer has no hook for a run that fails.
            self._detach()
            raise

    def _log(self, original: Callable[..., Any], logs: Any, *args: Any, **kwargs: Any) -> Any:
        # on_log comes too late: log_history and the reporting integrations have been served.
        return original({**logs, **self.metrics} if "loss" in logs else logs, *args, **kwargs)

    def _detach(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().remove()
        if self._handle is not None:
            self._handle.remove()


def _follow_evaluations(trainer: Any) -> None:
    """No hook comes before an evaluation, and one may run before ``train`` or after it."""
    if "evaluation_loop" not in vars(trainer):
        trainer.evaluation_loop = _EvaluationLoop(trainer)


class _EvaluationLoop:
    """It stays for the Trainer's life, so unlike a ``StandIn`` it must not keep that alive."""

    def __init__(self, trainer: Any) -> None:
        self._trainer: Callable[[], Any] = weakref.ref(trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer()
        original = partial(type(trainer).evaluation_loop, trainer)
        return _evaluation_loop(trainer, original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._trainer(), "evaluation_loop")


def _evaluation_loop(trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    callbacks = trainer.callback_handler.callbacks
    own = [each for each in callbacks if isinstance(each, SelectiveRecomputeCallback)]
    if not own:
        return original(*args, **kwargs)
    attached: list[Evaluator | None] = []

    def prediction_step(step: Callable[..., Any], model: Any, *rest: Any, **named: Any) -> Any:
        if not attached:  # Only by now has the loop placed and wrapped the model.
            optimizers = [] if trainer.optimizer is None else trainer.optimizer
            listed = partial(unwrap_optimizers, optimizers)
            attached.append(evaluator_for(trainer.model, own[-1].options, listed, model))
        if attached[0] is None:
            return step(model, *rest, **named)
        return attached[0].evaluation.enclose(step, model, *rest, **named)

    stand_in = StandIn(trainer, "prediction_step", prediction_step)
    try:
        return original(*args, **kwargs)
    finally:
        stand_in.remove()
        for evaluator in filter(None, attached):
            evaluator.remove()


def calling_trainer() -> Any:
    """Callbacks are given neither the Trainer nor the model as DDP wraps it."""
    frame = inspect.currentframe()
    # This frame's own locals would make a cycle that holds the Trainer.
    while frame is not None and (frame := frame.f_back) is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
    raise ConfigError(
        "SelectiveRecomputeCallback was not called by a transformers.Trainer. In any other loop, "
        "use recomp_plugin.attach."
    )
