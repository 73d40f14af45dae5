"""All the strategies that spread one model over ranks, taken together."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.patching import PatchGroup
from recomp_plugin.config import Options
from recomp_plugin.devices import Device
from recomp_plugin.errors import BudgetError
from recomp_plugin.parallel import agreement, refusals
from recomp_plugin.parallel.ddp import Ddp
from recomp_plugin.parallel.deepspeed import DeepSpeed
from recomp_plugin.parallel.fsdp2 import Fsdp2
from recomp_plugin.parallel.strategy import Partition, Strategy
from recomp_plugin.parallel.tensor_parallel import TensorParallel

STRATEGIES: list[Callable[[Options], Strategy]] = [
    Ddp,
    DeepSpeed,
    Fsdp2,
    TensorParallel,
]


class Parallelism:
    """The model may be wrapped or sharded after this is made."""

    def __init__(self, outermost: nn.Module, options: Options, every_rank: bool = False) -> None:
        """``every_rank`` is the host's word that all ranks train this model in step."""
        self._outermost = outermost
        self._options = options
        self._every_rank = every_rank
        self._strategies = [strategy(options) for strategy in STRATEGIES]
        self._used: list[Strategy] = []
        self._layers: Named = []
        self._releases: dict[PatchGroup, Callable[[], object]] = {}
        self._stepped = self._closed = False
        # A refusal that waits for a step in which the ranks can agree.
        self._refusal: BudgetError | None = None
        self.inspect()

    def inspect(self) -> None:
        """Look at the model as it is now, and refuse what cannot be kept exact."""
        modules = list(self._outermost.modules())
        refusals.check_classes(modules)
        self._used = [
            s for s in self._strategies if s.inspect(self._outermost, modules, self._layers)
        ]
        self.regathers_weights = any(strategy.regathers_weights for strategy in self._used)
        self.after_layer = next(filter(None, (each.after_layer for each in self._used)), None)
        self.allows_checkpoints = all(strategy.allows_checkpoints for strategy in self._used)
        self.pins_gradients = any(strategy.pins_gradients() for strategy in self._used)
        together = self._every_rank or bool(self._used)
        self.agrees = together and self._options.has_sized_budget and agreement.has_other_ranks()
        for strategy in self._strategies if agreement.is_distributed() and not self._closed else ():
            group = strategy.patches
            if group is not None and group not in self._releases:
                group.hold(id(self))
                self._releases[group] = weakref.finalize(self, group.release, id(self))

    def close(self) -> None:
        self._closed = True
        for release in self._releases.values():
            release()
        for strategy in self._strategies:
            strategy.close()

    def may_be_partitioned(self) -> bool:
        """Whether the static state, as it is now, says nothing of a budget."""
        is_open = not (self._stepped or self._used)
        return is_open and any(strategy.may_come_later() for strategy in self._strategies)

    def fit_layers(self, model: nn.Module, layers: Named) -> Named:
        """The layers to wrap in place of ``layers``, which sharding may have cut across."""
        whole = self._layers = layers or [("", model)]
        for strategy in self._used:
            self._layers = strategy.fit_layers(self._layers)
        return layers if self._layers is whole else self._layers

    def stamp(self, at_step: bool = False) -> Hashable:
        """Changes when the buffers may have; always at the first step, after a late ``prepare``."""
        self._stepped |= at_step
        return self._stepped, *[s.stamp() for s in self._strategies if self._releases]

    def parameters(self, model: nn.Module) -> list[Tensor]:
        """This rank's own parameters, also while gathered ones stand in for them."""
        shards = {key: own for strategy in self._used for key, own in strategy.shards().items()}
        return [shards.get(id(parameter), parameter) for parameter in model.parameters()]

    def partition(self, device: Device) -> Partition | None:
        return next(filter(None, (strategy.partition(device) for strategy in self._used)), None)

    def computing_device(self) -> torch.device | None:
        return next(filter(None, (strategy.computing_device() for strategy in self._used)), None)

    def lasting_bytes(self, gradient_bytes: int) -> int:
        return sum(strategy.lasting_bytes(gradient_bytes) for strategy in self._used)

    def renews_buffers(self) -> bool:
        return any(strategy.renews_buffers() for strategy in self._used)

    def step_bytes(self, device: Device) -> tuple[int, int]:
        """The most that is held during a step, and how much of that the optimizer finds free."""
        sizes = [(s.step_bytes(device), s.frees_step_bytes()) for s in self._used]
        return sum(size for size, _ in sizes), sum(size * frees for size, frees in sizes)

    def present_step_bytes(self) -> int:
        return sum(strategy.present_step_bytes() for strategy in self._used) if self._used else 0

    def bytes_after_backward(self) -> int:
        return sum(strategy.bytes_after_backward() for strategy in self._used)

    def agree(
        self, refusal: BudgetError | None, minimums: Mapping[str, int], device: torch.device
    ) -> BudgetError | None:
        """The refusal to raise now. Under ``no_sync`` one waits for the next synchronised step."""
        refusal, self._refusal = self._refusal or refusal, None
        if not self.agrees or not all(strategy.takes_equal_steps() for strategy in self._used):
            return refusal
        if not all(strategy.synchronises_now(self._stepped) for strategy in self._used):
            self._refusal = refusal
            return None
        for strategy in self._used:
            strategy.note_agreement()
        groups = [group for strategy in self._used for group in strategy.process_groups()]
        # A host that has yet to wrap the model will do so over all ranks.
        distinct = [g for g in dict.fromkeys(groups or [dist.group.WORLD]) if g and g.size() > 1]
        return agreement.worst_refusal(refusal, minimums, distinct, device)
