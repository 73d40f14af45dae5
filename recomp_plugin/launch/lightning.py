"""The callback that ``recomp run`` gives every Lightning ``Trainer``."""

from __future__ import annotations

from typing import Any

from recomp_plugin.integrations.lightning import SelectiveRecompute
from recomp_plugin.launch.watch import WATCH


class RecompRunCallback(SelectiveRecompute):
    """It does nothing beside a callback of the script's own, which may be added at any time."""

    def __init__(self) -> None:
        super().__init__()
        self.options = WATCH.options

    def _is_wanted(self, trainer: Any) -> bool:
        found = [each for each in trainer.callbacks if isinstance(each, SelectiveRecompute)]
        return found == [self] and not WATCH.has_ended

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_wanted(trainer):
            super().on_fit_start(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_wanted(trainer):
            super().on_validation_start(trainer, pl_module)

    on_test_start = on_validation_start
