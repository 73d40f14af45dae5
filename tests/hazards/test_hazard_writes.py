"""Writes: in-place operators, overwritten anchors and kernels that the dispatcher cannot see."""

import ctypes
import itertools
import threading

import numpy as np
import pytest
import torch
from hazard_kit import (
    HIDDEN,
    HIDDEN_BYTES,
    OVERWRITTEN,
    STEPS,
    Stack,
    assert_same,
    backward,
    check,
    mean_square,
    raw_memory,
    train,
)
from torch.nn import functional as F

from recomp_plugin.errors import RebuildError

POLICIES = ("selective", "full", "sqrt")


def slices(_, hidden):
    hidden = hidden * 2
    hidden[:, ::2] *= 0.5
    hidden[..., :3] = 1
    hidden.transpose(0, 1)[1].add_(1)
    return hidden


def assembled(_, hidden):
    out = torch.empty_like(hidden)
    out[..., :32], out[..., 32:] = hidden[..., 32:].sin(), hidden[..., :32].cos()
    return out


def read_then_written(_, hidden):
    before = (hidden + 1).sin()
    return before * hidden.mul_(0.5).add_(hidden)


def with_out(block, hidden):
    scratch = block.scale * 2
    first = (hidden + scratch).sin()
    torch.mul(block.scale, 3, out=scratch)
    torch._foreach_add_([scratch], 1.0)
    return first + (hidden + scratch).sin()


IN_PLACE = {
    "activation": lambda _, hidden: F.silu(hidden.relu_() * 2, inplace=True),
    "slices": slices,
    "assembled": assembled,
    "read then written": read_then_written,
    "out=": with_out,
    "metadata": lambda _, h: (h * 2).transpose_(0, 1).unsqueeze_(0).sin()[0].transpose(0, 1),
    "saved then written through .data": lambda _, h: (h.sin(), h.data.mul_(2))[0],
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_operators(name):
    check(lambda: Stack(IN_PLACE[name]))


def by_operator(tensor):
    with torch.no_grad():
        tensor[-1] += 0.25


def by_data(tensor):
    tensor.data[-1] += 0.25


def by_numpy(tensor):
    tensor.detach().numpy()[-1] += 0.25


def by_address(address, tensor):
    np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))[-1] += 0.25


def by_pointer(tensor):
    by_address(tensor.data_ptr(), tensor)


def by_storage_pointer(tensor):
    by_address(tensor.untyped_storage().data_ptr(), tensor)


def by_extension(tensor):
    raw_memory(tensor)[-1] += 0.25


def by_thread(tensor):
    thread = threading.Thread(target=by_operator, args=(tensor.detach(),))
    thread.start()
    thread.join()


def read_scale(block, hidden):
    """Autograd does not save the buffer, so plain training lets anyone overwrite it."""
    return hidden + block.scale


@pytest.mark.parametrize("since", [0, 2])
@pytest.mark.parametrize("write", [by_operator, by_data, by_numpy, by_pointer, by_storage_pointer])
def test_anchor_overwritten_inside_its_layer(write, since):
    def odd(block, hidden):
        hidden = read_scale(block, hidden)
        if block.step >= since:
            write(block.scale)
        return hidden

    check(lambda: Stack(odd), POLICIES)


@pytest.mark.parametrize("write", [by_operator, by_data, by_numpy])
def test_weight_overwritten_inside_its_layer(write):
    def odd(block, hidden):
        write(block.up.bias)
        return hidden

    check(lambda: Stack(odd))


@pytest.mark.parametrize("since", [0, 2])
def test_anchor_overwritten_in_a_later_layer(since):
    def make():
        def odd(block, hidden):
            if block is model.blocks[-1] and block.step >= since:
                by_operator(model.blocks[0].scale)
            return read_scale(block, hidden)

        model = Stack(odd)
        return model

    check(make)


def test_anchor_overwritten_by_a_forward_without_gradients():
    def odd(block, hidden):
        by_operator(block.scale)
        return read_scale(block, hidden)

    def with_teacher(model, step):
        loss = mean_square(model, step)
        with torch.no_grad():
            weight = mean_square(model, step + 9)
        return loss / weight

    check(lambda: Stack(odd), loss=with_teacher)


def test_anchor_overwritten_between_layers_at_every_step():
    def through(model, x):
        for block in model.blocks:
            x = block(x)
            by_operator(block.scale)
        return x

    check(lambda: Stack(read_scale, through), left_to_python=OVERWRITTEN)


