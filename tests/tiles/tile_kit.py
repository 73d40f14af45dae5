"""Small models whose peak lies in a layer's backward. The plugin has no code for any of them."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers as tf
from engines import attach
from support import Measured
from torch import nn
from torch.nn import functional as F

from recomp_plugin import BudgetError
from recomp_plugin.step.controller import Controller

TOKENS, WORDS = 512, 96
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"vocab_size": WORDS, "intermediate_size": 160, "num_key_value_heads": 1}


def causal(config, lora=False, **more):
    model = tf.AutoModelForCausalLM.from_config(config(**DECODER, use_cache=False, **more))
    if lora:
        import peft

        adapters = peft.LoraConfig(
            r=4, target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1
        )
        model = peft.get_peft_model(model, adapters)
    ids = torch.randint(WORDS, (2, TOKENS // 2))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def experts(implementation):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    return causal(tf.Qwen3MoeConfig, head_dim=16, experts_implementation=implementation, **sizes)


def bert():
    config = tf.BertConfig(
        **SIZES, vocab_size=WORDS, intermediate_size=128, attention_probs_dropout_prob=0.0
    )
    model, ids = tf.BertForMaskedLM(config), torch.randint(WORDS, (2, TOKENS // 2))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def vit():
    config = tf.ViTConfig(**SIZES, intermediate_size=128, image_size=32, patch_size=2)
    model = tf.ViTForImageClassification(config)
    images, labels = torch.randn(2, 3, 32, 32), torch.tensor([0, 1])
    return model, lambda: model(images.to(model.dtype), labels=labels).loss


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(32), nn.Linear(32, 96), mlp

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).squeeze(1)
        return x + self.mlp(x)


def mlp():
    wide = nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 32), nn.Dropout(0.2)
    return nn.Sequential(nn.LayerNorm(32), *wide)


def by_hand(make=mlp, shape=(2, TOKENS // 2)):
    model = nn.Sequential(nn.Linear(8, 32), nn.Sequential(Block(make()), Block(make())))
    x = torch.randn(*shape, 8)
    return model, lambda: model(x.to(model[0].weight)).float().square().mean()


FAMILIES = {
    "llama": lambda: causal(tf.LlamaConfig),
    "llama with lora": lambda: causal(tf.LlamaConfig, lora=True),
    "qwen": lambda: causal(tf.Qwen3Config, head_dim=16),
    "gemma": lambda: causal(tf.Gemma3TextConfig, head_dim=16),
    "grouped experts": lambda: experts("grouped_mm"),
    "looped experts": lambda: experts("eager"),
    "bert": bert,
    "vit": vit,
    "by hand": by_hand,
}


def refusal(model, loss, **options):
    with attach(model, activation_budget=2048, **options), pytest.raises(BudgetError) as caught:
        Measured(model, loss)
    return caught.value


def distance(step, other):
    """Between their gradients, by relative norm."""
    pairs = zip(step.state, other.state, strict=True)
    ours, theirs = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
    ours, theirs = (torch.cat([t.double().flatten() for t in each]) for each in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def assert_close(step, plain):
    assert distance(step, plain) < 1e-5
    for ours, theirs in zip(step.state, plain.state, strict=True):
        if ours.is_floating_point():  # A key's bias has a gradient of nothing but rounding.
            assert (ours - theirs).norm() <= 1e-5 * theirs.norm() + 1e-7
        else:
            assert torch.equal(ours, theirs)


@contextmanager
def tiled(model, **options):
    """With tiles wherever they are allowed, and with no budget to be refused."""
    with (
        mock.patch.object(Controller, "_needs_tiles", lambda *_: True),
        attach(model, policy="full", exact=False, **options) as handle,
    ):
        yield handle
