"""What an operator that is not run would allocate and free again, from its tensors' layouts.

A dry run and the loss head's other ways need this. It lists the few operators that copy a whole
operand on every device. A kernel's own workspace is only known by counting a real call.
"""

from __future__ import annotations

from typing import Any

from recomp_plugin._torch.tensors import tensors_in


def temporary_bytes(func: Any, args: Any, result: Any) -> int:
    name = func.name()
    if "logsumexp" in name:  # The input less its maximum.
        return int(args[0].numel() * result.itemsize + 3 * result.nbytes)
    if "softmax" not in name:
        return 0
    copies = sum(t.numel() * t.itemsize for t in tensors_in(args) if not t.is_contiguous())
    return max(copies, args[0].numel()) if "_safe" in name else copies  # It marks every -inf.
