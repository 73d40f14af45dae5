"""A CUDA device as a dry run imagines it, on a machine that may have none.

Its tensors are fake ones on the CPU, since fake CUDA tensors abort a CPU build under autograd.
"""

from __future__ import annotations

from typing import Any

import torch

from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices.accelerator import Accelerator
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.devices.workspace.rules import workspace_if_on_cpu
from recomp_plugin.sizes import MIB

# An allowance for the driver's context, kernels and library handles, which no allocator counts.
CONTEXT_BYTES = 768 * MIB


class ImaginedCuda(Cpu):
    margin = Accelerator.margin
    prediction_margin = Accelerator.prediction_margin
    granule = Accelerator.granule
    draw_flops = Accelerator.draw_flops
    generator_state_bytes = Accelerator.generator_state_bytes
    prefers_foreach = Accelerator.prefers_foreach
    least_summed_rows = Accelerator.least_summed_rows
    sums_by_address = Accelerator.sums_by_address

    def workspace(self, before: Any, func: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        return self.expected_workspace(func, args, kwargs, result)

    def expected_workspace(self, func: Any, args: Any, kwargs: Any, result: Any) -> list[int]:
        """CUDA's elementwise kernels and matmuls cast and transpose as they go."""
        name = func.name()
        if "attention_backward" in name:
            # The queries' gradient is summed in single precision. Shared keys and values get a
            # gradient for each query head, and those are added up afterwards.
            query, key = args[1:3]
            shared = query.shape[1] // key.shape[1]
            return [4 * query.numel(), 2 * key.nbytes * shared * (shared > 1)]
        if name.startswith("aten::_softmax_backward_data"):
            return [tensors_in(result)[0].nbytes]
        if "softmax" in name or "logsumexp" in name:
            return workspace_if_on_cpu(func, args, kwargs, result)
        return []

    def multiplies_rows_alike(self, left: torch.Tensor) -> bool:
        return False


IMAGINED_CUDA = ImaginedCuda(torch.device("cpu"))
