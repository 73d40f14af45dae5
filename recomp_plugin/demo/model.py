"""The reference GPT: pre-norm layers as Korthikanti et al. (arXiv 2205.05198) count them.

Nothing here knows about recomputation. That is the point of the demonstration.
"""

from __future__ import annotations

import math
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recomp_plugin.demo.data import VOCABULARY
from recomp_plugin.demo.settings import ModelSettings, OptimizerSettings


class Attention(nn.Module):
    """Causal self-attention, written out or through torch's fused kernel."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.heads = settings.heads
        self.fused = settings.attention == "fused"
        self.rate = settings.attention_rate
        self.qkv = nn.Linear(settings.hidden, 3 * settings.hidden)
        self.out = nn.Linear(settings.hidden, settings.hidden)

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        # [batch, seq, 3 · hidden] to three of [batch, heads, seq, head size]
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        rate = self.rate if self.training else 0.0
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        else:
            scores = (q / math.sqrt(q.size(-1))) @ k.transpose(-2, -1)
            # The explicit dtype stops CUDA's autocast from widening the s² tensors to fp32.
            weights = scores.masked_fill(future, -math.inf).softmax(-1, dtype=scores.dtype)
            mixed = F.dropout(weights, rate) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """One transformer layer."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        hidden = settings.hidden
        self.attention_norm = nn.LayerNorm(hidden)
        self.attention = Attention(settings)
        self.mlp_norm = nn.LayerNorm(hidden)
        self.mlp = nn.Sequential(
            nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden)
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), future))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """Maps bytes ``[batch, seq]`` to logits of the next byte ``[batch, seq, 256]``."""

    future: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, settings.hidden)
        self.positions = nn.Embedding(settings.seq_len, settings.hidden)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.hidden)
        self.head = nn.Linear(settings.hidden, VOCABULARY, bias=False)
        # Fused attention needs no mask, and at the lengths it is chosen for, s² bytes matter.
        size = 0 if settings.attention == "fused" else settings.seq_len
        future = torch.ones(size, size, dtype=torch.bool).triu(1)
        self.register_buffer("future", future, persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.size(1)
        x = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            x = block(x, self.future[:length, :length])
        return self.head(self.norm(x))


class LanguageModel(L.LightningModule):
    """Trains a ``GPT`` with AdamW and logs ``train/loss``."""

    def __init__(self, model: ModelSettings, optimizer: OptimizerSettings) -> None:
        super().__init__()
        self.gpt = GPT(model)
        self.model_settings = model
        self.optimizer_settings = optimizer

    def on_fit_start(self) -> None:
        settings = self.model_settings
        if settings.attention == "fused" and settings.attention_rate and self.device.type == "cpu":
            warnings.warn(
                "On the CPU, torch runs attention with dropout unfused. Set "
                "model.attention_dropout=0 to get the fused kernel.",
                stacklevel=1,
            )

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        tokens, targets = batch
        loss = F.cross_entropy(self.gpt(tokens).flatten(0, 1), targets.flatten())
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings = self.optimizer_settings
        return torch.optim.AdamW(
            self.parameters(), lr=settings.lr, weight_decay=settings.weight_decay
        )
