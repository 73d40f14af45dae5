"""The errors and the warning that the package raises."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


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
        breakdown: Bytes by use at the lowest-memory plan's peak.
        lower_bound: True for a refusal at setup, where activations are still unknown and
            ``minimum_bytes`` covers static state alone; and while an optimizer's state is unknown.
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


def cannot_rebuild(layer: str, cause: str) -> RebuildError:
    return RebuildError(
        f"Cannot rebuild an activation of layer '{layer}' exactly: {cause}. Make that change after "
        "backward or on a clone, leave this layer out with layers=..., or use policy='none'."
    )


def anchor_changed(layer: str, operator: str, shape: Sequence[int]) -> RebuildError:
    return cannot_rebuild(
        layer,
        f"an input of {operator}, of shape {list(shape)}, was modified by an inplace operation "
        "between forward and backward",
    )


def replay_differs(layer: str, operator: str) -> RebuildError:
    return cannot_rebuild(
        layer,
        f"{operator} gave other bits than in forward, so one of its inputs was modified between "
        "forward and backward, or it is not deterministic, or another thread drew from its "
        "generator",
    )


def engine_changed(layer: str) -> str:
    """The message of an out-of-memory error."""
    return (
        f"CUDA out of memory: a convolution of layer '{layer}' found no room for its workspace as "
        "it was run again in backward, and cuDNN fell back on an engine that may round otherwise. "
        "Set a lower memory_budget, or use a smaller batch."
    )


def logits_gone() -> RebuildError:
    return RebuildError(
        "These logits are not in memory, and the output projection's weight or input has changed "
        "since the forward, so they cannot be made again. Read them before that change, or leave "
        "exact=True."
    )


def saved_tensor_changed(
    layer: str, shape: Sequence[int], found: int, expected: int
) -> RuntimeError:
    """Saved-tensor hooks switch autograd's own check off, so its message is repeated here."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {list(shape)} saved in layer '{layer}' is at version "
        f"{found}; expected version {expected} instead. Change it after backward, or on a clone."
    )
