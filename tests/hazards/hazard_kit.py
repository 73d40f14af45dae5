"""Train a small model with and without the plugin, and compare everything bit for bit."""

import contextlib
import ctypes
from dataclasses import dataclass, field

import numpy as np
import torch
from engines import assert_ran, attach
from torch import nn
from torch.nn import functional as F

from benchmarks.memory import allocator_held

BATCH, LENGTH, WIDTH, HIDDEN = 4, 32, 16, 64
HIDDEN_BYTES = 4 * BATCH * LENGTH * HIDDEN
STEPS = 4
OVERWRITTEN = "code outside the layers overwrites"
SETTINGS = ("selective", "full", "sqrt", "budget")


class Block(nn.Module):
    """An MLP block around ``odd(block, hidden)``. Its norm and GELUs can always be rebuilt."""

    def __init__(self, odd=None, **members):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.register_buffer("scale", torch.rand(LENGTH, HIDDEN) + 0.5)
        self.odd = odd
        self.step = 0
        for name, make in members.items():
            setattr(self, name, make())

    def forward(self, x):
        hidden = self.up(self.norm(x))
        if self.odd is not None:
            hidden = self.odd(self, hidden)
        return x + self.down(F.gelu(F.gelu(F.gelu(hidden))))


class Stack(nn.Module):
    """Three blocks; ``through(model, x)`` replaces the plain loop over them."""

    def __init__(self, odd=None, through=None, block=Block, depth=3, **members):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block(odd, **members) for _ in range(depth))
        self.through = through
        self.step = 0

    def forward(self, x):
        x = self.stem(x)
        if self.through is not None:
            return self.through(self, x)
        for block in self.blocks:
            x = block(x)
        return x


def batch(step):
    return torch.randn(BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(step))


def mean_square(model, step):
    return model(batch(step)).float().square().mean()


def backward(model, loss):
    loss.backward()


def raw_memory(tensor):
    """A float32 tensor's memory as a C++ extension reaches it, unseen by any Python hook."""
    address = torch._C.TensorBase.data_ptr(tensor)
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))


@dataclass
class Run:
    seen: dict = field(default_factory=dict)
    # Bytes that a further forward leaves allocated.
    held: int = 0
    plan: object = None


def train(make, options=None, loss=mean_square, finish=backward, observe=None, steps=STEPS):
    """Run seeded SGD, plainly if ``options`` is None. ``observe(model)`` adds named tensors."""
    torch.manual_seed(0)
    model, run = make(), Run()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with contextlib.nullcontext() if options is None else attach(model, **options) as handle:
        for step in range(steps):
            for module in model.modules():
                module.step = step
            value = loss(model, step)
            finish(model, value)
            state = {"loss": value, "generator": torch.get_rng_state(), **model.state_dict()}
            state |= {f"{name}.grad": p.grad for name, p in model.named_parameters()}
            state |= observe(model) if observe else {}
            run.seen |= {f"{name} at step {step}": _bits(t) for name, t in state.items()}
            del value, state
            optimizer.step()
            optimizer.zero_grad()
        run.plan = handle and handle.plan
        run.held = allocator_held(lambda: loss(model, steps - 1))
    return run


def _bits(tensor):
    if tensor is None:
        return None
    # A copy, since sharing the model's own memory with NumPy makes the plugin more careful.
    dense = tensor.detach().to_dense().clone()
    assert dense.isfinite().all(), "a diverged run proves nothing"
    return (
        dense.dtype,
        dense.shape,
        dense.flatten().contiguous().view(torch.uint8).numpy().tobytes(),
    )


def assert_same(run, plain, label=""):
    assert run.seen.keys() == plain.seen.keys()
    different = [name for name in plain.seen if run.seen[name] != plain.seen[name]]
    assert not different, f"{label}: differs from plain in {different[0]}"


def check(make, settings=SETTINGS, frees=HIDDEN_BYTES, left_to_python=None, **how):
    """Each setting must equal plain training and hold ``frees`` bytes fewer after forward.

    ``left_to_python`` is the reason that the native engine gives, if it cannot run the layers.
    """
    plain, runs = train(make, **how), {}
    for setting in settings:
        options = {"policy": setting}
        if setting == "budget":
            # Near the leanest, yet loose enough that layers choose differently.
            plan = runs["full"].plan.to_dict()
            lean, whole = plan["activation_peak_bytes"], plan["plain_activation_peak_bytes"]
            options = {"activation_budget": lean + max(0, whole - lean) // 3, "cost": "flops"}
            # Where the leanest plan has no lower peak, as with a second derivative, plain fits.
            frees = frees if lean < whole else 0
        run = runs[setting] = train(make, options, **how)
        assert_same(run, plain, setting)
        if frees and setting != "none":
            assert run.held <= plain.held - frees, f"{setting}: freed {plain.held - run.held} bytes"
            # Under a program with a path, the native engine knows which anchors to copy.
            is_planned = left_to_python == OVERWRITTEN and setting != "sqrt"
            assert_ran(run.plan, None if is_planned else left_to_python)
    return runs


def torch_state():
    """What the plugin changes in torch while it works, and must put back."""
    owners = (
        torch.Tensor,
        torch,
        torch.UntypedStorage,
        torch.autograd,
        torch.autograd.function._SingleLevelFunction,
        torch.autograd.function.BackwardCFunction,
        torch.autograd.function.FunctionCtx,
        torch._C._autograd,
        torch._C._nn,
    )
    return {
        "attributes": [
            {name: id(item) for name, item in vars(owner).items() if name != "__slotnames__"}
            for owner in owners
        ],
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "keys": repr(torch._C._dispatch_tls_local_include_set()),
        "hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
    }
