"""What the rest of the package may ask of one way of spreading a model over ranks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.patching import PatchGroup
from recomp_plugin.config import Options
from recomp_plugin.devices import Device
from recomp_plugin.tape.tape import Tape


class Partition(NamedTuple):
    """Of a strategy that takes the gradients, and steps copies of this rank's share of weights."""

    optimizer: Optimizer
    # Its parameter groups as they are stepped, one at a time, with those copies in them.
    groups: Sequence[Mapping[str, Any]]
    # The optimizers that it stands for.
    replaced: Sequence[Optimizer]
    # How much of ``lasting_bytes`` and ``step_bytes`` is gradients.
    gradient_bytes: int
    # What it holds during the optimizer's own step, and the most at any other time of an update.
    stepping_bytes: int
    update_bytes: int


class Strategy:
    """The defaults are those of a strategy that holds nothing and changes no layer."""

    # What it needs patched while the model is attached, in a distributed run.
    patches: PatchGroup | None = None
    # Whether it frees gathered weights and fills them again.
    regathers_weights = False
    # If it is set, every save and anchor can be parked, and this is called after every layer with
    # the step's tape, the layer and its output.
    after_layer: Callable[[Tape, nn.Module, Any], None] | None = None
    # Whether ranks may differ in which layers they run again as a whole.
    allows_checkpoints = True

    def __init__(self, options: Options) -> None:
        self.options = options

    def inspect(self, outermost: nn.Module, modules: Sequence[nn.Module], layers: Named) -> bool:
        """Look at the model as it is now, and return whether this strategy spreads it."""
        raise NotImplementedError

    def close(self) -> None:
        """The model has been detached."""

    def may_come_later(self) -> bool:
        """Whether it may yet partition a model that is too large as a whole."""
        return False

    def fit_layers(self, layers: Named) -> Named:
        """The layers to wrap in place of ``layers``."""
        return layers

    def stamp(self) -> Hashable:
        """Changes when its buffers may have."""
        return None

    def shards(self) -> dict[int, Tensor]:
        """By id, the parameters that stand in for this rank's own while a module runs."""
        return {}

    def partition(self, device: Device) -> Partition | None:
        return None

    def computing_device(self) -> torch.device | None:
        """The device that computes, if the parameters are kept elsewhere."""
        return None

    def pins_gradients(self) -> bool:
        """Whether setting gradients to None frees nothing."""
        return False

    def lasting_bytes(self, gradient_bytes: int) -> int:
        """Buffers that are there throughout training."""
        return 0

    def renews_buffers(self) -> bool:
        """Whether a forward to come will free what lasts, and allocate it again."""
        return False

    def step_bytes(self, device: Device) -> int:
        """The most that it holds beside those during a step."""
        return 0

    def present_step_bytes(self) -> int:
        """How much of ``step_bytes`` is held now."""
        return 0

    def bytes_after_backward(self) -> int:
        """How much of ``step_bytes`` a backward that has just ended has left for the update."""
        return 0

    def frees_step_bytes(self) -> bool:
        """Whether the optimizer's step finds ``step_bytes`` free."""
        return True

    def process_groups(self) -> Sequence[Any]:
        """Those that it spreads the model over, in the same order on every rank."""
        raise NotImplementedError

    def takes_equal_steps(self) -> bool:
        """Whether every rank takes as many steps."""
        return True

    def synchronises_now(self, has_stepped: bool) -> bool:
        """Whether every rank is sure to be taking the step that has just ended."""
        return True

    def note_agreement(self) -> None:
        """The ranks are comparing their budgets."""