def test_residual_stream_updated_in_place_between_layers():
    def through(model, x):
        for block in model.blocks:
            x = block(x).mul_(0.9)
            x.data[-1] += 0.25
        return x

    check(lambda: Stack(through=through))


def check_refused(write, make, finish=lambda _: backward):
    """``make`` and ``finish`` are given the write. It is refused, and nothing else is."""
    check(lambda: make(id), POLICIES, finish=finish(id))
    how = {"make": lambda: make(write), "finish": finish(write)}
    for policy in POLICIES:
        with pytest.raises(RebuildError, match=r"layer 'blocks\..*policy='none'"):
            train(options={"policy": policy}, **how)
    assert_same(train(options={"policy": "none"}, **how), train(**how))


@pytest.mark.parametrize("write", [by_operator, by_data, by_numpy])
@pytest.mark.parametrize("target", ["scale", "up.bias"])
def test_anchor_overwritten_between_layers_from_a_later_step(write, target):
    def make(write):
        def through(model, x):
            for block in model.blocks:
                x = block(x)
                if model.step >= 2:
                    write(block.state_dict(keep_vars=True)[target])
            return x

        return Stack(read_scale, through)

    if target == "scale":
        check(lambda: make(write))
    else:
        check_refused(write, make)


@pytest.mark.parametrize("since", [0, 2])
@pytest.mark.parametrize("target", ["scale", "up.weight"])
@pytest.mark.parametrize("write", [by_data, by_numpy])
def test_anchor_overwritten_before_backward(write, target, since):
    def finishing(write):
        def finish(model, loss):
            if model.step >= since:
                write(model.blocks[0].state_dict(keep_vars=True)[target])
            loss.backward()

        return finish

    if target == "scale":
        check(lambda: Stack(read_scale), finish=finishing(write))
    else:
        check_refused(write, lambda _: Stack(read_scale), finishing)


@pytest.mark.parametrize("losses", ["two forwards", "kept graph"])
def test_an_optimizer_steps_between_two_backwards_under_autocast(losses):
    def loss(model, step):
        with torch.autocast("cpu"):
            return mean_square(model, step)

    def finish(model, first):
        second = loss(model, 9) if losses == "two forwards" else first
        first.backward(retain_graph=second is first)
        linears = (m for m in model.modules() if isinstance(m, torch.nn.Linear))
        torch.optim.SGD([p for m in linears for p in m.parameters()], lr=0.1).step()
        second.backward()

    check(Stack, POLICIES, loss=loss, finish=finish)


def test_reading_through_data_or_numpy_before_backward_is_harmless():
    def finish(model, loss):
        assert all(p.data.norm() + p.detach().numpy().std() >= 0 for p in model.parameters())
        loss.backward()

    check(Stack, finish=finish)


def test_weights_replaced_before_backward():
    def finish(model, loss):
        for block in model.blocks:
            block.up.weight.data = block.up.weight.data * 0.9
        loss.backward()

    check(Stack, finish=finish)


def test_anchor_shared_with_numpy_from_the_start():
    def odd(block, hidden):
        hidden = hidden + torch.from_numpy(block.array)
        block.array[-1] += 1
        return hidden

    check(lambda: Stack(odd, array=lambda: np.ones((32, HIDDEN), np.float32)))


@pytest.mark.parametrize("write", [by_numpy, by_pointer, by_extension, by_thread])
def test_hidden_write_to_a_value(write):
    def odd(_, hidden):
        hidden = hidden * 2
        before = (hidden + 1).sin()
        write(hidden)
        return before + hidden.sin()

    is_unseen = write in (by_extension, by_thread)
    runs = check(lambda: Stack(odd), left_to_python="behind the dispatcher" if is_unseen else None)
    reasons = {span["reason"] for span in runs["full"].plan.to_dict()["spans"]}
    assert any("foreign kernel" in why or "no dispatched write" in why for why in reasons)


def test_extension_that_overwrites_a_buffer():
    def make(write):
        def odd(block, hidden):
            hidden = read_scale(block, hidden)
            write(block.scale)
            return hidden

        return Stack(odd)

    check(lambda: make(by_extension))


