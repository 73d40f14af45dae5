"""The `gpu` suite's models: public architectures at their real widths, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.parts import Parts, Size, images, resnet, text

_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
_LLAMA_1B = _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
_LLAMA_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336}
_QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}


def _decoder(
    kind: str, widths: dict[str, Any], size: Size, *, mixed: bool = False, lora: bool = False
) -> Parts:
    """In bf16; or with ``mixed``, in fp32 under autocast."""
    config = transformers.AutoConfig.for_model(
        kind,
        num_hidden_layers=size.layers,
        max_position_embeddings=size.sequence,
        use_cache=False,
        **widths,
    )
    dtype = torch.float32 if mixed else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    layers = list(model.model.layers)
    if lora:
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, adapters)
    return Parts(model, text(size, config.vocab_size), layers, autocast=mixed or lora)


def _gpt2_medium(size: Size) -> Parts:
    config = transformers.GPT2Config(n_layer=size.layers, n_embd=1024, n_head=16, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return Parts(model, text(size, config.vocab_size), list(model.transformer.h), autocast=True)


def _bert_base(size: Size) -> Parts:
    config = transformers.BertConfig(num_hidden_layers=size.layers)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    batch = text(size, config.vocab_size) | {"labels": torch.randint(2, (size.batch,))}
    return Parts(model, batch, list(model.bert.encoder.layer), autocast=True)


def _vit_large(size: Size) -> Parts:
    config = transformers.ViTConfig(
        num_hidden_layers=size.layers,
        hidden_size=1024,
        intermediate_size=4096,
        num_attention_heads=16,
        image_size=size.sequence,
    )
    model = transformers.AutoModelForImageClassification.from_config(config)
    layers = [module for module in model.modules() if type(module).__name__ == "ViTLayer"]
    return Parts(model, images(size), layers, autocast=True)


def _resnet50(size: Size) -> Parts:
    model, batch, layers, _ = resnet(size)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    batch["pixel_values"] = batch["pixel_values"].to(memory_format=torch.channels_last)
    return Parts(model, batch, layers, autocast=True)


GPU_MODELS: dict[str, tuple[Callable[[Size], Parts], Size]] = {
    "llama-1b": (partial(_decoder, "llama", _LLAMA_1B), Size(16, 4096, 2)),
    "llama-8b-lora": (partial(_decoder, "llama", _LLAMA_8B, lora=True), Size(32, 4096, 1)),
    "llama-8b": (partial(_decoder, "llama", _LLAMA_8B), Size(32, 4096, 1)),
    "qwen-0.6b": (partial(_decoder, "qwen3", _QWEN, mixed=True), Size(28, 1024, 4)),
    "qwen-moe": (
        partial(_decoder, "qwen3_moe", _QWEN | _EXPERTS | {"hidden_size": 2048}),
        Size(12, 4096, 2),
    ),
    "gpt2-medium": (_gpt2_medium, Size(24, 1024, 8)),
    "bert-base": (_bert_base, Size(12, 512, 64)),
    "vit-large": (_vit_large, Size(24, 224, 128)),
    "resnet50-224": (_resnet50, Size(16, 224, 256)),
}
