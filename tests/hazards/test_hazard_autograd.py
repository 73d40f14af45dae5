"""Other uses of autograd and of torch's modes, inside layers and around them."""

import concurrent.futures
import contextlib
import functools
import warnings

import pytest
import torch
from engines import assert_ran, attach
from hazard_kit import HIDDEN, WIDTH, Stack, batch, check, mean_square, torch_state
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from recomp_plugin.errors import RecomputeWarning


def noisy(_, hidden):
    return F.dropout(hidden * 2, 0.2).add_(1)


def twice(model, loss):
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def by_parts(model, loss):
    for block in model.blocks:
        loss.backward(inputs=list(block.parameters()), retain_graph=True)


def by_grad(model, loss):
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient


def penalised(model, loss):
    (gradient,) = torch.autograd.grad(loss, model.stem.weight, create_graph=True)
    (loss + gradient.square().sum()).backward()


def batched(model, loss):
    weight = model.stem.weight
    (rows,) = torch.autograd.grad(loss, weight, torch.ones(2), is_grads_batched=True)
    weight.grad = rows.sum(0)


def on_another_thread(model, loss):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


@pytest.mark.parametrize(
    "finish", [twice, by_parts, by_grad, penalised, batched, on_another_thread]
)
def test_ways_to_run_backward(finish):
    # A retained graph leaves little between the leanest peak and the plain one.
    check(lambda: Stack(noisy), finish=finish, frees=4096)


def test_forwards_outstanding_together_end_in_any_order():
    def loss(model, step):
        first, second = mean_square(model, step), mean_square(model, step + 9)
        first.backward()
        return second

    check(lambda: Stack(noisy), ("selective", "full", "sqrt"), loss=loss)


def test_saved_tensors_read_twice():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden):
            ctx.save_for_backward(hidden)
            return hidden**3

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient * ctx.saved_tensors[0] * ctx.saved_tensors[0]

    def odd(_, hidden):
        result = (hidden * 2).sin()
        assert torch.equal(result.grad_fn._saved_self, result.grad_fn._saved_self)
        return Cube.apply(result + hidden / 4)

    check(lambda: Stack(odd))


def force(_, hidden):
    """A gradient taken in forward, whose inputs are then read again and overwritten."""
    position = hidden + 1
    energy = (position * 2).sin().sum()
    (gradient,) = torch.autograd.grad(energy, hidden, create_graph=True)
    return gradient * (position + 2).sin() + position.mul_(0.5).sin()


def wave(hidden):
    return (hidden * 2).sin().cos()


def under(context):
    def odd(_, hidden):
        with context():
            return wave(hidden)

    return odd


