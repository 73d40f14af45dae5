"""Names, copies, attaching twice, leaks and exceptions."""

import copy
import gc
import io
import weakref

import pytest
import torch
from engines import attach
from hazard_kit import (
    HIDDEN_BYTES,
    Stack,
    assert_same,
    batch,
    check,
    mean_square,
    torch_state,
    train,
)
from torch.nn import functional as F

from benchmarks.memory import allocator_held
from recomp_plugin.errors import RecomputeWarning

POLICIES = ["selective", "full", "sqrt", "none"]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def outline(model):
    return (
        list(model.state_dict()),
        [(name, id(p)) for name, p in model.named_parameters()],
        [(name, type(module)) for name, module in model.named_modules()],
        repr(model),
    )


def test_names_are_the_same_on_and_off():
    model = Stack()
    before, attributes = outline(model), [set(vars(module)) for module in model.modules()]
    with attach(model):
        for step in range(3):
            mean_square(model, step).backward()
            assert outline(model) == before
    assert outline(model) == before
    assert [set(vars(module)) for module in model.modules()] == attributes


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"recomp_plugin" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_copies_are_independent(duplicate):
    def finish(model, loss):
        twin = duplicate(model)
        assert torch.equal(mean_square(twin, model.step), loss)
        for weight in twin.parameters():
            weight.detach().zero_()
        assert not twin(batch(0)).any()
        loss.backward()

    check(Stack, finish=finish)


def test_attaching_twice_does_not_stack():
    handles = []

    def attached():
        model = Stack()
        handles.append(attach(model, policy="none"))
        return model

    with pytest.warns(RecomputeWarning, match="already attached") as notices:
        run = train(attached, {"policy": "full"})
    assert len(notices) == 1
    assert_same(run, train(Stack))
    assert run.held == train(Stack, {"policy": "full"}).held
    assert not handles[0].metrics


@pytest.mark.filterwarnings("ignore")
def test_fitting_twice():
    import lightning

    from recomp_plugin import SelectiveRecompute

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Stack()

        def training_step(self, step, _):
            return mean_square(self.net, int(step))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    def fit_twice(callbacks):
        torch.manual_seed(0)
        task = Task()
        for _ in range(2):
            lightning.Trainer(
                accelerator="cpu", max_epochs=1, callbacks=list(callbacks), logger=False,
                enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
            ).fit(task, [0, 1, 2])  # fmt: skip
            assert not any("forward" in vars(module) for module in task.modules())
        return task.state_dict()

    callback = SelectiveRecompute()
    torch.testing.assert_close(fit_twice([callback]), fit_twice([]), rtol=0, atol=0)
    assert callback.metrics["recompute/freed_mib"] > 0


@pytest.mark.parametrize("trained", [0, 2])
@pytest.mark.parametrize("policy", POLICIES)
def test_forwards_without_backward_leak_nothing(policy, trained, no_collector):
    model = Stack(lambda _, hidden: F.dropout(hidden.tanh(), 0.1).softmax(-1))
    before = torch_state()
    with attach(model, policy=policy):
        for step in range(trained):
            mean_square(model, step).backward()

        def abandon():
            for step in range(3):
                mean_square(model, step)

        assert allocator_held(abandon) == 0
        assert torch_state() == before


@pytest.mark.parametrize("policy", POLICIES)
def test_no_tensor_outlives_its_step(policy, no_collector):
    storages = []

    def odd(_, hidden):
        storages.append(weakref.ref(hidden.untyped_storage()))
        return F.dropout(hidden, 0.1)

    model = Stack(odd)
    mean_square(model, 0).backward()
    with attach(model, policy=policy):
        for _ in range(3):
            assert allocator_held(lambda: mean_square(model, 0).backward()) == 0
    assert all(storage() is None for storage in storages)


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("where", ["layer", "between layers", "operator", "backward"])
def test_training_goes_on_after_an_exception(where, at):
    def odd(block, hidden):
        if block.failing and where == "layer":
            fail()
        if block.failing and where == "operator":
            hidden @ hidden
        if block.failing and where == "backward":
            hidden.register_hook(fail)
        return F.dropout(hidden, 0.1)

    def through(model, x):
        for block in model.blocks:
            x = block(x)
            if block.failing and where == "between layers":
                fail()
        return x

    def loss(model, step):
        if step == at:
            before, model.blocks[1].failing = torch_state(), True
            with pytest.raises(RuntimeError if where == "operator" else Failure):
                mean_square(model, step).backward()
            model.blocks[1].failing = False
            assert torch_state() == before
        return mean_square(model, step)

    check(lambda: Stack(odd, through, failing=bool), loss=loss)


@pytest.mark.parametrize("trained", [0, 2])
def test_remove_between_forward_and_backward(trained):
    def gradients(options):
        torch.manual_seed(0)
        model, before = Stack(), torch_state()
        handle = options and attach(model, **options)
        for step in range(trained):
            mean_square(model, step).backward()
        loss = mean_square(model, 9)
        if handle:
            handle.remove()
        assert torch_state() == before
        loss.backward()
        assert allocator_held(lambda: mean_square(model, 0)) > 12 * HIDDEN_BYTES
        return [p.grad for p in model.parameters()]

    torch.testing.assert_close(gradients({"policy": "full"}), gradients(None), rtol=0, atol=0)


def test_an_attached_model_can_be_exported():
    def loss(model, step):
        x = batch(step)
        if step == 2:
            with torch.random.fork_rng():
                assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
        return mean_square(model, step)

    check(Stack, ("full",), loss=loss)
