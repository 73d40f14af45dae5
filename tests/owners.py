"""A rollout whose owner does things to its logits, inputs, masks and buffers, drawn by a seed."""

import contextlib
import random
from unittest import mock

import torch
import torch.nn.functional as F
from engines import attach
from torch import nn

from recomp_plugin.planning.planner import Planner

WIDTH, LENGTH, WORDS, STEPS = 16, 24, 256, 5


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("shift", torch.randn(LENGTH, WIDTH))
        self.register_buffer("bank", torch.randn(4 * LENGTH * LENGTH, WIDTH))
        self.extra = None

    def forward(self, x, mask):
        q, k, v = self.qkv((x + self.shift).tanh()).chunk(3, -1)
        x = x + F.dropout((q @ k.mT + mask).softmax(-1), 0.1) @ v
        return x + self.up((x + self.extra + self.bank.mean(0)).sin())


class Rollout(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, x, mask, labels):
        for layer in self.layers:
            x = layer(x, mask)
        logits = self.head(x) / 2
        return F.cross_entropy(logits.flatten(0, 1), labels), logits


def last_cell(tensor):
    """It lies beyond any few bytes that a check might read."""
    return tensor[(-1,) * (tensor.dim() - 1)][-2:-1]


def without_gradients(tensor, alias):
    with torch.no_grad():
        tensor[1].mul_(0.5)


ACTIONS = [
    without_gradients,
    lambda tensor, alias: last_cell(alias).add_(1),
    lambda tensor, alias: last_cell(tensor.data).sub_(1),
    lambda tensor, alias: tensor.detach().mul_(2),
    lambda tensor, alias: last_cell(torch.from_dlpack(torch.to_dlpack(tensor.detach()))).fill_(3),
    lambda tensor, alias: setattr(tensor, "data", tensor.data + 1),
    lambda tensor, alias: f"{last_cell(tensor)[0]:.5f}",
    lambda tensor, alias: tensor.detach().clone().resize_(5),
]


def play(seed, options, device="cpu"):
    """All that can be seen of a run, which ends at its first error."""
    draw, seen = random.Random(seed), []
    torch.manual_seed(seed)
    model, stem = Rollout().to(device), nn.Linear(WIDTH, WIDTH).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    mask, labels = torch.zeros(2, 1, LENGTH, device=device), torch.arange(2 * LENGTH, device=device)
    things = {"mask": mask, "shift": model.layers[1].shift, "bank": model.layers[2].bank}
    aliases = {name: tensor.data for name, tensor in things.items()}
    # What begins late is in no traced step.
    first_step, has_stem = draw.choice([0, 3]), draw.random() < 0.5

    def meddle(step):
        for name in draw.sample(sorted(things), 2) if step >= first_step else ():
            tensor = things[name]
            result = draw.choice(ACTIONS)(tensor, aliases.get(name, tensor.detach()))
            seen.append(result if isinstance(result, str) else None)

    with attach(model, **options) if options else contextlib.nullcontext():
        try:
            for step in range(STEPS):
                x, extra, loss = *torch.randn(2, 2, LENGTH, WIDTH, device=device).unbind(), 0
                things |= {"input": stem(x) if has_stem else x.clone(), "extra": extra.clone()}
                aliases |= {name: things[name].data for name in ("input", "extra")}
                for layer in model.layers:
                    layer.extra = things["extra"]
                for _ in range(2):
                    part, things["logits"] = model(things["input"], mask, labels)
                    loss = loss + part
                    meddle(step)
                loss.backward()
                optimizer.step()
                meddle(step)
                gradients = (p.grad for p in model.parameters())
                seen += [repr(t.tolist()) for t in (loss, *gradients, things.pop("logits"), mask)]
                optimizer.zero_grad()
        except RuntimeError as error:
            seen.append(str(error)[:60])
    return seen


SETTINGS = [
    {"policy": "selective"},
    {"policy": "full"},
    {"policy": "sqrt"},
    {"activation_budget": "1MB", "cost": "flops"},
    {"policy": "full", "activation_budget": "4MB"},
]


def check_seed(seed, device="cpu"):
    """Under a budget, planned steps defer their logits too, though all would fit."""
    options, decide = SETTINGS[seed % len(SETTINGS)], Planner._decide

    def with_leanest_head(planner, ways, *rest):
        return decide(planner, ways[-1:], *rest)

    with mock.patch.object(Planner, "_decide", with_leanest_head):
        ours, plain = play(seed, options, device), play(seed, None, device)
    assert ours[-1] == plain[-1]
    assert ours == plain
