"""The callback that ``recomp run`` gives every Hugging Face ``Trainer``."""

from __future__ import annotations

from typing import Any

from recomp_plugin.integrations.transformers import SelectiveRecomputeCallback, calling_trainer
from recomp_plugin.launch.watch import WATCH


class RecompRunCallback(SelectiveRecomputeCallback):
    """It leaves when the script has a callback of its own, which may be added at any time."""

    def __init__(self) -> None:
        super().__init__()
        self.options = WATCH.options

    def _leaves(self) -> bool:
        handler = calling_trainer().callback_handler
        others = [each for each in handler.callbacks if each is not self]
        if WATCH.has_ended or any(isinstance(each, SelectiveRecomputeCallback) for each in others):
            handler.callbacks = others  # A new list, since the Trainer is going through the old.
            return True
        return False

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._leaves():
            super().on_init_end(args, state, control)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._leaves():
            super().on_train_begin(args, state, control)
