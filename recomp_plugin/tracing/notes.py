"""Enter operator calls and writes in the ledger, inside layers and outside them."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.planning.trace import NEVER, Origin
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.storage import address_of, is_plain, storage_of
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Recipe
from recomp_plugin.tracing.ledger import Entry, Ledger
from recomp_plugin.tracing.nodes import NodeWatch
from recomp_plugin.tracing.timings import Timings


class Notes:
    def __init__(self, tape: Tape, ledger: Ledger, nodes: NodeWatch, is_real: bool) -> None:
        self.tape = tape
        self.ledger = ledger
        self.trace = ledger.trace
        self.is_real = is_real
        # The recorder of the layer that is running.
        self.layer: Any = None
        self.timings = Timings()
        # The timing key of each recipe, by its order.
        self.recipe_keys: dict[int, Hashable] = {}
        # How long the last call took, without the notes on it.
        self.call_seconds = 0.0
        self._nodes = nodes
        self._collective: int | None = None

    def needs_python(self, reason: str) -> None:
        """The running layer has done something that the native engine would see differently."""
        if self.layer is not None and not self._nodes.active:
            call = self.trace.calls[-1]
            call.python_only = call.python_only or reason

    def entries(self, tensors: list[Tensor]) -> list[Entry]:
        entries = (self.ledger.entry(tensor, Origin.INPUT) for tensor in tensors)
        return [entry for entry in entries if entry is not None]

    def write(self, tensor: Tensor, pin: str = "") -> None:
        """``tensor`` is about to be written by something that no recorder is watching."""
        tape, storage = self.tape, storage_of(tensor)
        if storage is None:
            return
        (entry,) = self.entries([tensor])
        if self.layer is None:
            if tape.regathers_weights and entry.buffer.origin is Origin.STATIC:
                return
            if any(anchor() for anchor in tape.anchors.get(id(storage), ())):
                readers = self.trace.versions[entry.version].readers - {-1}
                tape.hazards.overwritten.update(self.trace.calls[i].key[0] for i in readers)
        tape.before_write(storage)
        self.ledger.overwrite(entry, pin)

    def outputs(self, inputs: list[Tensor], outputs: list[Tensor], born: float) -> None:
        ledger = self.ledger
        for tensor in outputs:
            if not self._nodes.active:
                if (entry := ledger.entry(tensor, Origin.STEP, born)) is not None:
                    ledger.watch(tensor, entry)
            # In backward an old storage need not be in the ledger: it may have been rebuilt.
            elif ledger.find(tensor) or address_of(tensor) not in map(address_of, inputs):
                ledger.gradient(tensor, born)

    def call(
        self, op: Operator, args: Any, kwargs: Any, inputs: list[Tensor], run: Callable[[], Any]
    ) -> tuple[Any, list[int]]:
        """Run an operator and enter its outputs and FLOPs. Return its result and its workspace."""
        ledger, device = self.ledger, self.tape.device
        before, start = device.before_operator(), time.perf_counter()
        result = run()
        self.call_seconds = time.perf_counter() - start
        outputs = tensors_in(result)
        dense = all(map(is_plain, (*inputs, *outputs)))
        terms = device.workspace(before, op.func, args, kwargs, result) if dense else []
        now = ledger.tick()
        self.outputs(inputs, outputs, now)
        if op.collective:
            self.end_collective(now)
            size = sum(tensor.nbytes for tensor in outputs)
            self._collective = ledger.allocate(size, Origin.STEP, now, NEVER)
        self.trace.flops.append(op.flops(args, inputs, outputs) if dense else 0.0)
        return result, [ledger.allocate(size, Origin.STEP, now, now + 0.25) for size in terms]

    def end_collective(self, now: float) -> None:
        """The backend's thread lets go of a result when it pleases, at worst at the next call."""
        if self._collective is not None:
            self.trace.buffers[self._collective].died = now

    def timed_replay(self, recipe: Recipe, overwrite: bool) -> Any:
        start = time.perf_counter()
        results = recipe.run(overwrite)
        self.timings.note_time(self.recipe_keys.get(recipe.order), time.perf_counter() - start)
        return results
