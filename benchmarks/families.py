"""Small models of many architectures, unmodified, and the memory that the defaults save on each.

Run `python -m benchmarks.families` for the table in docs/families.md.
"""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers as hf
from tabulate import tabulate
from torch import nn

from benchmarks.memory import allocator_peak
from benchmarks.workloads import Workload
from recomp_plugin import attach

_WIDTH, _HEADS, _LAYERS, _VOCABULARY = 64, 4, 4, 128
_STACK: dict[str, Any] = {
    "hidden_size": _WIDTH,
    "num_attention_heads": _HEADS,
    "num_hidden_layers": _LAYERS,
    "intermediate_size": 4 * _WIDTH,
}
_TEXT = _STACK | {"vocab_size": _VOCABULARY, "pad_token_id": 0, "use_cache": False}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
_PAIR: dict[str, Any] = {
    "d_model": _WIDTH,
    "vocab_size": _VOCABULARY,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
_BART = _PAIR | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 2), ("attention_heads", _HEADS), ("ffn_dim", 4 * _WIDTH))
}

_Built = tuple[nn.Module, dict[str, torch.Tensor]]


def _tokens(length: int = 96) -> torch.Tensor:
    return torch.randint(3, _VOCABULARY, (2, length))


def _decoder(kind: str, **settings: Any) -> _Built:
    config = hf.AutoConfig.for_model(kind, **(_TEXT | settings))
    tokens = _tokens()
    return hf.AutoModelForCausalLM.from_config(config), {"input_ids": tokens, "labels": tokens}


def _encoder(kind: str) -> _Built:
    model = hf.AutoModelForMaskedLM.from_config(hf.AutoConfig.for_model(kind, **_TEXT))
    tokens = _tokens()
    mask = torch.arange(96) < torch.tensor([[96], [70]])
    return model, {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


def _pair(kind: str, **settings: Any) -> _Built:
    model = hf.AutoModelForSeq2SeqLM.from_config(hf.AutoConfig.for_model(kind, **settings))
    return model, {"input_ids": _tokens(), "labels": _tokens(80)}


def _vision(kind: str, **settings: Any) -> _Built:
    config = hf.AutoConfig.for_model(kind, **settings)
    batch = {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.randint(2, (4,))}
    return hf.AutoModelForImageClassification.from_config(config), batch


def _whisper() -> _Built:
    config = hf.WhisperConfig(num_mel_bins=16, max_source_positions=100, **_BART)
    batch = {"input_features": torch.randn(2, 16, 200), "labels": _tokens(48)}
    return hf.WhisperForConditionalGeneration(config), batch


def _wav2vec2() -> _Built:
    config = hf.Wav2Vec2Config(
        conv_dim=(16, 16, 16),
        conv_stride=(5, 2, 2),
        conv_kernel=(10, 3, 3),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=4,
        mask_time_prob=0.0,  # Its masks come from NumPy's generator, which torch's seed misses.
        layerdrop=0.0,
        **_TEXT,
    )
    return hf.Wav2Vec2ForCTC(config), {"input_values": torch.randn(2, 2000), "labels": _tokens(8)}


def _lora() -> _Built:
    import peft

    model, batch = _decoder("llama", num_key_value_heads=2)
    config = peft.LoraConfig(
        r=4, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, config), batch


@dataclass
class _Output:
    loss: torch.Tensor


class _TorchTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Transformer(_WIDTH, _HEADS, 2, 2, 4 * _WIDTH, batch_first=True)

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> _Output:
        return _Output(nn.functional.mse_loss(self.net(source, target), target))


def _torch_transformer() -> _Built:
    batch = {"source": torch.randn(2, 96, _WIDTH), "target": torch.randn(2, 80, _WIDTH)}
    return _TorchTransformer(), batch


_EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
_STAGES = {"depths": [2, 2], "hidden_sizes": [32, 64]}
FAMILIES: dict[str, tuple[str, Callable[[], _Built]]] = {
    "GPT-2": ("decoder", partial(_decoder, "gpt2")),
    "Llama": ("decoder", partial(_decoder, "llama", num_key_value_heads=2)),
    "Qwen3": ("decoder", partial(_decoder, "qwen3", num_key_value_heads=2, head_dim=16)),
    "Gemma 2": ("decoder", partial(_decoder, "gemma2", num_key_value_heads=2, head_dim=16)),
    "GPT-NeoX": ("decoder", partial(_decoder, "gpt_neox")),
    "BLOOM": ("decoder", partial(_decoder, "bloom")),
    "Llama with LoRA": ("peft", _lora),
    "Mixtral": ("experts", partial(_decoder, "mixtral", **_EXPERTS)),
    "Mixtral, looped": (
        "experts",
        partial(_decoder, "mixtral", experts_implementation="eager", **_EXPERTS),
    ),
    "BERT": ("encoder", partial(_encoder, "bert")),
    "DeBERTa-v2": ("encoder", partial(_encoder, "deberta-v2")),
    "ALBERT": ("encoder", partial(_encoder, "albert")),
    "T5": (
        "encoder-decoder",
        partial(_pair, "t5", d_kv=16, d_ff=256, num_layers=2, num_heads=_HEADS, **_PAIR),
    ),
    "BART": ("encoder-decoder", partial(_pair, "bart", **_BART)),
    "nn.Transformer": ("encoder-decoder", _torch_transformer),
    "ViT": ("vision", partial(_vision, "vit", image_size=64, patch_size=8, **_STACK)),
    "Swin": (
        "vision",
        partial(
            _vision,
            "swin",
            image_size=64,
            embed_dim=32,
            depths=[2, 2],
            num_heads=[2, 4],
            window_size=4,
        ),
    ),
    "ResNet": ("vision", partial(_vision, "resnet", embedding_size=16, **_STAGES)),
    "ConvNeXt": (
        "vision",
        partial(_vision, "convnext", num_stages=2, drop_path_rate=0.1, **_STAGES),
    ),
    "MobileNetV2": ("vision", partial(_vision, "mobilenet_v2", depth_multiplier=0.35)),
    "Whisper": ("speech", _whisper),
    "wav2vec 2.0": ("speech", _wav2vec2),
}


def build_family(name: str) -> Workload:
    torch.manual_seed(0)
    model, batch = FAMILIES[name][1]()
    return Workload(name, model.train(), batch, [])


def main() -> None:
    rows = []
    for name, (kind, _) in FAMILIES.items():
        workload = build_family(name)
        workload.zero_gradients()
        plain = allocator_peak(workload.step)
        ratios = []
        for policy in ("selective", "full"):
            with contextlib.redirect_stdout(io.StringIO()), attach(workload.model, policy=policy):
                workload.step()
                ratios.append(f"{allocator_peak(workload.step) / plain:.2f}")
        rows.append([name, kind, f"{plain / 1e6:.1f}", *ratios])
    headers = ["Family", "Kind", "Plain peak, MB", "Defaults", "`full`"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
