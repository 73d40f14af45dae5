"""Notice that a part of the model has been added, removed or replaced.

torch's global hook on new submodules would tell, but compiled graphs are guarded on the number of
such hooks, so every handle that came or went would have other models compiled again.
"""

from __future__ import annotations

from itertools import chain

from torch import nn

from recomp_plugin._torch.modules import children_of


class Surgery:
    def __init__(self, model: nn.Module) -> None:
        # These are held, so that no newcomer can be given the id of one.
        self._modules = list(model.modules())
        self._live_children = [children_of(module).values() for module in self._modules]
        self._ids = self._list_ids()

    def has_happened(self) -> bool:
        return self._list_ids() != self._ids

    def _list_ids(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._live_children)))
