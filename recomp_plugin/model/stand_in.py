"""Stand in for one method of one object, leaving its class and all other objects as they are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from recomp_plugin._torch.compiler import never_compile


class StandIn:
    """Calls ``around`` with the original method, and then the call's own arguments."""

    # By this, code that cannot import the class knows to look at ``original``.
    stands_in = True

    def __init__(self, host: object, method: str, around: Callable[..., Any] | None) -> None:
        self._host, self._method = host, method
        self.around = around
        self.original: Callable[..., Any] = getattr(host, method)
        self.was_own = method in vars(host)
        # Hosts read the signature of forward, for instance to pick a dataset's columns.
        functools.update_wrapper(self, self.original, updated=())
        self.is_removed = False
        vars(host)[method] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.original(*args, **kwargs)
        return self.around(self.original, *args, **kwargs)

    never_compile(__call__, callees=False)

    def __getattr__(self, name: str) -> Any:
        """``torch.export`` and TorchScript read ``forward`` as a function."""
        if name in ("__code__", "__globals__", "__closure__"):
            return getattr(self.original, name)
        raise AttributeError(name)

    @property
    def is_in_place(self) -> bool:
        return vars(self._host).get(self._method) is self

    def remove(self) -> None:
        """Put the original back. Under a later stand-in, only pass calls on until that one goes."""
        self.around, self.is_removed = None, True
        attributes, method = vars(self._host), self._method
        while isinstance(top := attributes.get(method), StandIn) and top.is_removed:
            del attributes[method]
            if top.was_own:
                attributes[method] = top.original

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles get the plain method, and load without this package."""
        if self.was_own:
            return operator.getitem, ((self.original,), 0)
        return getattr, (self._host, self._method)
