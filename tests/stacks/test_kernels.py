"""Other people's kernels: replayed if they are known to be pure, and named if they are not.

Liger and flash-attn need a GPU. Here, functions under their names follow their conventions: they
fill ``empty`` tensors through raw pointers, save side results, and write what they saved.
"""

import ctypes
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from cuda_kit import needs_a_card
from engines import assert_ran, attach
from support import Measured, checkpointed
from torch import nn

from recomp_plugin import BudgetError, ConfigError, Options, RecomputeWarning
from recomp_plugin.tape.known_kernels import KnownKernels

pytestmark = pytest.mark.filterwarnings("error::recomp_plugin.RecomputeWarning")


def fill(target, source):
    """As a kernel that no dispatcher sees."""
    source = source.contiguous()
    ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
    return target


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a.data_ptr()
        a, b = a.view(-1, a.shape[-1]), b.view(-1, b.shape[-1])
        ctx.save_for_backward(a, b)
        return fill(torch.empty_like(a), a.tanh() * b).view(4, -1, a.shape[-1])

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        gradient, tanh = gradient.reshape(a.shape), a.tanh()
        fill(a, gradient * b * (1 - tanh * tanh))
        fill(b, gradient * tanh)
        return a.view(4, -1, a.shape[-1]), b.view(4, -1, a.shape[-1])


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = fill(x.new_empty(*x.shape[:-1], 1), x.square().mean(-1).rsqrt())
        ctx.save_for_backward(x, weight, scale)
        return fill(torch.empty_like(x), x * scale * weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, scale = ctx.saved_tensors
        return gradient * scale * weight, (gradient * x * scale).sum((0, 1))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, dropout):
        state = torch.empty(2, dtype=torch.int64)
        out = F.dropout(q.sigmoid(), dropout)
        if q.requires_grad:
            ctx.save_for_backward(q, out, state)
        return out[..., : q.shape[-1]]

    @staticmethod
    def backward(ctx, gradient):
        q, out, _ = ctx.saved_tensors
        return gradient * out * (1 - q.sigmoid()), None


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q):
        return fill(q, q.flip(-1)).view_as(q)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(-1)


class NewStyle(torch.autograd.Function):
    @staticmethod
    def forward(x, weight):
        return F.linear(x, weight).sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.saved_tensors[0]).float(), None


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * b if a is b else a + b

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


def named(function, module, name):
    return type(name, (function,), {"__module__": module})


SWIGLU = named(Gated, "liger_kernel.ops.swiglu", "LigerSiLUMulFunction")
RMS_NORM = named(Norm, "liger_kernel.ops.rms_norm", "LigerRMSNormFunction")
ROPE = named(Rotary, "liger_kernel.ops.rope", "LigerRopeFunction")
FLASH = named(Attention, "flash_attn.flash_attn_interface", "FlashAttnFunc")
FLASH_3 = named(Attention, "flash_attn_interface", "FlashAttnFunc")
FLASH_4 = named(Attention, "flash_attn.cute.interface", "FlashAttnFunc")


@torch.library.custom_op("test_kernels::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    x.data_ptr()
    return fill(torch.empty_like(x), x**3)


cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.scale = middle, nn.Parameter(torch.ones(256))
        self.mixer = nn.Parameter(torch.randn(256, 256) / 16, requires_grad=False)
        self.up, self.gate, self.down = nn.Linear(32, 256), nn.Linear(32, 256), nn.Linear(256, 32)

    def forward(self, x):
        return x + self.down(self.middle(self, self.up(x), x)) / 8


def setup(middle, autocast=False):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(middle) for _ in range(12)))
    x = torch.randn(4, 64, 32, requires_grad=True)

    def loss():
        with torch.autocast("cpu", enabled=autocast):
            return model(x).square().mean()

    return model, loss


def read_twice(block, h, x):
    """A recipe still needs ``h`` after the function's backward has written over it."""
    other = (h * 2).tanh()
    return SWIGLU.apply(h, block.gate(x)) + other


PURE = {
    "swiglu": (lambda block, h, x: SWIGLU.apply(h, block.gate(x)), None),
    "read twice": (read_twice, None),
    "norm": (lambda block, h, x: RMS_NORM.apply(h, block.scale), None),
    "flash": (lambda block, h, x: FLASH.apply(h, 0.1), None),
    "flash 3": (lambda block, h, x: FLASH_3.apply(h, 0.1), None),
    "given twice": (lambda block, h, x: Twice.apply(h, h), Twice),
    "class": (lambda block, h, x: Gated.apply(h, block.gate(x)), Gated),
    "package": (lambda block, h, x: Gated.apply(h, block.gate(x)), [__name__]),
    "autocast": (lambda block, h, x: NewStyle.apply(h.float(), block.mixer), "NewStyle"),
    "operator": (lambda block, h, x: cube(h), "test_kernels::cube"),
    "namespace": (lambda block, h, x: cube(h), "test_kernels"),
}


@pytest.mark.parametrize("name", PURE)
def test_a_pure_kernel_is_replayed(engine, name):
    middle, replayable = PURE[name]
    model, loss = setup(middle, autocast=name == "autocast")
    plain = Measured(model, loss)
    with checkpointed(model):
        full = Measured(model, loss)
    with attach(model, policy="full", replayable=replayable) as handle:
        for _ in range(3):
            step = Measured(model, loss)
            assert step.equals(plain) and step.peak < 1.2 * full.peak
    assert_ran(handle.plan)
    assert step.peak <= handle.plan.activation_peak_bytes < 1.15 * step.peak


