"""A CUDA device as a dry run imagines it, on a machine that may have none.

Its tensors are fake ones on the CPU, since fake CUDA tensors abort a CPU build under autograd.
"""

from __future__ import annotations

from typing import Any

import torch

from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices.accelerator import Accelerator
from recomp_plugin.devices.cpu import Cpu
from recomp_plugin.devices.temporaries import temporary_bytes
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

    def temporary_bytes(self, func: Any, args: Any, result: Any) -> int:
        """CUDA's elementwise kernels and matmuls cast and transpose as they go."""
        name = func.name()
        if "attention_backward" in name:
            # The queries' gradient is summed in single precision. Shared keys and values get a
            # gradient for each query head, and those are added up afterwards.
            query, key = args[1:3]
            shared = query.shape[1] // key.shape[1]
            return int(4 * query.numel() + 2 * key.nbytes * shared * (shared > 1))
        if name.startswith("aten::_softmax_backward_data"):
            return tensors_in(result)[0].nbytes
        return temporary_bytes(func, args, result)

    def multiplies_rows_alike(self, left: torch.Tensor) -> bool:
        return False


IMAGINED_CUDA = ImaginedCuda(torch.device("cpu"))
