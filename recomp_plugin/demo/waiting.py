"""Let a short first run show the native engine, whose build would otherwise end with the run."""

from __future__ import annotations

from typing import Any

import lightning as L

from recomp_plugin.config import Options
from recomp_plugin.engines import build


class WaitForEngine(L.Callback):
    """Halfway through the run, waits for a build that is still going on."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def on_train_batch_start(self, trainer: L.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._options.builds and trainer.global_step == trainer.max_steps // 2:
            extension = build.ENGINE.start()
            if not extension.done():
                trainer.print("\nWaiting for the native engine, which is compiled once.")
                extension.exception()  # The plugin reports a failure itself.
