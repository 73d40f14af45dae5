"""Torch's fake tensors, which have a shape and no data."""

from __future__ import annotations

from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import (
    in_kernel_invocation_manager as in_kernel_invocation_manager,
)

NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)


class FakeMode(FakeTensorMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # A dry run has a thread of its own, where the compiler never is.
