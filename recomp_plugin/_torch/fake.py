"""Torch's fake tensors, which have a shape and no data."""

from __future__ import annotations

import logging

from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import (
    in_kernel_invocation_manager as in_kernel_invocation_manager,
)

# It logs a traceback for each operator that fails, before it raises.
LOGGER = logging.getLogger(FakeTensor.__module__)
NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)


class FakeMode(FakeTensorMode):
    def refuse_addresses(self) -> None:
        """Code that asks for one then raises an error, where a kernel would write to address 0."""
        self._allow_unsafe_data_ptr_access = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # A dry run has a thread of its own, where the compiler never is.
