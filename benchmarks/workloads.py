"""The models and batches that are measured: unmodified transformers classes with their own loss."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.gpu_models import GPU_MODELS
from benchmarks.parts import Parts, Size, resnet, text


@dataclass
class Workload:
    """A model in train mode, one batch for it, and the blocks that full checkpointing wraps."""

    name: str
    model: nn.Module
    batch: dict[str, torch.Tensor]
    layers: list[nn.Module]
    # Whether forward runs under bf16 autocast.
    autocast: bool = False

    def loss(self) -> torch.Tensor:
        """Run one forward."""
        kind = next(iter(self.batch.values())).device.type
        with torch.autocast(kind, torch.bfloat16) if self.autocast else nullcontext():
            loss: torch.Tensor = self.model(**self.batch).loss
        return loss

    def step(self) -> torch.Tensor:
        """Run one forward and backward, accumulating into the gradients, and return the loss."""
        loss = self.loss()
        loss.backward()
        return loss.detach()

    def zero_gradients(self) -> None:
        """Zero the gradient buffers, allocating them if need be, so that no step pays for them."""
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.zero_()
            elif parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)

    def twin(self) -> "Workload":
        """A copy with its own modules and hooks, on the same weight, gradient and batch memory."""
        shared: dict[int, Any] = {id(self.batch): self.batch}
        for parameter in self.model.parameters():
            # On a GPU an alias would make the loss head wait for a fingerprint of its weight.
            shared[id(parameter)] = parameter
            if parameter.is_cpu:
                alias = shared[id(parameter)] = nn.Parameter(
                    parameter.data, parameter.requires_grad
                )
                alias.grad = parameter.grad
        return copy.deepcopy(self, shared)


def _gpt2(size: Size) -> Parts:
    config = transformers.GPT2Config(
        n_layer=size.layers,
        n_embd=256,
        n_head=4,
        n_positions=max(1024, size.sequence),
        vocab_size=512,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return Parts(model, text(size, config.vocab_size), list(model.transformer.h))


def _llama(
    size: Size,
    *,
    width: int = 256,
    mlp: int = 704,
    heads: int = 4,
    kv_heads: int = 2,
    vocabulary: int = 512,
    autocast: bool = False,
) -> Parts:
    config = transformers.LlamaConfig(
        num_hidden_layers=size.layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=max(2048, size.sequence),
        vocab_size=vocabulary,
        use_cache=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    return Parts(model, text(size, vocabulary), list(model.model.layers), autocast)


def _bert(size: Size) -> Parts:
    config = transformers.BertConfig(
        num_hidden_layers=size.layers,
        hidden_size=256,
        intermediate_size=1024,
        num_attention_heads=4,
        max_position_embeddings=max(512, size.sequence),
        vocab_size=512,
        use_cache=False,
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    batch = text(size, config.vocab_size) | {"labels": torch.randint(2, (size.batch,))}
    return Parts(model, batch, list(model.bert.encoder.layer))


def _distilgpt2(size: Size) -> Parts:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", n_layer=size.layers, use_cache=False
    )
    return Parts(model, text(size, model.config.vocab_size), list(model.transformer.h))


_host_bound = partial(_llama, width=16, mlp=32, heads=2, vocabulary=32)

_WORKLOADS: dict[str, tuple[Callable[[Size], Parts], Size]] = {
    "gpt2-eager": (_gpt2, Size(6, 768, 1)),
    "llama-flash": (_llama, Size(6, 512, 2)),
    "bert": (_bert, Size(6, 512, 2)),
    "resnet50": (resnet, Size(16, 128, 4)),
    "large-vocab": (partial(_llama, width=128, mlp=352, vocabulary=32_000), Size(4, 512, 2)),
    "host-bound": (_host_bound, Size(8, 8, 1)),
    "host-bound-autocast": (partial(_host_bound, autocast=True), Size(8, 8, 1)),
    "distilgpt2": (_distilgpt2, Size(6, 1024, 1)),
    **GPU_MODELS,
}

NAMES = tuple(_WORKLOADS)
MAIN = ("gpt2-eager", "llama-flash", "bert", "resnet50")


def size_of(name: str, **overrides: Any) -> Size:
    """The dimensions of workload `name`, with those of `overrides` that are not None."""
    if name not in _WORKLOADS:
        raise ValueError(f"Unknown workload {name!r}. Choose from: {', '.join(NAMES)}.")
    given = {key: value for key, value in overrides.items() if value is not None}
    for key, value in given.items():
        if value < 1:
            raise ValueError(f"{key} must be at least 1, not {value}.")
    return replace(_WORKLOADS[name][1], **given)


def build(
    name: str,
    *,
    layers: int | None = None,
    sequence: int | None = None,
    batch: int | None = None,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Workload:
    """Build workload `name`. Equal arguments give equal weights and data; torch is left seeded."""
    size = size_of(name, layers=layers, sequence=sequence, batch=batch)
    torch.manual_seed(seed)
    # Made in place, since billions of weights take minutes to draw on the host.
    with torch.device(device):
        model, inputs, blocks, autocast = _WORKLOADS[name][0](size)
    return Workload(name, model.to(device).train(), inputs, blocks, autocast)
