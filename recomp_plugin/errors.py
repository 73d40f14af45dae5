"""The errors and the warning that the package raises."""

from __future__ import annotations

from collections.abc import Mapping


class ConfigError(ValueError):
    """An option, an input or a training setup that cannot be used as given."""


class RebuildError(RuntimeError):
    """Backward needs a tensor that can no longer be rebuilt exactly."""


class BudgetError(RuntimeError):
    """A budget that no plan can meet.

    Attributes:
        minimum_bytes: The smallest value of the failed option at which a fresh run fits the
            shapes seen so far.
        option: The failed option, ``"memory_budget"`` or ``"activation_budget"``.
        breakdown: Bytes by use at the leanest plan's peak.
        lower_bound: True for a refusal at setup, where activations are still unknown and
            ``minimum_bytes`` covers static state alone.
    """

    def __init__(
        self,
        message: str,
        minimum_bytes: int = 0,
        option: str = "memory_budget",
        breakdown: Mapping[str, int] | None = None,
        lower_bound: bool = False,
    ) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes
        self.option = option
        self.breakdown = dict(breakdown or {})
        self.lower_bound = lower_bound


class RecomputeWarning(UserWarning):
    """Training goes on and stays exact, but not quite as the options asked."""
