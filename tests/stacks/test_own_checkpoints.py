"""A model's own calls of ``torch.utils.checkpoint`` are taken over, and nobody else's."""

import copy
import gc
import warnings
from functools import partial

import pytest
import torch
from engines import attach
from support import Measured, count_in_step
from torch import nn
from torch.utils import checkpoint as torch_checkpoint
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import recomp_plugin
from recomp_plugin import BudgetError, RecomputeWarning, plan_model

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")
both_kinds = pytest.mark.parametrize("reentrant", [False, True])
LAYERS = 4


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.norm, self.up, self.down = norm(32), nn.Linear(32, 128), nn.Linear(128, 32)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return self.work(x)

    def work(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x)))))


class SelfCheckpointing(Block):
    reentrant = None

    def forward(self, x):
        if self.reentrant is None:
            return self.work(x)
        return checkpoint(self.work, x, use_reentrant=self.reentrant)


def plainly(net, x, _=None):
    return net.blocks(x)


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(32, 32), nn.Linear(32, 2)
        self.blocks = nn.Sequential(*(block() for _ in range(LAYERS)))
        self.through, self.reentrant, self.x = plainly, False, torch.randn(512, 32)

    def forward(self, x):
        run = partial(checkpoint, use_reentrant=self.reentrant)
        return self.head(self.through(self, self.stem(x), run)).square().mean()

    def loss(self):
        return self(self.x)

    def pair(self, start, x):
        return self.blocks[start + 1](self.blocks[start](x))


def each(call):
    def through(net, x, run):
        for block in net.blocks:
            x = call(run, block, x)
        return x

    return through


def within(net, x, _):
    for block in net.blocks:
        block.reentrant = net.reentrant
    return net.blocks(x)


WAYS = {
    "module": each(lambda run, block, x: run(block, x)),
    "closure": each(lambda run, block, x: run(lambda y: block(y), x)),
    "argument": each(lambda run, block, x: run(lambda module, y: module(y), block, x)),
    "method": lambda net, x, run: run(net.pair, 2, run(partial(net.pair, 0), x)),
    "stack": lambda net, x, run: run(net.blocks, x),
    "sequential": lambda net, x, run: checkpoint_sequential(net.blocks, 2, x, **run.keywords),
    "nested": lambda net, x, run: run(lambda y: WAYS["module"](net, y, run), x),
    "within": within,
}


def setup(way, reentrant, block=None):
    """The model, and a step of plain training from before it began to checkpoint."""
    net = Net(block or (SelfCheckpointing if way == "within" else Block))
    plain = Measured(net, net.loss)
    net.through, net.reentrant = WAYS.get(way, way), reentrant
    return net, plain


