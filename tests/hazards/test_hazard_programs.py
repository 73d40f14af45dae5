"""Unusual programs that plain training runs."""

import copy
import gc
import itertools
import sys
import threading
import weakref

import pytest
import torch
from engines import attach
from hazard_kit import Block, Stack, batch, check, mean_square
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from recomp_plugin import BudgetError, ConfigError
from recomp_plugin.parallel.notices import announce


class Halved(Block):
    def forward(self, x):
        return super().forward(x) / 2


def swap_classes(model):
    for block in model.blocks:
        block.__class__ = Halved


def replace_forward(model):
    type(model.blocks[0]).forward = lambda block, x: Block.forward(block, x).tanh()


def add_a_shallow_copy(model):
    twin = copy.copy(model.blocks[0])
    twin.odd = lambda _, hidden: hidden / 2
    model.through = lambda model, x: twin(nn.Sequential(*model.blocks)(x))


@pytest.mark.parametrize("change", [swap_classes, replace_forward, add_a_shallow_copy])
def test_what_forward_means_changes_after_attach(change):
    def loss(model, step):
        if step == 2:
            change(model)
        return mean_square(model, step)

    check(lambda: Stack(block=type("Own", (Block,), {})), ("selective", "full"), loss=loss)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_parts():
    def make():
        model = Stack(lambda block, h: block.act(h), act=lambda: torch.jit.script(nn.Softsign()))
        model.stem = torch.jit.script(model.stem)
        return model

    # Two plain runs differ while TorchScript's optimiser warms up.
    with torch.jit.optimized_execution(False):
        check(make, ("selective", "full"))
    with pytest.raises(ConfigError, match=r"TorchScript.*made from"):
        attach(torch.jit.script(nn.Linear(2, 2)))


def test_a_loss_in_checkpointed_chunks_and_batched_gradients():
    def chunk_loss(logits):
        return F.cross_entropy(logits, torch.arange(len(logits)) % 16, reduction="none")

    def through(model, x):
        first, second = nn.Sequential(*model.blocks)(x).flatten(0, 1).chunk(2)
        return torch.cat([checkpoint(chunk_loss, first, use_reentrant=False), chunk_loss(second)])

    def loss(model, step):
        losses, weight = model(batch(step)), model.blocks[-1].down.bias
        rows = torch.eye(len(losses))[-3:]
        (each,) = torch.autograd.grad(
            losses[64:], weight, rows[:, 64:], True, is_grads_batched=True
        )
        return losses.mean() * each.abs().sum()

    check(lambda: Stack(through=through), ("full", "budget"), loss=loss)


def test_another_thread_trains_another_model_in_mid_step():
    def train_other():
        thread = threading.Thread(target=lambda: other(batch(0)).sum().backward())
        thread.start()
        thread.join()

    def through(model, x):
        for block in model.blocks:
            x = block(x)
            train_other()
        x.register_hook(lambda _: train_other())
        return x

    def finish(_, loss):
        train_other()
        loss.backward()

    other = nn.Linear(16, 1)
    runs = check(lambda: Stack(through=through), finish=finish)
    alone = check(Stack, ("selective",))
    assert (
        runs["selective"].plan.activation_peak_bytes
        == alone["selective"].plan.activation_peak_bytes
    )


def test_backward_on_another_thread_ends_the_step():
    model = Stack()
    with attach(model) as handle:
        thread = threading.Thread(target=mean_square(model, 0).backward)
        thread.start()
        thread.join()
        assert handle.metrics["recompute/freed_mib"] > 0


def test_a_discarded_optimizer_is_freed_and_no_longer_counted():
    model, optimizers, peaks = Stack(), [], []
    with attach(model) as handle:
        for _ in range(3):
            optimizer = torch.optim.AdamW(model.parameters())
            optimizers.append(weakref.ref(optimizer))
            gc.collect()
            for step in range(3):
                optimizer.zero_grad()
                mean_square(model, step).backward()
                optimizer.step()
            peaks.append(handle.metrics["recompute/predicted_peak_mib"])
        assert [reference() for reference in optimizers] == [None, None, optimizer]
    assert len(set(peaks)) == 1