class Halving(TorchDispatchMode):
    """Changes results, so a rebuild that missed it or met it again would show."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is torch.ops.aten.gelu.default else result


class Swapping(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (F.silu if func is F.gelu else func)(*args, **(kwargs or {}))


def in_half_precision():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float())


def threaded(_, hidden):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(wave, hidden * 2).result()


def compiled(hidden, scale):
    return torch.compile(mix, backend="aot_eager")(hidden, scale)


def mix(hidden, scale):
    return wave(hidden @ scale.data.T @ scale / 999)


@functools.cache
def scripted():
    return torch.jit.script(wave)


INSIDE = {
    "autograd.grad": force,
    "func.grad": lambda _, h: torch.func.grad(lambda x: wave(x).sum())(h * 2),
    "vmap": lambda _, h: torch.vmap(wave)(h),
    "jvp": lambda _, h: torch.func.jvp(wave, (h,), (h * 2,))[1],
    "checkpoint": lambda b, h: checkpoint(noisy, b, wave(h), use_reentrant=False),
    "reentrant checkpoint": lambda b, h: checkpoint(noisy, b, wave(h), use_reentrant=True),
    "save_on_cpu": under(torch.autograd.graph.save_on_cpu),
    "lossy hooks": under(in_half_precision),
    "dispatch mode": under(lambda: FlopCounterMode(display=False)),
    "thread": threaded,
    "cond": lambda _, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h * 2,)),
    "script": lambda _, h: scripted()(h),
    "compiled function": lambda b, h: compiled(h, b.scale),
}


@pytest.mark.parametrize("name", INSIDE)
def test_inside_a_layer(name):
    transforms = dict.fromkeys(["func.grad", "vmap", "jvp", "dispatch mode"], "a transform")
    reasons = transforms | {"cond": "higher-order"}
    check(lambda: Stack(INSIDE[name]), left_to_python=reasons.get(name))


@pytest.mark.parametrize("around_backward", [False, True])
@pytest.mark.parametrize("mode", [Halving, Swapping])
def test_under_the_users_modes(mode, around_backward):
    def loss(model, step):
        with mode():
            return mean_square(model, step)

    def finish(_, loss):
        with mode() if around_backward else contextlib.nullcontext():
            loss.backward()

    check(Stack, loss=loss, finish=finish, left_to_python="dispatch" if mode is Halving else None)


def test_under_anomaly_detection():
    with torch.autograd.set_detect_anomaly(True):
        check(lambda: Stack(noisy), ("full",))


def test_validation_between_steps():
    def finish(model, loss):
        with torch.inference_mode():
            mean_square(model, 9)
        loss.backward()
        with torch.no_grad():
            mean_square(model, 9)

    check(lambda: Stack(noisy, member=lambda: nn.Linear(HIDDEN, 1)), finish=finish)


def test_threads_that_share_a_model():
    def loss(model, step):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            other = pool.submit(mean_square, model, step + 9).result()
        return other + mean_square(model, step)

    # Backward's order follows each thread's count of nodes, so this thread's must lead in all runs.
    for _ in range(20):
        mean_square(Stack(), 0)
    check(Stack, ("selective", "full", "sqrt"), loss=loss)


def checkpointed(reentrant):
    def through(model, x):
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return lambda: Stack(noisy, through)


def offloaded(model, step):
    with torch.autograd.graph.save_on_cpu():
        return mean_square(model, step)


def functional_gradient(model, step):
    def loss(weights):
        return torch.func.functional_call(model, weights, batch(step)).square().mean()

    return torch.func.grad(loss)(dict(model.named_parameters()))["stem.weight"].square().sum()


def dual(model, step):
    with forward_ad.dual_level():
        result = model(forward_ad.make_dual(batch(step), batch(9)))
        return forward_ad.unpack_dual(result).tangent.square().mean()


AROUND = {
    "save_on_cpu": (Stack, offloaded),
    "func.grad": (Stack, functional_gradient),
    "vmap": (Stack, lambda model, step: torch.vmap(model)(batch(step)).square().mean()),
    "forward mode": (Stack, dual),
}


@pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_around_the_layers_are_taken_over(reentrant):
    runs = check(checkpointed(reentrant), ("selective", "full"), frees=0)
    assert_ran(runs["full"].plan)


@pytest.mark.parametrize("name", AROUND)
def test_steps_aside_with_one_notice(name):
    make, loss = AROUND[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(make, ("selective",), frees=0, loss=loss)
    notices = [str(w.message) for w in caught if w.category is RecomputeWarning]
    assert len(notices) == 1
    assert "steps aside" in notices[0]


def test_a_compiled_function_inside_a_layer_is_compiled_as_often():
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    function = torch.compile(
        lambda hidden: wave(hidden @ hidden.mT @ hidden / 999), backend=counting
    )
    check(lambda: Stack(lambda _, hidden: function(hidden)), ("selective", "full"))
    assert len(graphs) == 1


def test_the_users_counter_sees_replays():
    def flops(**options):
        model = Stack()
        with attach(model, **options):
            mean_square(model, 0).backward()
            with FlopCounterMode(display=False) as counter:
                mean_square(model, 0).backward()
        return counter.get_total_flops()

    assert flops(policy="full") - flops(policy="none") == 3 * 2 * 128 * WIDTH * HIDDEN


@pytest.mark.parametrize("policy", ["selective", "full", "sqrt"])
def test_two_attached_models_train_against_each_other(policy):
    def weights(attached):
        torch.manual_seed(0)
        maker, critic = models = Stack(noisy), Stack(noisy)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in models]
        before = torch_state()
        with contextlib.ExitStack() as stack:
            for model in models if attached else ():
                stack.enter_context(attach(model, policy=policy))
            for step in range(4):
                fake = maker(batch(step))
                (critic(fake.detach()) - critic(batch(step + 9))).tanh().mean().backward()
                optimizers[1].step()
                critic(fake).tanh().mean().neg().backward()
                optimizers[0].step()
                for optimizer in optimizers:
                    optimizer.zero_grad()
            del fake
            assert torch_state() == before
        return [model.state_dict() for model in models]

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


class Classifier(Stack):
    def __init__(self, **flags):
        super().__init__()
        self.head, self.flags = nn.Linear(WIDTH, 37), flags

    def forward(self, x):
        target = x.flatten(0, 1).argmax(-1)
        return F.cross_entropy(self.head(super().forward(x)).flatten(0, 1), target, **self.flags)


@pytest.mark.parametrize("finish", [twice, penalised])
@pytest.mark.parametrize(
    "flags",
    [
        {"reduction": "none", "ignore_index": 3},
        {"weight": torch.linspace(0.5, 2, 37)},
        {"weight": torch.linspace(0.5, 2, 37), "label_smoothing": 0.1},
    ],
    ids=["unreduced", "weighted", "smoothed"],
)
def test_cross_entropy_in_the_model(flags, finish):
    def loss(model, step):
        return model(batch(step)).mean()

    check(lambda: Classifier(**flags), ("full", "budget"), frees=4096, loss=loss, finish=finish)
