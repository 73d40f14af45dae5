"""A ``lightning.Trainer`` from the ``trainer`` group, writing into the run's Hydra folder."""

from __future__ import annotations

import difflib
import inspect
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from recomp_plugin.errors import ConfigError

# Warnings that the person running the demo can do nothing about.
_NOT_OUR_CASE = (
    ".*does not have many workers",  # the text is in memory
    ".*Experiment logs directory .* exists and is not empty",  # Hydra writes there first
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's own use of a deprecated torch class
)


def build_trainer(
    options: Mapping[str, Any], output_dir: str, callbacks: Sequence[L.Callback]
) -> L.Trainer:
    """Return the trainer, or raise a one-line ``ConfigError`` if Lightning refuses an option."""
    logger = CSVLogger(output_dir, name="", version="")
    fixed: dict[str, Any] = {"logger": logger, "callbacks": list(callbacks)}
    _check_names(options, set(inspect.signature(L.Trainer).parameters) - set(fixed))
    if options.get("enable_progress_bar", True):
        # Lightning prefers rich where it is installed, whose bar shows nothing in a log file.
        fixed["callbacks"].append(TQDMProgressBar())
    # A run shorter than the interval would otherwise leave no metrics.csv.
    interval = min(options["log_every_n_steps"], options["max_steps"])

    for message in _NOT_OUR_CASE:
        warnings.filterwarnings("ignore", message)
    # Deterministic mode would also fill every new tensor with NaN, and inflate the times reported.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # Lightning's banner of devices and tips would bury a one-line error. It goes to the logger of
    # whichever namespace was imported last.
    for namespace in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(f"{namespace}.utilities.rank_zero").setLevel(logging.WARNING)
    try:
        return L.Trainer(**{**options, **fixed, "log_every_n_steps": interval})
    except (MisconfigurationException, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"Lightning refuses the trainer options: {reason}") from error


def samples_needed(trainer: L.Trainer, batch_size: int) -> int:
    """Return how many sequences make the whole run one epoch, so that one bar shows all of it."""
    return trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size * batch_size


def _check_names(options: Mapping[str, Any], accepted: set[str]) -> None:
    for name in options:
        if name not in accepted:
            near = difflib.get_close_matches(str(name), sorted(accepted), n=1)
            raise ConfigError(
                f"Unknown option 'trainer.{name}'. The options are lightning.Trainer's arguments, "
                "less logger and callbacks." + (f" Did you mean trainer.{near[0]}?" if near else "")
            )
