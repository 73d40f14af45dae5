"""The one validated set of options behind the callbacks, ``attach`` and Hydra."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from recomp_plugin.errors import ConfigError
from recomp_plugin.policies import POLICIES, Drops, Policy
from recomp_plugin.sizes import Size, parse_size

COSTS = ("time", "flops")
ENGINES = AUTO, NATIVE, PYTHON = "auto", "native", "python"
HOST = "host"


@dataclass(frozen=True)
class Options:
    """What to drop and how much memory a step may use. Bad values raise ``ConfigError``."""

    policy: str = "selective"
    memory_budget: int | float | str | None = None
    activation_budget: int | float | str | None = None
    max_rho: float = 50
    cost: str = "time"
    layers: str | type | Iterable[str | type] | None = None
    engine: str = AUTO
    exact: bool = True
    offload: str | os.PathLike[str] | None = None
    offload_limit: int | float | str | None = None
    replayable: str | type | Iterable[str | type] | None = None

    def __post_init__(self) -> None:
        for option, accepted in (("policy", tuple(POLICIES)), ("cost", COSTS), ("engine", ENGINES)):
            value = getattr(self, option)
            if value not in accepted:
                raise ConfigError(f"{option}={value!r} is unknown. Use one of: {_list(accepted)}.")
        rho: Any = self.max_rho
        if isinstance(rho, bool) or not isinstance(rho, numbers.Real) or not float(rho) >= 0:
            raise ConfigError(
                f"max_rho={rho!r} is not accepted. Give a non-negative number of FLOPs per byte "
                "(0 or more; the default is 50)."
            )
        if isinstance(self.memory_budget, str) and self.memory_budget.strip().lower() == AUTO:
            object.__setattr__(self, "memory_budget", AUTO)
        self.size("memory_budget")
        self.size("activation_budget")
        if self.layers is not None:
            object.__setattr__(self, "layers", _selectors(self.layers))
        if not isinstance(self.exact, bool):
            raise ConfigError(f"exact={self.exact!r} is not accepted. Give True or False.")
        self._check_offload()
        if self.replayable is not None:
            object.__setattr__(self, "replayable", _vouched(self.replayable))

    def _check_offload(self) -> None:
        if self.size("offload_limit") and self.offload is None:
            raise ConfigError("offload_limit needs offload: set that to 'host' or to a folder.")
        if self.offload is None:
            return
        if not isinstance(self.offload, str | os.PathLike) or not os.fspath(self.offload):
            raise ConfigError(f"offload={self.offload!r} is not accepted. Give 'host' or a folder.")
        if self.rules.has_segments:
            raise ConfigError(
                f"policy='{self.policy}' drops the layer inputs that offload would move. Use "
                "policy='selective' or 'full' with offload."
            )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Options:
        """From the ``locals()`` of a function that spells them out, and takes ``unknown``."""
        given = {field.name: arguments[field.name] for field in fields(cls)}
        return cls.from_keywords(given | arguments["unknown"])

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        """Build options from ``**kwargs``, naming the accepted ones if a key is unknown."""
        accepted = [field.name for field in fields(cls)]
        for key in keywords:
            if key not in accepted:
                raise ConfigError(f"Unknown option {key!r}. The options are: {_list(accepted)}.")
        return cls(**keywords)

    @cached_property
    def has_budget(self) -> bool:
        return self.memory_budget is not None or self.activation_budget is not None

    @property
    def has_sized_budget(self) -> bool:
        """Whether a step can be refused. Under ``"auto"`` the device's own limit is all."""
        return self.memory_budget not in (None, AUTO) or self.activation_budget is not None

    @property
    def rules(self) -> Policy:
        """What ``policy`` stands for."""
        return POLICIES[self.policy]

    @property
    def builds(self) -> bool:
        """Whether the native engine is wanted. A policy that drops nothing records nothing."""
        return self.engine != PYTHON and self.rules.recomputes

    @cached_property
    def offloads(self) -> bool:
        return self.offload is not None and self.rules.recomputes

    @property
    def drops(self) -> Drops:
        """What a layer drops when memory does not ask for more."""
        return Drops.NOTHING if self.rules.searches and self.has_budget else self.rules.drops

    @property
    def selectors(self) -> tuple[str | type, ...]:
        """The classes and name patterns of ``layers``; empty when layers are to be found."""
        return () if self.layers is None else _selectors(self.layers)

    @property
    def vouched(self) -> tuple[str | type, ...]:
        """The classes and names of ``replayable``."""
        return () if self.replayable is None else _vouched(self.replayable)

    def under(self, policy: str) -> Options:
        """The same options as far as they go with another policy."""
        if POLICIES[policy].has_segments:
            return replace(self, policy=policy, offload=None, offload_limit=None)
        return replace(self, policy=policy)

    def size(self, option: str) -> Size | None:
        """Return a budget or ``offload_limit``, parsed. ``"auto"`` has no size."""
        value = getattr(self, option)
        if option == "memory_budget" and isinstance(value, str) and value == AUTO:
            return None
        return None if value is None else parse_size(value, option)


def _list(names: Iterable[str]) -> str:
    return ", ".join(names)


def _as_tuple(given: Any) -> tuple[Any, ...]:
    single = isinstance(given, str | type) or not isinstance(given, Iterable)
    return (given,) if single else tuple(given)


def _vouched(replayable: Any) -> tuple[str | type, ...]:
    found = _as_tuple(replayable)
    for item in found:
        is_function = isinstance(item, type) and hasattr(item, "backward")
        if not is_function and not (isinstance(item, str) and item):
            raise ConfigError(
                f"replayable={item!r} is not accepted. Give autograd.Function classes, or names "
                "such as 'my_package', 'my_package.ops.MyFunction' or 'my_ops::my_operator'."
            )
    return found


def _selectors(layers: Any) -> tuple[str | type, ...]:
    found = _as_tuple(layers)
    if not found or not all(isinstance(item, str | type) and item != "" for item in found):
        shown = ", ".join(sorted({type(item).__name__ for item in found})) or "nothing"
        raise ConfigError(
            "layers takes module classes, class names or name patterns such as 'model.layers.*', "
            f"alone or in a list, but got: {shown}. Leave it out to have the layers found."
        )
    return found
