"""What the deferred tensors of one step share."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from recomp_plugin.devices import device_for
from recomp_plugin.planning.placement import LossHead
from recomp_plugin.tracing.loss_notes import LossNotes


class Head:
    def __init__(self, way: LossHead, device: torch.device, notes: LossNotes) -> None:
        self.way = way
        self.torch_device, self.device = device, device_for(device)
        self.notes = notes
        # Once its step is over, any use of a deferred tensor makes it.
        self.is_open = True
        self.in_cross_entropy = False
        self.projections: weakref.WeakSet[Any] = weakref.WeakSet()
        self.cells: weakref.WeakSet[Any] = weakref.WeakSet()
