"""What ``recomp run`` does in one interpreter, from the moment that it has imported torch.

Invariant: the rest of the package is not imported until a model is about to train, so launchers
and data loader workers go without.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from recomp_plugin.launch.watch import WATCH


def start(when_imported: Callable[[str, Callable[[Any], None]], None]) -> None:
    WATCH.start()
    when_imported("torch._dynamo", lambda _: WATCH.follow_compiler())
    when_imported("transformers.trainer", _serve_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", _serve_lightning)


def _serve_transformers(module: Any) -> None:
    original = module.Trainer.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from recomp_plugin.launch.transformers import RecompRunCallback

        original(self, *args, **kwargs)
        self.add_callback(callback := RecompRunCallback())
        callback.on_init_end(self.args, self.state, self.control)

    module.Trainer.__init__ = __init__


def _serve_lightning(module: Any) -> None:
    def with_callback(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            from recomp_plugin.launch.lightning import RecompRunCallback

            if not any(isinstance(callback, RecompRunCallback) for callback in self.callbacks):
                self.callbacks.insert(0, RecompRunCallback())
            return original(self, *args, **kwargs)

        return method

    for name in ("fit", "validate", "test"):
        setattr(module.Trainer, name, with_callback(getattr(module.Trainer, name)))
