"""Unusual tensors and operators, and paths that depend on the data."""

import collections
import dataclasses

import pytest
import torch
from hazard_kit import HIDDEN, LENGTH, SETTINGS, Block, Stack, batch, check
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only


class Tagged(torch.Tensor):
    """A subclass that only ``__torch_function__`` knows about."""


class Boxed(torch.Tensor):
    """A subclass with no storage of its own."""

    @staticmethod
    def __new__(cls, inner):
        box = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda box: box.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return cls(result) if func is torch.ops.aten.detach.default else result


def conjugated(_, hidden):
    z = torch.view_as_complex(hidden.unflatten(-1, (-1, 2)))
    return torch.cat([(z.conj() * z.sin()).real, z.conj().imag.sin()], -1)


def nested(layout):
    def odd(_, hidden):
        rows = torch.nested.as_nested_tensor([hidden[0, :5], hidden[1, :9]], layout=layout)
        return hidden + sum(row.mean(0) for row in F.gelu(rows * 2).unbind())

    return odd


def in_inference_mode(block, hidden):
    with torch.inference_mode():
        gate = F.dropout(F.linear(hidden, block.down.weight), 0.2).softmax(-1).amax(-1, True)
    return (hidden + gate).sin() * gate.clone()


UNUSUAL = {
    "conjugate and negative views": conjugated,
    "overlapping": lambda _, h: h + (h * 2).unfold(1, 3, 1).sin().mean((1, 3)).unsqueeze(1),
    "expanded and offset": lambda _, h: h * (h * 2)[:, 5:6, 3:4].expand_as(h) * h.flip(1),
    "reinterpreted": lambda _, h: h * ((h.detach() * 2).view(torch.int32) >> 30).float(),
    "empty": lambda _, h: torch.cat([(h[:, :0] * 2).sin(), h, (h[:, 32:] + 1).cos()], 1),
    "scalars": lambda _, h: (h * torch.tensor(0.1, dtype=torch.float64) + h.mean() * 1e-3).sin(),
    "argument flags": lambda _, h: F.gelu(h, approximate="tanh").add(h, alpha=0.3)
    * h.detach().div(0.7, rounding_mode="floor") * h.var(-1, correction=0, keepdim=True),
    "sparse": lambda b, h: h + torch.sparse.mm(b.scale.to_sparse(), h[0].T * 2).mean() / 9,
    "compressed": lambda b, h: h + (b.scale.to_sparse_csr() @ (h[0].T * 2)).sin().mean(),
    "mkldnn": lambda _, h: (h * 2).to_mkldnn().relu().to_dense(),
    "quantised": lambda _, h: (
        h * torch.quantize_per_tensor(h.detach(), 0.1, 0, torch.qint8).dequantize()
    ),
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "function subclass": lambda _, h: (h.as_subclass(Tagged) * 2).sin().as_subclass(torch.Tensor),
    "wrapper subclass": lambda b, h: (h * Boxed(b.scale)).sin(),
    "inference tensors": in_inference_mode,
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_tensors(name):
    layouts = (
        "conjugate and negative views",
        "sparse",
        "compressed",
        "mkldnn",
        "quantised",
        "nested",
    )
    reasons = dict.fromkeys(layouts, "unusual tensors") | {"inference tensors": "inference mode"}
    reasons |= dict.fromkeys(["jagged", "wrapper subclass"], "subclass")
    check(lambda: Stack(UNUSUAL[name]), left_to_python=reasons.get(name))


def smoothed(block, hidden):
    target, weight = torch.arange(128) % HIDDEN, block.scale[0]
    return hidden * F.cross_entropy(hidden.flatten(0, 1), target, weight, label_smoothing=0.1) / 4


def square(hidden):
    return hidden[0, :, :LENGTH].detach()


# Torch computes each of these another way when any dispatch mode is on.
MODE_SENSITIVE = {
    "matmul by one matrix": lambda b, h: (
        h * (h.view(4, 1, -1) @ b.scale.view(1, -1, 1).repeat(1, 1, 64)) / 999
    ),
    "matmul of one matrix": lambda b, h: (b.scale[None, :, :LENGTH] @ h) / LENGTH,
    "svdvals": lambda _, h: h / torch.linalg.svdvals(square(h)).mean(),
    "spectral norm": lambda _, h: h / torch.linalg.matrix_norm(square(h), 2),
    "eigvalsh": lambda _, h: h / torch.linalg.eigvalsh(square(h)).abs().mean(),
    "eigvals": lambda _, h: h / torch.linalg.eigvals(square(h)).abs().mean(),
    "label smoothing": smoothed,
    "products": lambda _, h: h * (1 + h / 9).cumprod(-1) * (1 + h / 9).prod(-1, keepdim=True),
    "extremes": lambda _, h: h * h.max() * h.median() + h.cummax(1).values + h[0].trace() / 9,
    "determinant": lambda _, h: h * torch.linalg.det(h[0, :4, :4] + torch.eye(4)).tanh(),
}


@pytest.mark.parametrize("name", MODE_SENSITIVE)
def test_operators_that_notice_a_dispatch_mode(name):
    is_native = name in ("matmul of one matrix", "products", "extremes", "determinant")
    reason = None if is_native else "another course"
    check(lambda: Stack(MODE_SENSITIVE[name]), (*SETTINGS, "none"), left_to_python=reason)


def experts(block, hidden):
    tokens = hidden.flatten(0, 1)
    # Rounding makes most scores tie.
    scores = (tokens[:, :4] * 2).round() + tokens[:, :4] - tokens[:, :4].detach()
    weights, chosen = scores.softmax(-1).topk(2)
    out = torch.zeros_like(tokens)
    for index in chosen.unique().tolist():
        rows, slots = torch.where(chosen == index)
        out.index_add_(
            0, rows, F.silu(block.experts[index](tokens[rows])) * weights[rows, slots, None]
        )
    return out.view_as(hidden)


def test_routing_with_ties_is_never_replayed():
    def make():
        return Stack(
            experts, experts=lambda: nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in "abcd")
        )

    def finish(_, loss):
        with torch.profiler.profile() as profile:
            loss.backward()
        assert not {"aten::topk", "aten::index_add_"} & {e.name for e in profile.events()}

    runs = check(make, ("selective", "sqrt"))
    runs |= check(make, ("full",), finish=finish, steps=3)
    assert "not known to" in str(runs["full"].plan)


