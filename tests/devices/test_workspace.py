"""`workspace` against what the allocator really does inside each operator."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.memory import allocator_peak, allocator_usage
from benchmarks.workloads import build
from recomp_plugin.devices.workspace.rules import workspace

aten = torch.ops.aten


@dataclass
class Call:
    func: object
    terms: list[int]
    measured: int


class Meter(TorchDispatchMode):
    """Measures the workspace of each distinct call."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        key = (func, repr([describe(arg) for arg in args]))
        if func.is_view or key in self.calls:
            return func(*args, **kwargs)
        results = []
        usage = allocator_usage(lambda: results.append(func(*args, **kwargs)))
        terms = workspace(func, args, kwargs, results[0])
        self.calls[key] = Call(func, terms, usage.peak - usage.held)
        return results[0]


def describe(arg):
    if isinstance(arg, list | tuple):
        return [describe(item) for item in arg]
    return (arg.shape, arg.stride(), arg.dtype) if isinstance(arg, torch.Tensor) else arg


def measure(step):
    with Meter() as meter:
        step()
    return list(meter.calls.values())


def both_ways(function, source):
    def step():
        result = function(source.requires_grad_())
        result.backward(torch.ones_like(result))

    return measure(step)


def shortfalls(calls):
    return [call for call in calls if sum(call.terms) < call.measured]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def image(dtype=torch.float32):
    return torch.randn(4, 32, 24, 24, dtype=dtype)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


# Each of these allocates inside, so each fails if its rule is lost.
TIGHT = {
    "promotion": lambda: both_ways(lambda x: x * image(torch.bfloat16), image()),
    "mask as factor": lambda: both_ways(lambda x: x * (x > 0), image()),
    "softmax of a view": lambda: both_ways(lambda x: x.mT.softmax(-1), image()),
    "safe softmax": lambda: both_ways(lambda x: aten._safe_softmax(x, -1), image()),
    "layer norm of a view": lambda: both_ways(lambda x: F.layer_norm(x.mT, (24,)), image()),
    "batch norm": lambda: both_ways(nn.BatchNorm2d(32), image()),
    "half mean": lambda: both_ways(lambda x: x.mean((2, 3)), image(torch.bfloat16)),
    "half sum": lambda: both_ways(lambda x: x.sum((0, 2)), image(torch.bfloat16)),
    "logsumexp": lambda: both_ways(lambda x: x.logsumexp(1), image()),
    "roll": lambda: both_ways(lambda x: x.roll((1, 1), (2, 3)), image()),
    "upsample": lambda: both_ways(nn.Upsample(scale_factor=2), image()),
    "pool of a view": lambda: both_ways(lambda x: F.max_pool2d(x.mT, 2), image()),
    "strided factor": lambda: both_ways(lambda x: x[::2, ::2] @ x[:99], torch.randn(198, 198)),
    "fused attention": lambda: both_ways(attend, torch.randn(2, 4, 200, 32)),
    "convolution": lambda: both_ways(nn.Conv2d(32, 32, 3, padding=1), image()),
    "large weight": lambda: both_ways(nn.Conv2d(512, 512, 3, 2, 1), torch.randn(4, 512, 8, 8)),
}


@pytest.mark.parametrize("case", TIGHT)
def test_bound_is_tight(case):
    calls = TIGHT[case]()
    assert not shortfalls(calls)
    measured = max(call.measured for call in calls)
    assert measured > 10_000
    assert max(sum(call.terms) for call in calls) <= 1.2 * measured