@pytest.mark.parametrize("since", [0, 2])
@pytest.mark.parametrize("policy", [*POLICIES, "none"])
@pytest.mark.parametrize("where", ["input", "dropped", "weight"])
def test_a_modified_saved_tensor_raises_as_in_plain(where, policy, since):
    def odd(block, hidden):
        hidden = hidden * 2
        result = hidden.sin()
        if where == "dropped" and block.step >= since:
            hidden.add_(1)
        return result

    def through(model, x):
        model.first = x
        return model.blocks[2](model.blocks[1](model.blocks[0](x)))

    def finish(model, loss):
        if where != "dropped" and model.step >= since:
            by_operator(model.first if where == "input" else model.blocks[1].down.weight)
        loss.backward()

    for options in (None, {"policy": policy}):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            train(lambda: Stack(odd, through), options, finish=finish)


class AddInPlace(torch.autograd.Function):
    """Like a fused residual kernel: it writes its input and a fresh tensor, and marks neither."""

    @staticmethod
    def forward(ctx, hidden, amount):
        out = torch.zeros_like(hidden)
        raw_memory(hidden)[100:] += amount
        raw_memory(out)[100:] += amount * raw_memory(hidden)[100:]
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class GradientOverInput(torch.autograd.Function):
    """Like a fused SwiGLU kernel: backward writes its result over the tensor it saved."""

    @staticmethod
    def forward(ctx, hidden):
        ctx.save_for_backward(hidden)
        return hidden * hidden / 2

    @staticmethod
    def backward(ctx, gradient):
        (hidden,) = ctx.saved_tensors
        raw_memory(hidden)[100:] *= raw_memory(gradient.contiguous())[100:]
        return hidden


@torch.library.custom_op("hazards::undeclared_add", mutates_args=())
def undeclared_add(hidden: torch.Tensor, amount: float) -> torch.Tensor:
    raw_memory(hidden)[100:] += amount
    return hidden.clone()


undeclared_add.register_autograd(lambda _, gradient: (gradient, None))


@torch.library.custom_op("hazards::declared_add", mutates_args=("hidden",))
def declared_add(hidden: torch.Tensor, amount: float) -> None:
    raw_memory(hidden)[100:] += amount


FOREIGN = {
    "function": AddInPlace.apply,
    "undeclared operator": undeclared_add,
    "declared operator": lambda hidden, amount: declared_add(hidden.detach(), amount) or hidden,
    "in backward": lambda hidden, _: GradientOverInput.apply(hidden),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_foreign_kernels_that_write_and_add_zeros_at_first(name):
    def odd(block, hidden):
        hidden = hidden.tanh() * 2
        before = (hidden + 1).sin()
        result = FOREIGN[name](hidden, 0.1 * block.step)
        return before + result.sin() + (hidden + 2).sin()

    check(lambda: Stack(odd))


def test_foreign_kernel_between_layers_writes_their_output():
    def through(model, x):
        for block in model.blocks:
            x = block(x)
            x = x + AddInPlace.apply(x, 0.1 * model.step)
        return x

    check(lambda: Stack(through=through))


def test_custom_function_gets_back_the_parameter_that_it_saved():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight):
            ctx.save_for_backward(hidden, weight)
            return hidden * weight

        @staticmethod
        def backward(ctx, gradient):
            hidden, weight = ctx.saved_tensors
            return gradient * weight, (gradient * hidden).sum((0, 1)) * getattr(weight, "boost", 1)

    def odd(block, hidden):
        block.up.bias.boost = 3
        return Scale.apply(hidden, block.up.bias)

    check(lambda: Stack(odd))


_calls = itertools.count()


@torch.library.custom_op("hazards::jitter", mutates_args=())
def jitter(hidden: torch.Tensor) -> torch.Tensor:
    return hidden + next(_calls) % 7 / 100


jitter.register_autograd(lambda _, gradient: gradient)


def test_a_foreign_operator_that_never_repeats_pins_only_its_own_tensors():
    def make():
        global _calls
        _calls = itertools.count()
        return Stack(lambda _, hidden: jitter(hidden))

    full = check(make)["full"]
    assert full.held <= train(Stack, {"policy": "full"}).held + 3 * HIDDEN_BYTES
    assert "jitter" in str(full.plan)
    assert "foreign operator" in str(full.plan)


_attention_calls = []


