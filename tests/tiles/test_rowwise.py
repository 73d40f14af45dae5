"""Parts that look row-wise and are not: each runs whole, and the plan says why."""

import ctypes
import math
import random

import pytest
import torch
from support import Measured
from tile_kit import assert_close, by_hand, tiled
from torch import nn
from torch.nn import functional as F

EXPERTS = 4


class Part(nn.Module):
    """An MLP whose wide tensor goes through ``twist``."""

    def __init__(self, twist):
        super().__init__()
        self.up, self.down, self.twist = nn.Linear(32, 128), nn.Linear(128, 32), twist
        self.router, self.norm = nn.Linear(128, EXPERTS), nn.BatchNorm1d(128)
        self.table, self.gate = nn.Parameter(torch.zeros(300, 128)), nn.Parameter(torch.zeros(()))
        self.register_buffer("count", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        return self.down(F.gelu(self.twist(self, F.gelu(self.up(x)))))


def routed(limit):
    """``limit`` is given the rows that chose an expert, and how many rows there are."""

    def twist(part, h):
        flat = h.flatten(0, -2)
        weight, choice = part.router(flat).softmax(-1).max(-1)
        out = torch.zeros_like(flat)
        for expert in range(EXPERTS):
            rows = limit((choice == expert).nonzero()[:, 0], len(flat))
            out.index_add_(0, rows, flat[rows] * weight[rows, None] * (expert + 1))
        return out.view_as(h)

    return twist


def queued(part, h):
    chosen = F.one_hot(part.router(h).argmax(-1), EXPERTS)
    return h * ((chosen.cumsum(1) * chosen).sum(-1, keepdim=True) <= 100)


def ranked(part, h):
    flat = h.flatten(0, -2)
    rank = part.router(flat).argmax(-1).argsort().argsort()
    return (flat * (rank < 400)[:, None]).view_as(h)


def counted(part, h):
    part.calls += 1
    return h * part.calls


def hooked(_, h):
    h.register_hook(lambda gradient: gradient / gradient.norm())
    return h


class Normalised(torch.autograd.Function):
    forward = staticmethod(lambda _, h: h.clone())
    backward = staticmethod(lambda _, gradient: gradient / gradient.norm())


def by_address(_, h):
    """As a foreign kernel writes, with no custom function around it."""
    out = torch.empty_like(h)
    ctypes.memset(out.data_ptr(), 0, out.nbytes)
    return h + out


def pooled(_, h):
    """Over the rows of one kind."""
    flat = h.flatten(0, -2)
    kinds = flat[:, :2].argmax(-1)
    return h + 1e-4 * torch.zeros_like(flat).index_add(0, kinds, flat)[kinds].view_as(h)


def dropped_for_some(_, h):
    return F.dropout(h, 0.5) if (h > 1.6).any() else h


def kept(_, h):
    KEPT["term"] = h.square()
    return h


KEPT = {}
OUTSIDE = torch.ones(128, requires_grad=True)
MIXES, POSITION = "mixes rows", "position"
TWISTS = {
    "batch norm": (lambda part, h: part.norm(h.flatten(0, 1)).view_as(h), "buffer|batch norm"),
    "token shift": (lambda _, h: h + F.pad(h, (0, 0, 1, -1)), MIXES),
    "shift by slices": (lambda _, h: torch.cat([h[:, :1], h[:, :-1]], 1), MIXES),
    "shift along the batch": (lambda _, h: h + h.roll(1, 0), MIXES),
    "shift behind a zero gate": (
        lambda part, h: h + part.gate * h[:, torch.arange(h.shape[1]) - 1],
        POSITION,
    ),
    "per-tensor scale": (lambda _, h: h / h.abs().amax().clamp(min=2), MIXES),
    "mean over the batch": (lambda _, h: h - h.mean(0), MIXES),
    "softmax over tokens": (lambda _, h: h.softmax(1), MIXES),
    "running sum": (lambda _, h: h.cumsum(1) / 100, MIXES),
    "rows as columns": (lambda _, h: h.view(len(h), 128, -1).mT.contiguous(), "other rows"),
    "capacity by a slice": (routed(lambda rows, _: rows[:100]), MIXES),
    "capacity by a share": (routed(lambda r, n: r[: n // 3] if len(r) > n // 3 else r), MIXES),
    "capacity that few rows miss": (routed(lambda r, _: r[:150] if len(r) > 150 else r), MIXES),
    "capacity by a queue": (queued, MIXES),
    "capacity by rank": (ranked, POSITION),
    "table of positions": (lambda part, h: h + part.table[: h.shape[1]], POSITION),
    "late positions": (lambda _, h: h * (torch.arange(h.shape[1]) < 200)[:, None], POSITION),
    "scale by length": (lambda _, h: h * max(1.0, math.log(h.shape[1], 128)), "number of rows"),
    "noise": (lambda _, h: h + torch.randn_like(h), "random"),
    "noise from Python": (lambda _, h: h * (1 + 1e-4 * random.random()), "random|number"),
    "buffer": (lambda part, h: h * part.count.add_(1).clone(), "buffer"),
    "attribute": (counted, "attributes"),
    "tensor hook": (hooked, "hook"),
    "custom backward": (lambda _, h: Normalised.apply(h), "Normalised"),
    "pool by an index": (pooled, MIXES),
    "count behind a zero gate": (lambda part, h: h + part.gate * h / (h > 0).sum(), MIXES),
    "branch on the data": (dropped_for_some, "another path"),
    "kernel by address": (by_address, "does not run"),
    "tensor kept outside": (kept, "keeps a tensor"),
    "weight from outside": (lambda _, h: h * OUTSIDE, "reaches a weight"),
}


def two_steps(twist, context):
    torch.manual_seed(0)
    random.seed(0)
    model, loss = by_hand(lambda: Part(twist))
    with context(model) as handle:
        return [Measured(model, loss) for _ in range(2)], model.state_dict(), handle


@pytest.mark.parametrize("name", TWISTS)
def test_it_runs_whole(name):
    twist, reason = TWISTS[name]
    plain, wanted, _ = two_steps(twist, lambda _: torch.enable_grad())
    steps, state, handle = two_steps(twist, tiled)
    assert all(map(Measured.equals, steps, plain))
    assert all(torch.equal(state[key], wanted[key]) for key in wanted)
    why = handle.plan.to_dict()["untiled"]["1.0.mlp"]
    assert any(words in why for words in reason.split("|"))
    assert why in " ".join(handle.plan.notes)


@pytest.mark.parametrize(
    "twist",
    [
        routed(lambda rows, _: rows),
        lambda _, h: h / h.abs().amax(-1, keepdim=True),
        lambda _, h: torch.cat(h.chunk(2, -1)[::-1], -1).softmax(-1),
        lambda part, h: F.dropout(h * 2, 0.3, part.training, inplace=True),
        lambda part, h: h + part.gate * part.table[0],
    ],
    ids=["router", "per-row scale", "along a row", "dropout in place", "shared weights"],
)
def test_its_row_wise_twin_runs_in_tiles(twist):
    plain, _, _ = two_steps(twist, lambda _: torch.enable_grad())
    steps, _, handle = two_steps(twist, tiled)
    assert list(handle.plan.tiles) == ["1.0.mlp", "1.1.mlp"]
    for step, wanted in zip(steps, plain, strict=True):
        assert_close(step, wanted)
