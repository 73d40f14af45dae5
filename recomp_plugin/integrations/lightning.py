"""The Lightning callback, for both ``lightning.pytorch`` and ``pytorch_lightning``."""

from __future__ import annotations

import functools
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from recomp_plugin.config import Options
from recomp_plugin.report.plan import Plan
from recomp_plugin.report.setup import ProvisionalPlan
from recomp_plugin.runtime.handle import Handle
from recomp_plugin.runtime.parallel import refuse

_REFUSED = {
    "DeepSpeedStrategy": "ddp or ModelParallelStrategy",
    "FSDPStrategy": "ModelParallelStrategy with fully_shard",
    "XLAStrategy": "a CPU or CUDA strategy",
    "SingleDeviceXLAStrategy": "a CPU or CUDA strategy",
}


# Each namespace checks callbacks against its own class, and lightning installs both.
class SelectiveRecompute(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Recompute cheap activations in backward, and log memory and overhead at every step.

    It takes the keywords of ``Options``. It puts nothing in checkpoints: a resumed run learns its
    plan again in its first step.
    """

    def __init__(self, policy: str = "selective", **options: Any) -> None:
        self.options = Options.from_keywords({"policy": policy, **options})
        self._handle: Handle | None = None
        self._finished: dict[str, float] | None = None
        self._training_step: tuple[Any, Any] | None = None

    @property
    def plan(self) -> Plan | ProvisionalPlan | None:
        """The plan for the last step's shape; None before ``fit``."""
        return self._handle and self._handle.plan

    @property
    def metrics(self) -> dict[str, float]:
        """The ``recompute/`` metrics of the last finished step."""
        return self._handle.metrics if self._handle else {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None, "_training_step": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for kind in type(trainer.strategy).__mro__ if stage == "fit" else ():
            if kind.__name__ in _REFUSED:
                raise refuse(kind.__name__, _REFUSED[kind.__name__])

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # Not in setup, where configure_model has not yet built, placed or sharded the model.
        self._detach()
        self._handle = Handle(
            pl_module,
            self.options,
            trainer.optimizers,
            outermost=trainer.strategy.model,
            every_rank=trainer.world_size > 1,
            on_step=functools.partial(setattr, self, "_finished"),
        )

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        handle, training_step = self._handle, pl_module.training_step
        if handle is None or self._training_step is not None:
            return

        # No pair of hooks encloses training_step alone, where the loss is often computed.
        @functools.wraps(training_step)
        def enclosed(*args: Any, **kwargs: Any) -> Any:
            with handle.step(batch):
                return training_step(*args, **kwargs)

        self._training_step = pl_module, vars(pl_module).get("training_step")
        vars(pl_module)["training_step"] = enclosed

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._restore_training_step()
        metrics, self._finished = self._finished, None
        for name, value in (metrics or {}).items():
            # A number would be copied to the GPU, and that waits for it.
            pl_module.log(name, torch.tensor(value, device="cpu"), on_step=True, on_epoch=False)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def _restore_training_step(self) -> None:
        if self._training_step is not None:
            (module, own), self._training_step = self._training_step, None
            vars(module).pop("training_step", None)
            if own is not None:
                vars(module)["training_step"] = own

    def _detach(self) -> None:
        self._restore_training_step()
        if self._handle is not None:
            self._handle.remove()
