"""Whole training iterations, each measured by the allocator, on any device."""

import gc
import random
import threading
import warnings
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from engines import attach
from torch import nn

from benchmarks.memory import allocator_peak
from recomp_plugin import BudgetError, RecomputeWarning

WIDTH = 64


class Iteration(NamedTuple):
    rows: int = 1024
    # "first", "last", or "in a thread" while the student's activations wait.
    teacher: str = ""
    # A second loss: "added", or "apart" with a backward of its own.
    second_loss: str = ""
    skips_a_batch: bool = False
    evaluates: bool = False
    in_block: bool = False


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH)
        self.mlp = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.mlp(x)


class Outcome(NamedTuple):
    peak: int
    logged: float
    warnings: list
    kept: float


class Run:
    """``scale`` multiplies the rows."""

    def __init__(self, device="cpu", scale=1, model=None):
        torch.manual_seed(0)
        self.device, self.scale = device, scale
        self.model = (model or nn.Sequential(*(Block() for _ in range(6)))).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.words = torch.randn(WIDTH, 768, device=device)

    def teach(self, x):
        with torch.no_grad():
            return F.gelu(x @ self.words).mean()

    def iterate(self, iteration, handle):
        x = torch.randn(iteration.rows * self.scale, WIDTH, device=self.device)
        if iteration.skips_a_batch:
            loss = self.model(x).square().mean()
        with handle.step() if iteration.in_block else nullcontext():
            target = self.teach(x) if iteration.teacher == "first" else 0
            output = self.model(x)
            if iteration.teacher == "in a thread":
                thread = threading.Thread(target=self.teach, args=(x,))
                thread.start()
                thread.join()
            target = self.teach(x) if iteration.teacher == "last" else target
            loss = (output - target).square().mean()
            if iteration.second_loss == "added":
                loss = loss + (output @ self.words).sigmoid().mean()
        loss.backward(retain_graph=iteration.second_loss == "apart")
        if iteration.second_loss == "apart":
            (output @ self.words).sigmoid().mean().backward()
        del output, loss
        if iteration.evaluates:
            self.teach(x.repeat(3, 1))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def measure(self, iteration, handle):
        gc.collect()
        if self.device != "cpu":
            held = torch.cuda.memory_allocated()
            return held + allocator_peak(lambda: self.iterate(iteration, handle), self.device)
        held = sum(parameter.nbytes for parameter in self.model.parameters())
        return held + allocator_peak(lambda: self.iterate(iteration, handle))

    def train(self, iterations, **options):
        """The outcome of each iteration until a refusal, and that refusal."""
        outcomes = []
        with attach(self.model, optimizer=self.optimizer, cost="flops", **options) as handle:
            for iteration in iterations:
                with warnings.catch_warnings(record=True) as said:
                    warnings.simplefilter("always", RecomputeWarning)
                    try:
                        peak = self.measure(iteration, handle)
                    except BudgetError as error:
                        return outcomes, error.with_traceback(None)
                logged = handle.metrics["recompute/peak_mib"] * 2**20
                kept = handle.metrics["recompute/kept_mib"]
                outcomes.append(Outcome(peak, logged, [str(each.message) for each in said], kept))
        return outcomes, None


def draw_iterations(seed):
    """A few kinds of iteration, which come back in any order and at any length."""
    draw = random.Random(seed)
    kinds = [
        Iteration(
            teacher=draw.choice(["", "", "first", "last", "in a thread"]),
            second_loss=draw.choice(["", "", "added", "apart"]),
            skips_a_batch=draw.random() < 0.2,
            evaluates=draw.random() < 0.1,
            in_block=draw.random() < 0.5,
        )
        for _ in range(3)
    ]
    lengths = draw.choice([[1024], [1024, 896, 640], [512, 768, 1024, 1152]])
    order = [kinds[0]] * 2 + draw.choices(kinds, k=10)
    return [kind._replace(rows=draw.choice(lengths)) for kind in order], draw.choice([12, 15, 18])


def check_random_iterations(seed, device="cpu", scale=1):
    iterations, mib = draw_iterations(seed)
    run = Run(device, scale)
    budget = scale * mib * 2**20
    if device != "cpu":
        with attach(run.model) as handle:  # cuBLAS allocates a workspace for each thread.
            run.iterate(Iteration(teacher="in a thread"), handle)
        budget += torch.cuda.memory_allocated()
    outcomes, _ = run.train(iterations, memory_budget=budget)
    causes = []
    for iteration, outcome in zip(iterations, outcomes, strict=False):
        # On a CPU the profiler sees one thread alone.
        if device != "cpu" or iteration.teacher != "in a thread":
            assert abs(outcome.logged / outcome.peak - 1) < 0.01, iteration
        assert (max(outcome.peak, outcome.logged) > budget) == bool(outcome.warnings), outcome
        causes += [iteration._replace(rows=0)] * bool(outcome.warnings)
    assert len(causes) == len(set(causes))
    return outcomes


class Experts(Block):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        shares = torch.rand(4).square().cumsum(0)
        choice = torch.bucketize(torch.rand(len(x)) * shares[-1], shares).to(x.device)
        result = self.mlp(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            if len(rows) > len(x) / 8:
                result = result.index_add(0, rows, expert(x[rows]))
        return result


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(6))

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = layer(x) if not number or torch.rand(()) > 0.3 else x
        return x


UNEVEN = {
    "experts": lambda: nn.Sequential(*(Experts() for _ in range(3))),
    "LayerDrop": LayerDrop,
}
