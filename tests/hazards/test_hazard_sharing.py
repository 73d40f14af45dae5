"""Repeated casts share one result, and a rebuilt tensor goes as soon as its node is done."""

import pytest
import torch
from engines import attach
from hazard_kit import BATCH, HIDDEN, HIDDEN_BYTES, LENGTH, WIDTH, Stack, check
from support import GPT, Measured, count_in_step, tokens
from torch import nn

from benchmarks.memory import allocator_held


class Scribbles(torch.autograd.Function):
    """Its backward overwrites what it saved, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return x.data.mul_(gradient)


def casts(between):
    def odd(block, hidden):
        hidden = hidden * 1
        first = hidden.double()
        result = first.sin()
        between(hidden, first)
        return (result + hidden.double().cos() * hidden.double()).float()

    return odd


BETWEEN = {
    "nothing": lambda *_: None,
    "the source is written": lambda source, _: source.mul_(2),
    "a view of it is": lambda source, _: source[1].add_(1),
    "its data is": lambda source, _: source.data.mul_(2),
    "its memory is": lambda source, _: source.detach().numpy().__imul__(2),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_a_cast_repeats_another_only_if_nothing_was_written(between):
    check(lambda: Stack(casts(BETWEEN[between])))


def test_a_repeat_that_is_overwritten_leaves_the_first_alone():
    def odd(block, hidden):
        first = hidden.double().sin()
        return (first + hidden.double().mul_(3).cos() + Scribbles.apply(hidden.double())).float()

    check(lambda: Stack(odd))


def test_casts_of_other_views_are_not_repeats():
    def odd(block, hidden):
        left, right = hidden.chunk(2, -1)
        return torch.cat([left.double().sin(), right.double().sin()], -1).float()

    check(lambda: Stack(odd))


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(HIDDEN, WIDTH) for _ in range(3))

    def forward(self, x):
        return x + (self.q(x) + self.k(x) + self.v(x)).repeat(1, 1, HIDDEN // WIDTH)


def test_autocasts_copies_for_q_k_and_v_are_freed_for_no_work():
    model = nn.Sequential(*(Projections() for _ in range(4)))
    x = torch.randn(8 * BATCH, LENGTH, HIDDEN)

    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return model(x * model[0].q.bias[0]).mean()

    plain, held, calls = (
        Measured(model, loss),
        allocator_held(loss),
        count_in_step(loss, "_to_copy"),
    )
    with attach(model, max_rho=0.01, cost="flops"):
        assert all(Measured(model, loss).equals(plain) for _ in range(3))
        assert allocator_held(loss) <= held - 0.95 * 4 * 2 * 8 * HIDDEN_BYTES / 2
        assert count_in_step(loss, "_to_copy") == calls


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] + gradient * ctx.saved_tensors[0]


def test_a_saved_tensor_can_be_read_twice_in_one_backward():
    def odd(block, hidden):
        result = ReadsTwice.apply(hidden.tanh()).sin().cos()
        if (node := result.grad_fn) is not None:
            node.register_prehook(lambda given: (given[0] + node._saved_self,))
        return result

    check(lambda: Stack(odd))
    check(lambda: Stack(odd), settings=["full"], finish=lambda _, loss: twice(loss))


def twice(loss):
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_autograd_numbers_its_nodes_as_in_plain_training(policy):
    """Gradients that meet are added in the order of these numbers."""
    model, batch = GPT(), tokens()

    def nodes_in_a_step():
        before = torch.autograd._get_sequence_nr()
        model(batch, batch).backward()
        return torch.autograd._get_sequence_nr() - before

    plain = [nodes_in_a_step() for _ in range(2)][-1]
    with attach(model, policy=policy):
        assert [nodes_in_a_step() for _ in range(3)] == [plain] * 3