def test_grouped_matmul_leaves_rows_unwritten():
    def odd(block, hidden):
        ends = torch.tensor([40, 100], dtype=torch.int32)
        rows = torch._grouped_mm(hidden.detach().flatten(0, 1), block.weights.detach(), ends)
        # Leaves different bytes in memory that a rebuild may be given.
        torch.full_like(rows, block.step + 1.0)
        return hidden * rows[:LENGTH].view(LENGTH, HIDDEN)

    check(lambda: Stack(odd, weights=lambda: nn.Parameter(torch.randn(2, HIDDEN, HIDDEN) / 8)))


def branching(block, hidden):
    for _ in range(block.step % 3):
        hidden = hidden.sin() * 2
    return hidden.cos() if hidden.flatten()[0] > 0 else F.dropout(hidden, 0.1) + hidden.tanh()


def layer_drop(model, x):
    for index, block in enumerate(model.blocks):
        if index != model.step % 4:
            x = block(x)
    return x


def test_control_flow_that_depends_on_the_data():
    check(lambda: Stack(branching), ("selective", "full", "sqrt"), steps=6)


def test_layer_drop():
    check(lambda: Stack(through=layer_drop), ("selective", "full", "sqrt"), steps=6)


def test_one_layer_called_again_and_again():
    def through(model, x):
        for _ in range(2 + model.step % 2):
            x = model.blocks[1](model.blocks[0](x))
        return x

    check(lambda: Stack(through=through, depth=2), ("selective", "full", "sqrt"))


@dataclasses.dataclass
class Record:
    hidden: torch.Tensor
    extra: None = None


Pair = collections.namedtuple("Pair", "hidden extra")


class Opaque:
    def __init__(self, hidden):
        self.hidden = hidden


@pytest.mark.parametrize("wrap", [Record, lambda x: Pair(x, None), Opaque, None])
def test_structured_outputs(wrap):
    class Structured(Block):
        def forward(self, state):
            state["x"] = super().forward(state["x"])
            return wrap and wrap(state["x"])

    def through(model, x):
        state = {"x": x}
        for block in model.blocks:
            result = block(state)
            assert type(result) is type(wrap and wrap(x))
            state = state if result is None else {"x": result.hidden}
        return state["x"]

    check(lambda: Stack(through=through, block=Structured))


def test_inputs_that_require_gradients():
    inputs = []

    def loss(model, step):
        inputs[:] = [batch(step).requires_grad_()]
        return model(inputs[0]).square().mean()

    check(Stack, loss=loss, observe=lambda _: {"input": inputs[0].grad})


@pytest.mark.parametrize("masked_rows", [0, 5])
def test_attention_with_rows_that_are_masked_throughout(masked_rows):
    def attend(_, hidden):
        mask = torch.ones(32, 32, dtype=torch.bool).tril(-masked_rows)
        heads = hidden.unflatten(-1, (4, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, mask, dropout_p=0.1)
        return mixed.transpose(1, 2).flatten(2)

    runs = check(lambda: Stack(attend))
    assert "safe_softmax" in str(runs["selective"].plan)
