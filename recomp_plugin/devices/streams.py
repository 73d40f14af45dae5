"""An accelerator's second stream, on which copies overlap its work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The name of a thread that only moves bytes, and allocates none.
COPY_THREAD = "recomp_plugin-offload"


class CopyStream:
    """The *main* stream is whichever is current. No call but ``seconds_to_copy`` stops the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device)

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def follow_main(self) -> None:
        """Later copies start once the main stream has done all that it has been given."""
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))

    def copy(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Any:
        """Queue copies, each a target and a source. Return the event of their end."""
        with self._stream:
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def hold_main(self, event: Any) -> None:
        torch.accelerator.current_stream(self._device).wait_event(event)

    def seconds_to_copy(self, target: Tensor, source: Tensor) -> float:
        start, stop = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        start.record(self._stream)
        self.copy([(target, source)])
        stop.record(self._stream)
        stop.synchronize()
        return max(1e-9, start.elapsed_time(stop) / 1e3)
