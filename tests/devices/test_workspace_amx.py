"""The rules for AMX, against what oneDNN 3.12 allocates for it, so that any processor checks them.

On a processor with AMX, `test_workspace` holds the same rules to the allocator itself.
"""

import pytest
import torch

from recomp_plugin.devices.workspace import conv_amx, matmul
from recomp_plugin.devices.workspace.conv_call import Convolution


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


# Input, weight, stride, padding and groups, then the bytes taken in forward and in backward.
CONVOLUTIONS = {
    "pointwise": ((4, 32, 24, 24), (64, 32, 1, 1), 1, 0, 1, 589_824, 609_176),
    "strided": ((4, 32, 24, 24), (64, 32, 3, 3), 2, 1, 1, 348_184, 443_288),
    "stem": ((2, 3, 64, 64), (24, 3, 7, 7), 2, 3, 1, 924_888, 702_344),
    "grouped": ((4, 32, 24, 24), (32, 8, 3, 3), 1, 1, 4, 294_912, 566_680),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(case):
    source, weight, stride, padding, groups, forward, backward = CONVOLUTIONS[case]
    source, weight = half(*source), half(*weight)
    result = torch.conv2d(source.to("meta"), weight.to("meta"), None, stride, padding, 1, groups)
    conv = Convolution(
        source, weight, half(*result.shape), [stride], [padding], [1], False, [0], groups
    )
    assert forward <= sum(conv_amx.forward(conv)) <= 2 * forward
    terms = conv_amx.backward(conv, for_source=True, for_weight=True)
    assert backward <= sum(terms) <= 2 * backward


PRODUCTS = {
    "whole weight repacked": (lambda: (half(4258, 512), half(512, 512).T), 530_432),
    "partial sums": (lambda: (half(8192, 4096), half(4096, 4096).T), 24_245_376),
    "deep and narrow": (lambda: (half(768, 32000), half(32000, 18)), 2_053_120),
    "weight's gradient": (lambda: (half(1024, 1536).T, half(1024, 2847)), 742_656),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_product(case, monkeypatch):
    monkeypatch.setattr(matmul, "multiplies_in_tiles", lambda dtype: True)
    monkeypatch.setitem(matmul._ONEDNN_TYPES, torch.bfloat16, True)
    make, measured = PRODUCTS[case]
    left, right = make()
    terms = matmul.product((left, right), half(left.size(0), right.size(1)))
    assert measured <= sum(terms) <= 2 * measured
