"""A tiny language model and the comparisons that the host tests share."""

import gc

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.memory import allocator_peak
from recomp_plugin.model.wrapper import owners_within

VOCABULARY, HEAD = 64, 8
METRICS = {
    f"recompute/{name}"
    for name in (
        "peak_mib",
        "predicted_peak_mib",
        "budget_mib",
        "kept_mib",
        "freed_mib",
        "overhead_flops_pct",
        "overhead_time_pct",
        "step_ms",
    )
}


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        weights = F.dropout((q @ k.mT / HEAD**0.5).softmax(-1), 0.1, self.training)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.attention = nn.LayerNorm(width), Attention(width)
        self.second = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Net(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, width=32, depth=3, vocabulary=VOCABULARY):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def batches(count=4, length=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCABULARY, (2, length), generator=generator) for _ in range(count)]


def weights_of(model):
    """On this rank, and outside torch's allocator, so that keeping them adds to no peak."""
    return {
        name: getattr(value, "_local_tensor", value).detach().numpy().tobytes()
        for name, value in model.state_dict().items()
    }


def measured(run, *args, **kwargs):
    """The result of a run that builds its own model, and the allocator's peak over all of it."""
    results = []

    def whole():
        results.append(run(*args, **kwargs))
        gc.collect()

    peak = allocator_peak(whole)
    return results[0], peak


def assert_same(weights, plain):
    assert list(weights) == list(plain)
    assert [name for name in plain if weights[name] != plain[name]] == []


def assert_untouched(model):
    assert not owners_within(model)
    assert not torch._C._len_torch_dispatch_stack()
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
