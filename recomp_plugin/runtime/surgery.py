"""Notice that a part of the model has been replaced, at no cost to a step."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


class Surgery:
    def __init__(self) -> None:
        # The ids of the model's modules, and of those among them that have been given a child.
        # The hook is global, so it holds only these, and keeps no forgotten model alive.
        modules = self._modules = set[int]()
        changed = self.changed = set[int]()

        def on_child(parent: nn.Module, *_: Any) -> None:
            if id(parent) in modules:
                changed.add(id(parent))

        hook = register_module_module_registration_hook(on_child)
        self.remove = weakref.finalize(self, hook.remove)

    def watch(self, model: nn.Module) -> None:
        """Call whenever the model has been looked at."""
        self.changed.clear()
        self._modules.clear()
        self._modules.update(map(id, model.modules()))
