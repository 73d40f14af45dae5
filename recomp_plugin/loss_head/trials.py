"""Try on a few rows that an operator gives a block the bits that it gives the whole tensor.

That depends on the device's kernels, so it is found out on the device, once for each kind of call.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from recomp_plugin._torch.modes import under_fake_tensors
from recomp_plugin._torch.tensors import tensors_in

_VERDICTS: dict[Hashable, bool] = {}


def passes_trial(kind: Hashable, trial: Callable[[], Iterable[tuple[Any, Any]]]) -> bool:
    """``trial`` gives pairs of results: rows of the whole, and the same rows as a block."""
    if under_fake_tensors():
        return True
    kind = kind, torch.get_num_threads()
    if kind not in _VERDICTS:
        _VERDICTS[kind] = all(_have_equal_bits(*pair) for pair in trial())
    return _VERDICTS[kind]


def _have_equal_bits(whole: Any, block: Any) -> bool:
    pairs = zip(tensors_in(whole), tensors_in(block), strict=True)
    as_bytes = ([t.reshape(-1).view(torch.uint8) for t in pair] for pair in pairs)
    return not any(left.ne(right).any() for left, right in as_bytes)