def test_two_threads_run_backward_through_one_layer():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(64, 256))
            self.first, self.second = nn.Parameter(torch.ones(256)), nn.Parameter(torch.ones(256))

        def forward(self, x):
            hidden = (x @ self.weight.detach() * 0.1 + 1).tanh() * 3
            return (hidden * self.first).sum(), (hidden * self.second).sum()

    def gradients():
        model.zero_grad()
        threads = [threading.Thread(target=loss.backward) for loss in model(x)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return model.first.grad.clone(), model.second.grad.clone()

    model, x = Forked(), torch.randn(4096, 64)
    plain = gradients()
    with attach(model, policy="full", layers=Forked):
        sum(model(x)).backward()
        for _ in range(5):
            assert all(map(torch.equal, gradients(), plain))


class Box:
    """As a graph or a point cloud is held."""

    def __init__(self, features):
        self.features = features


class Boxing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))

    def forward(self, box):
        return Box(box.features + self.mlp(box.features))


def test_layers_may_pass_any_object():
    model, x = nn.Sequential(*(Boxing() for _ in range(3))), torch.randn(256, 8)

    def gradients():
        return torch.autograd.grad(model(Box(x)).features.sum(), list(model.parameters()))

    plain = gradients()
    with attach(model) as handle:
        assert all(all(map(torch.equal, gradients(), plain)) for _ in range(3))
        assert handle.metrics["recompute/freed_mib"] > 0
    with attach(model, activation_budget="10kB"), pytest.raises(BudgetError):
        gradients()


def with_calls_counted(run, interrupt_at=None):
    """The number of Python calls in ``run``. A signal's handler can run as any of them begins."""
    counter = itertools.count()

    def profile(frame, event, _):
        if event == "call" and next(counter) == interrupt_at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        run()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(counter)


def small_stack(layers):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()) for _ in range(layers))
    return nn.Sequential(*blocks)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_learning", [False, True])
def test_an_interrupt_at_any_call_leaves_training_able_to_go_on(is_learning):
    model, x = small_stack(2), torch.randn(4, 8)

    def gradients():
        return torch.autograd.grad(model(x).sum(), list(model.parameters()))

    def interrupted(at):
        with attach(model):
            for _ in range(0 if is_learning else 2):
                gradients()
            calls = with_calls_counted(gradients, at)
            assert all(map(torch.equal, gradients(), plain)), at
            assert not torch._C._len_torch_dispatch_stack(), at
            assert "data_ptr" not in vars(torch.Tensor), at
            assert torch.autograd._engine_run_backward is backward, at
        return calls

    plain, backward = gradients(), torch.autograd._engine_run_backward
    calls = interrupted(None)
    for at in range(0, calls, 1 + calls // 150):
        interrupted(at)


def test_an_interrupt_beside_a_progress_bar_stays_an_interrupt(capsys, monkeypatch):
    tqdm = pytest.importorskip("tqdm").tqdm
    # An interrupt can leave tqdm's lock held, and other tests' threads need that one.
    lock = copy.copy(tqdm.get_lock())
    lock.locks = [threading.RLock()]
    monkeypatch.setattr(tqdm, "_lock", lock)

    def report():
        announce(lambda: "the plan")

    report()
    for at in range(with_calls_counted(report)):
        with_calls_counted(report, at)
        capsys.readouterr()
        report()
        assert capsys.readouterr().out == "the plan\n"


def test_attaching_takes_calls_in_proportion_to_the_layers():
    attach(small_stack(2)).remove()
    few, many = (
        with_calls_counted(lambda model=model: attach(model).remove())
        for model in (small_stack(50), small_stack(200))
    )
    assert many < 4.2 * few
