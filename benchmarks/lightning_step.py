"""What the callback adds to a Lightning step. Run `python -m benchmarks.lightning_step`.

Nothing is dropped and a CSV logger writes at every step. The cost hardly depends on the size of the
tensors, so it is taken on the smallest workload, where their noise cannot hide it.
"""

import contextlib
import io
import itertools
import logging
import tempfile
import time
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from tabulate import tabulate

from benchmarks.workloads import build
from recomp_plugin import SelectiveRecompute

_ROUNDS, _STEPS = 9, 50


class _Timed(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.workload = build("host-bound")
        self.model = self.workload.model
        self.starts: list[float] = []

    def training_step(self, *_: Any) -> torch.Tensor:
        self.starts.append(time.process_time())
        loss = self.workload.loss()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def step_seconds(callbacks: list[Callback]) -> float:
    """The least process time from one step's start to the next's, in one fit."""
    module = _Timed()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        Trainer(
            accelerator="cpu",
            max_steps=_STEPS,
            callbacks=callbacks,
            logger=CSVLogger(folder),
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
        ).fit(module, range(_STEPS))
    return min(end - start for start, end in itertools.pairwise(module.starts))


def main() -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)
    rounds = [
        (step_seconds([]), step_seconds([SelectiveRecompute(activation_budget="1GiB")]))
        for _ in range(_ROUNDS)
    ]
    plain, logged = (1e3 * min(times) for times in zip(*rounds, strict=True))
    headers = ["Plain, ms", "With the callback, ms", "Added, ms"]
    print(tabulate([(plain, logged, logged - plain)], headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