CONVOLUTIONS = {
    "pointwise": lambda: (nn.Conv2d(32, 64, 1), image()),
    "strided": lambda: (nn.Conv2d(32, 64, 3, 2, 1), image()),
    "shortcut": lambda: (nn.Conv2d(32, 64, 1, 2), image()),
    "stem": lambda: (nn.Conv2d(3, 24, 7, 2, 3), torch.randn(2, 3, 64, 64)),
    "depthwise": lambda: (nn.Conv2d(32, 32, 3, padding=1, groups=32), image()),
    "wide depthwise": lambda: (nn.Conv2d(32, 32, 7, padding=3, groups=32), image()),
    "grouped": lambda: (nn.Conv2d(32, 32, 3, padding=1, groups=4), image()),
    "dilated": lambda: (nn.Conv2d(32, 32, 3, padding=2, dilation=2), image()),
    "transposed": lambda: (nn.ConvTranspose2d(32, 16, 2, 2), image()),
    "one small sample": lambda: (nn.Conv2d(8, 8, 3), torch.randn(1, 8, 20, 20)),
    "1d": lambda: (nn.Conv1d(32, 48, 3, 2), torch.randn(2, 200, 32).mT),
    "3d": lambda: (nn.Conv3d(16, 16, 3, padding=1), torch.randn(2, 16, 8, 8, 8)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution_is_never_under(case, dtype):
    module, source = CONVOLUTIONS[case]()
    assert not shortfalls(both_ways(module.to(dtype), source.to(dtype)))
    if source.dim() == 4 and case != "shortcut":  # oneDNN can corrupt the heap on that one
        module = module.to(memory_format=torch.channels_last)
        source = source.detach().to(dtype, memory_format=torch.channels_last)
        assert not shortfalls(both_ways(module, source))


@pytest.mark.parametrize("kernel", [(16, 16), (2, 16, 16), (2, 4, 4)], ids=str)
def test_a_patch_embedding_is_bounded_tightly(kernel):
    module = (nn.Conv2d if len(kernel) == 2 else nn.Conv3d)(3, 128, kernel, kernel)
    pixels = torch.randn(2, 3, *(8, 112, 112)[-len(kernel) :])
    calls = measure(lambda: module(pixels).square().sum().backward())
    assert not shortfalls(calls)
    assert max(sum(call.terms) for call in calls) <= 1.2 * max(call.measured for call in calls)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("name", ["gpt2-eager", "llama-flash", "bert", "resnet50"])
def test_no_operator_of_a_workload_is_under(name, autocast, threads):
    torch.set_num_threads(threads)
    workload = build(name, layers=1, sequence=48, batch=2)

    def step():
        with torch.autocast("cpu", enabled=autocast):
            loss = workload.loss()
        loss.backward()

    calls = measure(step)
    assert not shortfalls(calls)
    counts = {(call.func, len(call.terms)) for call in calls}
    assert len(counts) == len({func for func, _ in counts}), "an operator's term count varies"


def test_weights_and_activations_are_separate_terms():
    def terms(batch):
        calls = both_ways(nn.Conv2d(32, 32, 3), torch.randn(batch, 32, 24, 24))
        return next(call.terms for call in calls if call.func is aten.convolution_backward.default)

    activations, weights, scratch = terms(2)
    assert terms(6) == [3 * activations, weights, scratch]


class Predictor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.terms = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if "convolution" in func.__name__ or "flash" in func.__name__:
            self.terms.append(workspace(func, args, kwargs, out))
        return out


def test_fake_tensors_give_the_same_terms():
    def predict():
        with Predictor() as predictor:
            x = F.conv1d(torch.randn(2, 16, 64), torch.randn(32, 16, 3, requires_grad=True))
            x = F.conv2d(x.view(2, 8, 4, 62), torch.randn(8, 8, 3, 3))
            attend(x.contiguous()).sum().backward()
        return predictor.terms

    real = predict()
    with FakeTensorMode():
        assert predict() == real
    assert len(real) == 6


def test_allocates_nothing():
    args = (torch.randn(2, 99, 16).mT, torch.randn(8, 16, 3), None, [1], [0], [1], False, [0], 1)
    out = aten.convolution.default(*args)
    assert allocator_peak(lambda: workspace(aten.convolution.default, args, {}, out)) == 0


@pytest.mark.parametrize(
    "source", [torch.ones(9, 9, device="meta"), torch.eye(9).to_sparse()], ids=["meta", "sparse"]
)
def test_other_tensors_have_no_terms(source):
    assert workspace(aten.mul.Tensor, (source, 2), {}, source * 2) == []


def test_empty_tensors_and_numbers_are_accepted():
    def step():
        x = torch.ones(0, 4, 5, 5, requires_grad=True)
        y = F.conv2d(x, torch.ones(4, 4, 3, 3)).softmax(1) @ torch.ones(3, 3)
        (y.sum() + torch.tensor(1.0).softmax(0).sum((0,)) + 2 ** y.sum()).backward()

    assert not shortfalls(measure(step))
