"""What a forecast assumes of a run beside its model and batch, and its static state."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recomp_plugin._torch.modules import Named
from recomp_plugin.budget.optimizers import bytes_on, state_bytes, step_bytes
from recomp_plugin.config import AUTO, Options
from recomp_plugin.devices import CPU, Device, device_for
from recomp_plugin.devices.imagined import CONTEXT_BYTES, IMAGINED_CUDA
from recomp_plugin.errors import ConfigError
from recomp_plugin.offline.adapters import QUANTISATIONS
from recomp_plugin.report.forecast import Footprint
from recomp_plugin.sizes import Size, format_bytes

OPTIMIZERS = ADAMW, ADAMW_8BIT, SGD = "adamw", "adamw8bit", "sgd"
_DEVICES = {"cpu": CPU, "cuda": IMAGINED_CUDA}
# 8-bit Adam has a scale for each block of either moment, and leaves small tensors in 32 bits.
_BLOCK, _LEAST_QUANTISED = 256, 4096


@dataclass(frozen=True)
class Setup:
    device: str = "cpu"
    lora: int | None = None
    quantize: str | None = None
    shards: int = 1
    optimizer: Optimizer | str = ADAMW

    def __post_init__(self) -> None:
        choices = {"device": _DEVICES, "quantize": (*QUANTISATIONS, None), "optimizer": OPTIMIZERS}
        for name, accepted in choices.items():
            value = getattr(self, name)
            if not isinstance(value, Optimizer) and value not in tuple(accepted):
                listing = ", ".join(filter(None, accepted))
                raise ConfigError(f"{name}={value!r} is unknown. Use one of: {listing}.")
        for name, count in (
            ("lora", 1 if self.lora is None else self.lora),
            ("shards", self.shards),
        ):
            if type(count) is not int or count < 1:
                raise ConfigError(f"{name}={count!r} is not accepted. Give a whole number from 1.")
        if self.quantize and not self.lora:
            raise ConfigError("Quantised weights cannot be trained. Add LoRA, as in --lora 16.")
        if self.lora and isinstance(self.optimizer, Optimizer):
            raise ConfigError(
                f"That optimizer does not know LoRA's weights. Name one: {', '.join(OPTIMIZERS)}."
            )

    @property
    def imagined(self) -> Device:
        return _DEVICES[self.device]

    def footprint(self, model: nn.Module, layers: Named, options: Options) -> Footprint:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        state, step = self._optimizer_bytes(trained)
        static = {
            "weights": _bytes([*model.parameters(), *model.buffers()]),
            "gradients": _bytes(trained),
            "optimizer": state,
        }
        assumed = [self._per_parameter(model, trained, static)]
        static = {name: -(-size // self.shards) for name, size in static.items()}
        if self.shards > 1:
            static["communication buffers"] = _gathered_bytes(model, layers)
            assumed.append(f"FSDP2 shards them by layer over {self.shards} devices.")
        memory, activations = (self._size(options, name, trained) for name in _BUDGETS)
        reserve = 0
        if self.device == "cuda":
            margin = self.imagined.margin
            if memory is not None:
                reserve = CONTEXT_BYTES + int(max(0, memory - CONTEXT_BYTES) * margin)
            assumed.append(
                f"Of a card's memory, {format_bytes(CONTEXT_BYTES)} is left for the CUDA context, "
                f"and {margin:.0%} of the rest for fragmentation."
            )
        else:
            assumed.append("Kernels are a CPU's; nothing is left for a context or fragmentation.")
        margin = self.imagined.prediction_margin
        return Footprint(static, step // self.shards, memory, activations, reserve, margin, assumed)

    def _size(self, options: Options, name: str, trained: list[nn.Parameter]) -> int | None:
        size = Size(1, is_share=True) if getattr(options, name) == AUTO else options.size(name)
        if size is None or not size.is_share:
            return None if size is None else size.resolve(0)
        where = trained[0].device if trained else torch.device("cpu")
        if self.device == "cuda" and where.type != "cuda":
            raise ConfigError(f"{name} is a share of a GPU that is not here. Give a size.")
        return size.resolve(device_for(where).memory().capacity)

    def _optimizer_bytes(self, trained: list[nn.Parameter]) -> tuple[int, int]:
        """Its state, and what its step allocates."""
        optimizer, is_cuda = self.optimizer, self.device == "cuda"
        if not trained:
            return 0, 0
        if optimizer == ADAMW_8BIT:
            counts = [parameter.numel() for parameter in trained]
            return sum(
                8 * n if n < _LEAST_QUANTISED else 2 * n + 8 * n // _BLOCK for n in counts
            ), 0
        if isinstance(optimizer, str):
            optimizer = (torch.optim.AdamW if optimizer == ADAMW else torch.optim.SGD)(trained)
            optimizer.param_groups[0]["fused"] = is_cuda
        where = trained[0].device
        return state_bytes(optimizer, where)[1], step_bytes(optimizer, where)

    def _per_parameter(
        self, model: nn.Module, trained: list[nn.Parameter], static: dict[str, int]
    ) -> str:
        count = max(1, sum(parameter.numel() for parameter in trained))
        own = [_bytes(trained) / count, static["gradients"] / count, static["optimizer"] / count]
        kind = self.optimizer if isinstance(self.optimizer, str) else type(self.optimizer).__name__
        fused = "fused " * (self.device == "cuda" and self.optimizer == ADAMW)
        text = (
            f"{sum(own):.3g} bytes per trained parameter: {own[0]:.3g} weight, {own[1]:.3g} "
            f"gradient, {own[2]:.3g} {fused}{kind} state, no master copy."
        )
        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        widths = sorted({p.itemsize for p in frozen if p.is_floating_point()})
        if self.quantize:
            text += f" {'0.56' if self.quantize == 'nf4' else '1'} per {self.quantize} weight."
        if widths:
            text += (
                f" {' or '.join(map(str, widths))} per {'other ' * bool(self.quantize)}frozen one."
            )
        return text


_BUDGETS = "memory_budget", "activation_budget"


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(bytes_on(tensor.device, [tensor]) for tensor in tensors)


def _gathered_bytes(model: nn.Module, layers: Named) -> int:
    """The root group and two layers are gathered at a time, each through a buffer of its size."""

    def sizes(parameters: list[nn.Parameter]) -> tuple[int, int]:
        return _bytes(parameters), _bytes(p for p in parameters if p.requires_grad)

    inside = {id(p) for _, layer in layers for p in layer.parameters()}
    root, root_gradients = sizes([p for p in model.parameters() if id(p) not in inside])
    layer, gradients = max(sizes(list(each.parameters())) for _, each in layers)
    return max(2 * root + 2 * layer + max(layer, 2 * gradients), root + 2 * root_gradients)
