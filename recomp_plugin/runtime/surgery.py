"""Notice that a part of the model has been replaced, at no cost to a step."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


class Surgery:
    def __init__(self) -> None:
        self.is_pending = False
        self._modules: set[int] = set()
        # The hook is global, so it must not keep a forgotten model alive.
        own = weakref.ref(self)

        def on_child(parent: nn.Module, *_: Any) -> None:
            if (surgery := own()) is not None:
                surgery.note_child(parent)

        hook = register_module_module_registration_hook(on_child)
        self.remove = weakref.finalize(self, hook.remove)

    def watch(self, model: nn.Module) -> None:
        """Call whenever the model has been looked at."""
        self._modules, self.is_pending = set(map(id, model.modules())), False

    def note_child(self, parent: nn.Module) -> None:
        self.is_pending |= id(parent) in self._modules
