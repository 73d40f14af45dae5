"""What the deferred tensors of one step share."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from recomp_plugin._torch import patches
from recomp_plugin.engines.build import ENGINE
from recomp_plugin.loss_head.notes import LossNotes
from recomp_plugin.planning.placement import RESIDENT, LossHead
from recomp_plugin.tape.tape import Tape


class Head:
    def __init__(
        self, way: LossHead, device: torch.device, notes: LossNotes, tape: Tape | None
    ) -> None:
        """With no ``tape``, the step is on fake tensors."""
        self._way, self.tape = way, tape
        self.extension = None if tape is None else ENGINE.if_any()
        if tape is not None:  # For ``x.data = logits``, which nothing else shows.
            patches.ALIASES.hold(token := object())
            weakref.finalize(self, patches.ALIASES.release, token)
        self.torch_device, self.device = device, notes.device_of(device)
        self.notes = notes
        # False once its step is over.
        self.is_open = True
        self.in_cross_entropy = self.has_softmax = False
        # The host's time in following and working out its tensors.
        self.host_seconds = 0.0
        self.projections: weakref.WeakSet[Any] = weakref.WeakSet()
        # The columns of each projection that it has had.
        self.widths: set[int] = set()
        # The numbers of autograd's nodes for calls that have made a small tensor of a deferred one.
        self.narrowing: set[int] = set()
        self.cells: weakref.WeakSet[Any] = weakref.WeakSet()
        # If it is given, logits are never made where they would not fit the bytes that it returns.
        self.room: Callable[[], float] | None = None
        # Gives whom to tell when logits have been made for an operator that is not followed.
        self.on_read: Callable[[], Callable[[], None] | None] = lambda: None

    @property
    def way(self) -> LossHead:
        return self._way

    @way.setter
    def way(self, way: LossHead) -> None:
        """A teacher's pass may have come before the step's plan."""
        self._way = way
        for projection in self.projections if way is LossHead.NEVER_MADE else ():
            projection.give_up()

    def make_room(self, size: float) -> None:
        """Go over to logits that are never made, if ``size`` more bytes would not fit."""
        if self.room is not None and self.way in RESIDENT and size > self.room():
            self.way = LossHead.NEVER_MADE
            self.notes.note_way(self.way)
