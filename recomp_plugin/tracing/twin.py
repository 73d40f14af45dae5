"""Copy a model without its data, so that running the copy leaves the original as it is."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from recomp_plugin._torch import compiler
from recomp_plugin._torch.modules import HOOK_TABLES, HOST_TIES
from recomp_plugin._torch.tensors import tensors_in


class Twin:
    """``twin(x)`` is ``x`` with each module and tensor in it replaced by the copy's."""

    def __init__(self, model: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> None:
        self._stand_in = stand_in
        self._memo: dict[int, Any] = {}
        modules = list(model.modules())
        for module in reversed(modules):
            eager = compiler.eager_module(module)
            self._memo.setdefault(id(eager), object.__new__(type(eager)))
            self._memo[id(module)] = self._memo[id(eager)]
            self._replace_tensors(vars(module))
        for module in modules:
            if compiler.eager_module(module) is module:
                state = {name: self._attribute(name, v) for name, v in vars(module).items()}
                vars(self._memo[id(module)]).update(state)

    def __call__(self, item: Any) -> Any:
        self._replace_tensors(item)
        return copy.deepcopy(item, self._memo)

    def _replace_tensors(self, item: Any) -> None:
        for tensor in tensors_in(item):
            if id(tensor) not in self._memo:
                self._memo[id(tensor)] = self._stand_in(tensor)

    def _attribute(self, name: str, value: Any) -> Any:
        if name in HOST_TIES:
            return None
        if name in HOOK_TABLES:
            value = OrderedDict((key, hook) for key, hook in value.items() if self._owns(hook))
        if isinstance(value, dict | set) and not value:
            return copy.copy(value)
        try:
            return copy.deepcopy(_bare(value), self._memo)
        except Exception:  # A lock, a file or a process group, which a forward only reads.
            return value

    def _owns(self, hook: Any) -> bool:
        """A model's own methods and torch's reparametrisations run; observers must not."""
        is_method = id(getattr(hook, "__self__", None)) in self._memo
        return is_method or type(hook).__module__.startswith("torch.nn.utils.")


def _bare(function: Any) -> Any:
    """Without this package's wrapper and the compiler's, in whichever order they were applied."""
    function = compiler.eager_function(function)
    return _bare(function.original) if hasattr(type(function), "stands_in") else function
