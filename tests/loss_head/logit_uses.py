"""Uses of logits that no operator shows, and a model whose logits a budget makes deferred."""

import contextlib
import copy
import ctypes
import inspect

import torch
import torch.nn.functional as F
from engines import attach
from torch import nn
from torch.utils.dlpack import to_dlpack

ROWS, COLUMNS = 16, 128


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
        self.head = nn.Linear(4, COLUMNS)

    def forward(self, x, use=None):
        logits = self.head(self.layers(x)) * 2
        found = use and use(logits)
        labels = torch.arange(ROWS, device=x.device)
        return F.cross_entropy(logits.flatten(0, 1), labels), logits, found


def outcome(call, *args):
    """Its values, or the kind of its error."""
    try:
        return plain(call(*args))
    except Exception as error:
        return isinstance(error, TypeError), "error"


def plain(value):
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.is_quantized or value.is_meta:
            return value.dtype
        dense = value.detach().to_dense().resolve_conj().resolve_neg()
        return value.dtype, value.shape, value.requires_grad, repr(dense.flatten().tolist())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return value.tolist()
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    is_plain = isinstance(value, bool | float | complex | str | torch.dtype | torch.device)
    return repr(value) if is_plain or (type(value) is int and abs(value) < 1 << 24) else None


def run(use, when, options, device="cpu"):
    """All that can be seen of one step in which ``use`` is given the logits."""
    model, x = Small().to(device), torch.randn(2, ROWS // 2, 4).to(device)
    optimizer, kinds = torch.optim.SGD(model.parameters(), lr=1), []

    def tried(logits):
        kinds.append(type(logits))
        return outcome(use, logits)

    with attach(model, **options) if options else contextlib.nullcontext():
        try:
            loss, logits, found = model(x, tried if when == "before the loss" else None)
            found = tried(logits) if when == "before backward" else found
            loss.backward()
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            return type(error)
        optimizer.step()
    found = tried(logits) if when == "after the update" else found
    assert (kinds[0] is not torch.Tensor) == bool(options)
    return found, plain(logits), plain(list(model.parameters()))


def through_data(logits):
    other = torch.zeros(1, device=logits.device)
    other.data = logits.detach()
    return other + 1


def at_address(logits):
    flat = logits.detach()
    if not flat.is_cpu:
        return flat.data_ptr() > 0
    cells = (ctypes.c_float * flat.numel()).from_address(flat.data_ptr())
    cells[3] = 7
    return list(cells)


def masked(logits):
    with torch.no_grad():
        logits[..., 100:] = -1e4
    return logits.argmax(-1)


def masked_view(logits):
    view = logits[:, 1:]
    with torch.no_grad():
        logits[0].mul_(2)
    return view.argmax(-1), view + 1


def resized(logits, *size):
    kept = logits.detach().clone()
    kept.resize_(*size)
    return kept.shape, kept.flatten()[:64]


def as_out(logits):
    kept = logits.detach().clone().resize_(0)
    torch.ones(3, 5, out=kept)
    return kept


USES = {
    "capsule": lambda z: torch.from_dlpack(to_dlpack(z.detach())) + 0,
    "address": at_address,
    "storage": lambda z: z.untyped_storage().nbytes(),
    "data": through_data,
    "set": lambda z: torch.zeros(1, device=z.device).set_(z.detach()) + 0,
    "set on": lambda z: z.detach().set_(torch.ones(3, device=z.device)),
    "apply": lambda z: z.detach()[0].apply_(lambda value: value + 1),
    "map": lambda z: torch.ones(z.shape).map_(z.detach(), max),
    "format": lambda z: f"{z[0, 1, 3]:.3f} {z.detach()[1, 1, 1]:8.2e} {z.detach()!r}",
    "numbers": lambda z: (float(z.detach()[0, 0, 0]), bool(z[0, 0, 1]), z[0, 0, 2].item()),
    "masked": masked,
    "masked view": masked_view,
    "written view": lambda z: z[:, 1].mul_(3),
    "smaller": lambda z: resized(z, 2, COLUMNS),
    "larger": lambda z: resized(z, 4 * ROWS, COLUMNS),
    "out": as_out,
    "tensor": lambda z: (torch.tensor(z.detach()), torch.asarray(z.detach(), copy=True)),
    "parameter": lambda z: nn.Parameter(z.detach()),
    "copy": lambda z: (copy.copy(z.detach()), copy.deepcopy(z.detach())),
    "script": lambda z: torch.jit.trace(torch.neg, torch.ones(2))(z),
    "transposed": lambda z: z.detach().transpose_(0, 1).squeeze_(),
}
# These give memory that nobody has written; the next two pass the budget; and in plain training
# the last cuts its argument off from the graph.
LEFT_OUT = "new", "new_empty", "new_empty_strided", "resize_", "resize_as_"
LEFT_OUT += "diagflat", "kron", "dequantize"


def calls(name):
    """Ways to use one of a tensor's public names. Some of them suit it."""
    if not inspect.isroutine(inspect.getattr_static(torch.Tensor, name)) or name == "data":
        return [lambda z: getattr(z, name)]

    def other(z):
        return torch.full(z.shape, 0.5, device=z.device)

    arguments = [
        lambda z: (),
        lambda z: (1,),
        lambda z: (0, 1),
        lambda z: (other(z),),
        lambda z: (other(z), other(z)),
    ]

    def call(z, given, detaches):
        torch.manual_seed(2)
        return getattr(z.detach() if detaches else z, name)(*given(z))

    ways = [lambda z, g=g, d=d: call(z, g, d) for g in arguments for d in (False, True)]
    usable = [
        w
        for w in ways
        if "error" not in repr(outcome(w, torch.rand(2, 8, 4, requires_grad=True) * 1))
    ]
    return usable[:2] or ways[:1]
