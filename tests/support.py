"""A small GPT and the comparisons with plain training that the engine's tests share."""

import functools
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import allocator_peak

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width, heads, dropout, fused):
        super().__init__()
        self.heads, self.fused = heads, fused
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.drop = nn.Dropout(dropout)

    def attend(self, q, k, v):
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.drop((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)) @ v

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.drop(self.out(self.attend(q, k, v).transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    """Returns the loss if given labels, and the logits if not."""

    def __init__(self, layers=4, width=64, heads=4, vocabulary=64, dropout=0.1, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout, fused) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(batch=2, length=96, vocabulary=64):
    generator = torch.Generator().manual_seed(batch * 1000 + length)
    return torch.randint(vocabulary, (batch, length), generator=generator)


class Measured:
    """One seeded forward and backward, with gradient buffers already allocated."""

    def __init__(self, model, loss):
        trainable = [p for p in model.parameters() if p.requires_grad]
        for parameter in trainable:
            parameter.grad = torch.zeros_like(parameter)
        torch.manual_seed(1)

        def step():
            value = loss()
            value.backward()
            self.loss = value.item()

        self.peak = allocator_peak(step, trainable[0].device)
        self.state = [*(p.grad.clone() for p in trainable), torch.get_rng_state()]
        if trainable[0].is_cuda:
            self.state.append(torch.cuda.get_rng_state())

    def equals(self, other):
        return self.loss == other.loss and all(map(torch.equal, self.state, other.state))


@contextmanager
def checkpointed(layers):
    """Full checkpointing, as transformers applies it."""
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class Counted(TorchDispatchMode):
    """Counts the operators whose names contain one of ``parts``."""

    def __init__(self, *parts):
        super().__init__()
        self.parts, self.count = parts, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.count += any(part in name for part in self.parts) and "backward" not in name
        return func(*args, **(kwargs or {}))


def count_in_step(loss, *parts):
    with Counted(*parts) as counted:
        loss().backward()
    return counted.count
