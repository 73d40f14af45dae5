"""The half of the Python recorder that answers saved-tensor hooks.

Invariant: autograd gets a ``Dropped`` only for a plain view of a value that has a recipe.
"""

from __future__ import annotations

import time
from contextlib import ExitStack
from typing import Any

from torch import Tensor, UntypedStorage

from recomp_plugin._torch.autograd import next_node_number
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.modes import no_dispatch_modes, no_function_subclasses, unrecorded
from recomp_plugin._torch.tensors import ORDINARY, version_of
from recomp_plugin.tape.foreign_code import ForeignCodeGuard
from recomp_plugin.tape.rebinding import is_own_output
from recomp_plugin.tape.saved import Dropped, Kept, Parkable, Wrapped
from recomp_plugin.tape.storage import is_plain, probe
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import LayerRecord, Value


class Packer(ForeignCodeGuard):
    def __init__(self, tape: Tape, layer: LayerRecord, chained: bool) -> None:
        """``chained`` lets recipes reach back into the previous layer, for ``sqrt``."""
        self.tape = tape
        self.layer = layer
        self.chained = chained
        self._saves_left = 0
        self.stream = tape.device.stream()

    def _on_stream(self) -> bool:
        """Work on a side stream is left alone: a rebuild would not be ordered with it."""
        return self.stream is None or self.stream == self.tape.device.stream()

    def _dropped_here(self, tensor: Tensor, storage: UntypedStorage) -> Value | None:
        value = self.tape.values.get(id(storage))
        if value is None or value.original() is not storage:
            return None
        if value.layer is self.layer:
            return value
        if self.chained and value.handed_on == (version_of(tensor), probe(tensor, storage)):
            return value
        # This layer keeps it, so the layer that made it has no need to rebuild it.
        value.pinned = storage
        return None

    @never_compile
    def pack(self, tensor: Tensor) -> Any:
        start, work = time.perf_counter(), self.tape.work
        if self.tape.borrowed.unaliased:
            self.tape.borrowed.note_saved(tensor)
        packed = self._pack(tensor) if type(tensor) in ORDINARY else self._pack_subclass(tensor)
        work.saves += 1
        work.recording_seconds += time.perf_counter() - start
        return packed

    def _pack(self, tensor: Tensor) -> Any:
        try:
            value = self._dropped_here(tensor, tensor.untyped_storage())
        except RuntimeError:  # It has no storage.
            value = None
        if value is not None and not self.function_depth and is_plain(tensor) and self._on_stream():
            with no_dispatch_modes():
                is_writable = self.writable_node == next_node_number()
                return Dropped(tensor, value, self.layer.saves, self.tape, is_writable)
        # Holding an operator's own output would tie a cycle through its node.
        node = tensor.grad_fn
        if node is not None and (self.function_depth or is_own_output(node, next_node_number())):
            with no_dispatch_modes():
                tensor = tensor.detach()
        return self._keep(tensor)

    def _pack_subclass(self, tensor: Tensor) -> Any:
        if type(tensor).__name__ == "DTensor":
            return Wrapped(tensor, self.pack)
        if tensor.grad_fn is not None:
            with unrecorded(), no_function_subclasses():
                tensor = tensor.detach()
        return self._keep(tensor)

    def _keep(self, tensor: Tensor) -> Kept:
        is_writable = self.function_depth or self.writable_node == next_node_number()
        fields = tensor, self.layer.name, self.tape if is_writable else None
        if self.tape.offloads and type(tensor) is Tensor and is_plain(tensor):
            with no_dispatch_modes():
                kept: Kept = Parkable(*fields)
            self.tape.note_held(tensor.untyped_storage(), kept)
        else:
            kept = Kept(*fields)
        if self._saving is not None:
            self._saves_left -= 1
            if not self._saves_left:
                self.end_saving()
        return kept

    def hold_while_saving(self, stack: ExitStack, count: int) -> None:
        super().hold_while_saving(stack, count)
        self._saves_left = count