@pytest.mark.parametrize(
    ("middle", "name"),
    [
        (PURE["class"][0], f"{__name__}.Gated"),
        (PURE["operator"][0], "test_kernels::cube"),
        (lambda block, h, x: ROPE.apply(h), "LigerRopeFunction"),
        (lambda block, h, x: FLASH_4.apply(h, 0.1), "flash_attn.cute.interface.FlashAttnFunc"),
    ],
)
def test_any_other_is_kept_and_named(engine, middle, name):
    model, loss = setup(middle)
    plain = Measured(model, loss)
    with pytest.warns(RecomputeWarning, match=f"{name} .*replayable"), attach(model, policy="full"):
        assert all(Measured(model, loss).equals(plain) for _ in range(2))
    with attach(model, activation_budget=plain.peak // 4), pytest.raises(BudgetError) as refusal:
        loss().backward()
    assert name in str(refusal.value) and "replayable=" in str(refusal.value)


@pytest.mark.parametrize(
    ("module", "version", "is_known"),
    [
        ("liger_kernel.ops.swiglu", "0.8.1.dev3+g1", True),
        ("liger_kernel.ops.swiglu", "0.5.10", False),
        ("liger_kernel.ops.swiglu", "1.0", False),
        ("liger_kernel.ops.swiglu", "unknown", False),
        ("liger_kernel.ops.cutile.ops.swiglu", "0.8.1", False),
    ],
)
def test_a_kernel_is_known_by_its_full_name_and_version(module, version, is_known, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", SimpleNamespace(__version__=version))
    function = named(Gated, module, "LigerSiLUMulFunction")
    assert KnownKernels().has_function(function) == is_known
    assert KnownKernels(["liger_kernel"]).has_function(function)


def test_a_kernel_that_writes_its_input_is_refused():
    model, loss = setup(lambda block, h, x: Rotary.apply(h))
    with attach(model, replayable=Rotary), pytest.raises(ConfigError, match="Take it out of"):
        loss()


class Counting(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Counting.calls += 1
        ctx.save_for_backward(result := x * 1)
        result[0, 0, 0] += Counting.calls % 2 * 1e-3
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_a_kernel_that_does_not_repeat_is_kept(engine):
    model, loss = setup(lambda block, h, x: Counting.apply(h))
    with warnings.catch_warnings(), attach(model, policy="full", replayable=Counting):
        loss().backward()
        Counting.calls = 0
        loss().backward()
    assert Counting.calls == len(model)


@pytest.mark.parametrize("value", [3, nn.Linear, [""], F.gelu])
def test_a_bad_value_is_named(value):
    with pytest.raises(ConfigError, match=r"replayable=.*autograd\.Function classes"):
        Options(replayable=value)


GRID = torch.rand(1, 256, 64, 2) * 2 - 1
WEIGHT = torch.randint(-9, 9, (256, 256), dtype=torch.int8)
ATEN = {
    "cumsum": lambda h: h.cumsum(-1),
    "grid_sample": lambda h: F.grid_sample(h[None], GRID, align_corners=False).view_as(h),
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h) * 2),
    "pool3d": lambda h: F.max_pool3d(h[None], 3, 1, 1)[0],
    "upsample3d": lambda h: F.interpolate(h[None, None], h.shape, mode="trilinear")[0, 0],
    "integer": lambda h: h * torch._int_mm(h.flatten(0, 1).to(torch.int8), WEIGHT).view_as(h),
}


@pytest.mark.parametrize("name", ATEN)
def test_more_of_aten_is_replayed(engine, name):
    model, loss = setup(lambda block, h, x: ATEN[name](h).tanh())
    with checkpointed(model):
        full = Measured(model, loss)
    with attach(model, policy="full"):
        for _ in range(2):
            step = Measured(model, loss)
            assert step.equals(full) and step.peak < 1.15 * full.peak


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@needs_a_card("values for other libraries' kernels")
@pytest.mark.parametrize("library", ["liger_kernel", "flash_attn", "bitsandbytes"])
def test_the_real_kernels(engine, library):
    pytest.importorskip(library)
    torch.manual_seed(0)
    if library == "liger_kernel":
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction as Norm
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction as Gate

        def middle(block, h, x):
            return Gate.apply(Norm.apply(h, block.scale, 1e-6), block.gate(x))

    elif library == "flash_attn":
        from flash_attn import flash_attn_func

        def middle(block, h, x):
            h = h.unflatten(-1, (4, 64))
            return flash_attn_func(h, h * 2, h * 3, 0.1, deterministic=True).flatten(2)

    else:
        from bitsandbytes.nn import LinearNF4

        linear = LinearNF4(256, 256, bias=False, compute_dtype=torch.bfloat16).cuda()

        def middle(block, h, x):
            return linear(h).tanh()

    model = nn.Sequential(*(Block(middle) for _ in range(24))).cuda().bfloat16()
    x = torch.randn(16, 1024, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def loss():
        return model(x).float().square().mean()

    with checkpointed(model):
        full = [Measured(model, loss) for _ in range(2)][-1]
    with attach(model, policy="full"):
        for _ in range(2):
            step = Measured(model, loss)
            assert step.equals(full) and step.peak < 1.15 * full.peak