# A reentrant call goes on as one that is not, so it takes both paths.
@pytest.mark.parametrize(
    ("way", "reentrant"), [*((way, True) for way in WAYS), ("sequential", False), ("within", False)]
)
def test_it_is_taken_over_and_put_back(way, reentrant, engine, capsys):
    net, plain = setup(way, reentrant)
    products = count_in_step(net.loss, "addmm")
    with attach(net, activation_budget=2 * plain.peak):
        assert all(Measured(net, net.loss).equals(plain) for _ in range(2))
        assert count_in_step(net.loss, "addmm") == 2 * LAYERS + 2 < products
    assert capsys.readouterr().out.count("takes over the model's own checkpointing") == 1
    with attach(net, activation_budget=plain.peak // 2):
        for _ in range(2):
            step = Measured(net, net.loss)
            assert step.equals(plain) and step.peak <= plain.peak // 2
    assert count_in_step(net.loss, "addmm") == products


@both_kinds
def test_a_budget_that_is_too_low_is_refused(reentrant):
    net, plain = setup("closure", reentrant)
    with attach(net, activation_budget=plain.peak // 20), pytest.raises(BudgetError):
        net.loss().backward()


@both_kinds
def test_the_layers_need_no_call_of_the_model(reentrant):
    net = Net()
    net.x.requires_grad_()
    plain = Measured(net, lambda: net.blocks(net.x).sum())
    with attach(net, activation_budget=plain.peak // 2):
        for _ in range(2):
            step = Measured(
                net, lambda: checkpoint_sequential(net.blocks, 4, net.x, reentrant).sum()
            )
            assert step.equals(plain) and step.peak <= plain.peak // 2


def selective():
    return torch_checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "options", [{"use_reentrant": True}, {}, {"early_stop": False}, {"context_fn": selective}]
)
def test_a_closure_may_work_before_and_after_its_layer(options, engine):
    def around(block, x):
        return block(nn.functional.dropout(x.sin(), 0.1).tanh()).cos()

    net = Net()
    net.through = each(lambda _, block, x: around(block, x))
    plain, run = Measured(net, net.loss), partial(checkpoint, use_reentrant=False)
    net.through = each(lambda _, block, x: run(around, block, x, **options))
    with attach(net, activation_budget=plain.peak // 2):
        for _ in range(2):
            step = Measured(net, net.loss)
            assert step.equals(plain) and step.peak <= plain.peak // 2


def test_dropped_gradients_are_reported():
    net = Net()
    net.stem.requires_grad_(False)
    plain = Measured(net, net.loss)
    net.through, net.reentrant = WAYS["module"], True
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs")
        assert not Measured(net, net.loss).equals(plain)
    with attach(net), pytest.warns(RecomputeWarning, match="was dropping gradients") as said:
        assert all(Measured(net, net.loss).equals(plain) for _ in range(2))
    assert len(said) == 1


@both_kinds
@pytest.mark.parametrize("way", ["module", "within"])
def test_buffers_that_advanced_twice_are_reported(way, reentrant, capsys):
    net = Net(partial(SelfCheckpointing, nn.BatchNorm1d))
    twin = copy.deepcopy(net)
    net.through, net.reentrant = WAYS[way], reentrant
    with attach(net, policy="full"), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            assert Measured(net, net.loss).equals(Measured(twin, twin.loss))
    assert all(map(torch.equal, net.buffers(), twin.buffers()))
    told = [str(each.message) for each in said] if reentrant else [capsys.readouterr().out]
    assert len(told) == 1 and told[0].count("advancing buffers such as 'blocks.0.norm.") == 1


def test_buffers_that_stay_as_they_are_get_no_word(capsys):
    net, _ = setup("module", True)
    for block in net.blocks:
        block.register_buffer("mask", torch.ones(4))
    with attach(net):
        net.loss().backward()
    assert "advancing" not in capsys.readouterr().out


@both_kinds
def test_other_models_keep_their_checkpointing(reentrant):
    (net, _), (other, _) = setup("closure", reentrant), setup("closure", reentrant)
    own, products = Measured(other, other.loss), count_in_step(other.loss, "addmm")
    with attach(net, activation_budget="1GB"):
        net.loss().backward()
        step = Measured(other, other.loss)
        assert step.equals(own) and step.peak == own.peak
        both = count_in_step(lambda: net.loss() + other.loss(), "addmm")
        assert both == products + 2 * LAYERS + 2
        output = WAYS["closure"](other, other.stem(net.x), partial(checkpoint, use_reentrant=True))
        assert "CheckpointFunction" in output.grad_fn.name()


def test_torch_is_left_as_it_was_found():
    def state():
        return dict(vars(torch_checkpoint)), dict(vars(torch_checkpoint.CheckpointFunction))

    def fail(*_):
        raise KeyError

    net, plain = setup("module", False)
    gc.collect()
    before = state()
    with attach(net):
        with net.blocks[1].up.register_forward_hook(fail), pytest.raises(KeyError):
            net.loss()
        assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        assert Measured(net, net.loss).equals(plain)
    assert state() == before


@both_kinds
@pytest.mark.parametrize("way", ["nested", "within"])
def test_backward_can_come_after_remove(way, reentrant):
    net, plain = setup(way, reentrant)

    def removed():
        with attach(net):
            return net.loss()

    assert Measured(net, removed).equals(plain)


@pytest.mark.parametrize(("way", "slack"), [("module", 1.05), ("within", 1.5)])
def test_a_layer_with_an_unknown_kernel_can_stay_checkpointed(way, slack):
    """That a layer checkpoints all of itself is only known once the first of its class has run."""

    class Unknown(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cos()

    class WithKernel(SelfCheckpointing):
        def work(self, x):
            return x + self.down(Unknown.apply(self.up(self.norm(x))))

    net, plain = setup(way, False, WithKernel)
    most = int(slack * Measured(net, net.loss).peak)
    with warnings.catch_warnings(), attach(net, policy="full"):
        warnings.filterwarnings("ignore", "What these kernels")
        for _ in range(3):
            step = Measured(net, net.loss)
            assert step.equals(plain) and step.peak <= most < 0.6 * plain.peak


class Dense(Block):
    def forward(self, features):
        return self.work(sum(features))


def test_a_list_that_the_checkpointed_code_extends_is_not_read_again():
    def dense(net, x):
        features = [x]
        for block in net.blocks:
            features.append(block(features))
        return features[-1]

    net = Net(Dense)
    net.through = lambda net, x, _: dense(net, x)
    plain = Measured(net, net.loss)
    net.through = lambda net, x, run: run(dense, net, x)
    with attach(net):
        assert all(Measured(net, net.loss).equals(plain) for _ in range(2))


class InChunks(Block):
    def forward(self, x):
        return torch.cat([checkpoint(self.work, part, use_reentrant=False) for part in x.chunk(4)])


def test_chunks_within_a_layer_stay_checkpointed():
    net = Net(InChunks)
    own = Measured(net, net.loss)
    with attach(net), pytest.warns(RecomputeWarning, match="steps aside within 'blocks.0'"):
        for _ in range(2):
            step = Measured(net, net.loss)
            assert step.equals(own) and step.peak <= 1.1 * own.peak


@both_kinds
def test_under_other_hooks_it_stays_and_the_budget_is_said_not_to_hold(reentrant):
    net, _ = setup("module", reentrant)

    def loss():
        with torch.autograd.graph.save_on_cpu():
            return net.loss()

    products = count_in_step(loss, "addmm")
    with attach(net, activation_budget=1024), pytest.warns(RecomputeWarning, match="budget is not"):
        assert count_in_step(loss, "addmm") == products


@both_kinds
def test_a_layer_that_is_never_called_is_reported(reentrant):
    net, _ = setup("sequential", reentrant)
    with attach(net, layers="blocks"), pytest.warns(RecomputeWarning, match="no budget is enf"):
        net.loss().backward()


@both_kinds
def test_a_dry_run_plans_as_if_there_were_none(reentrant):
    net, _ = setup("module", reentrant)
    forecast, expected = (plan_model(each, net.x).to_dict() for each in (net, Net()))
    assert forecast["spans"] == expected["spans"] != []


@pytest.mark.slow
@pytest.mark.parametrize("way", ["module", "within"])
def test_the_model_still_compiles_into_one_graph(way):
    torch.compiler.reset()
    net, _ = setup(way, False)
    net.loss()
    if way == "within":
        net.through = plainly
    compiled = torch.compile(net.eval(), fullgraph=True, backend="aot_eager")
    own = Measured(net, lambda: compiled(net.x))
    with recomp_plugin.attach(net), warnings.catch_warnings():
        warnings.simplefilter("ignore", RecomputeWarning)
        assert Measured(net, lambda: compiled(net.x)).equals(own)