@torch.library.custom_op("hazards::flash_attn", mutates_args=())
def flash_attn(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    _attention_calls.append(None)
    return (query @ key.mT / 8).softmax(-1) @ value


def attention_backward(ctx, gradient):
    with torch.enable_grad():
        query, key, value = inputs = [t.detach().requires_grad_() for t in ctx.saved_tensors]
        return torch.autograd.grad((query @ key.mT / 8).softmax(-1) @ value, inputs, gradient)


flash_attn.register_autograd(
    attention_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def test_foreign_attention_is_never_replayed():
    def make():
        _attention_calls.clear()
        return Stack(lambda _, hidden: flash_attn(hidden, hidden * 2, hidden + 1))

    runs = check(make, observe=lambda _: {"calls": torch.tensor(len(_attention_calls))})
    assert len(_attention_calls) == 3 * (STEPS + 1)
    assert "not recomputed in 3 of 3 layers" in str(runs["selective"].plan)


def test_anchor_given_to_an_operator_that_declares_its_write():
    def odd(block, hidden):
        hidden = read_scale(block, hidden)
        declared_add(block.scale, 0.1 * block.step)
        return hidden

    check(lambda: Stack(odd))


def test_anchor_reshaped_in_place():
    def odd(block, hidden):
        hidden = read_scale(block, hidden)
        block.scale.t_().t_()
        return hidden

    check(lambda: Stack(odd))


def test_statistics_written_by_an_operator_whose_schema_is_silent():
    def odd(block, hidden):
        mean, variance = block.scale[0], block.scale[1]
        hidden = read_scale(block, hidden)
        torch.batch_norm_update_stats(hidden.detach().flatten(0, 1), mean, variance, 0.1)
        return hidden

    check(lambda: Stack(odd))


def test_copy_of_foreign_memory_keeps_its_alignment():
    addresses = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.sub.Tensor:
                addresses.append(args[1].data_ptr() % 64)
            return func(*args, **(kwargs or {}))

    array = np.ones(HIDDEN + 16, np.float32)
    start = next(i for i in range(16) if array[i:].ctypes.data % 64 == 20)
    offset = torch.from_numpy(array[start : start + HIDDEN])

    def finish(_, loss):
        with Spy():
            loss.backward()

    check(lambda: Stack(lambda _, hidden: hidden - offset), ("full",), finish=finish)
    assert set(addresses) == {20}


def test_weights_updated_during_backward():
    def update(weight):
        weight.data -= 0.05 * weight.grad
        weight.grad = None

    def make():
        model = Stack()
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        return model

    check(make)


@pytest.mark.parametrize("saves", [torch.sin, torch.tanh], ids=["input", "output"])
def test_saved_tensor_given_other_data(saves):
    def odd(_, hidden):
        doubled = hidden * 2
        result = saves(doubled)
        target = doubled if saves is torch.sin else result
        target.data = target.data.sign()
        return result

    check(lambda: Stack(odd), ("selective", "full", "none", "budget"))


def through_a_capsule(tensor, amount):
    torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)).add_(amount)


def through_apply(tensor, amount):
    tensor[0, 0].apply_(lambda number: number + amount)


@pytest.mark.parametrize("write", [through_a_capsule, through_apply])
def test_undispatched_write_that_adds_zeros_at_first(write):
    def odd(block, hidden):
        hidden = hidden * 2
        write(hidden.detach(), 0.5 * (block.step > 1))
        return hidden

    check(lambda: Stack(odd))


def test_layer_with_nothing_to_drop_overwrites_an_earlier_anchor():
    def make():
        def odd(block, hidden):
            if block is model.blocks[-1]:
                return hidden if block.step < 2 else hidden + model.blocks[0].scale.add_(1).mean()
            return read_scale(block, hidden)

        model = Stack(odd)
        return model

    plain = train(make)
    peak = train(make, {"policy": "none"}).plan.activation_peak_bytes
    run = train(make, {"activation_budget": int(0.8 * peak), "cost": "flops"})
    assert_same(run, plain)
    assert run.held < plain.held


class AddWithSeparateContext(torch.autograd.Function):
    @staticmethod
    def forward(hidden, amount):
        raw_memory(hidden)[100:] += amount
        return hidden * hidden

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], None)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0], None


def test_custom_function_with_a_separate_context():
    apply, own = AddWithSeparateContext.apply, dict(vars(AddWithSeparateContext))
    check(lambda: Stack(lambda block, hidden: apply(hidden * 2, 0.1 * block.step)))
    assert vars(AddWithSeparateContext) == own
