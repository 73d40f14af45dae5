"""Find out, while a call is traced, whether replaying it would give the same bits.

Invariant: a second run leaves no mark: it writes nothing that the model holds, and draws from a
generator of its own.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import no_dispatch_modes, under_fake_tensors
from recomp_plugin._torch.settings import random_state, restored
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices.base import Device
from recomp_plugin.planning.trace import Kind
from recomp_plugin.tape.operators import Operator
from recomp_plugin.tape.recorder import SHARED_GENERATOR, generator_for
from recomp_plugin.tape.storage import covers_storage, fingerprint
from recomp_plugin.tape.tape import ObservedHazards, Tape
from recomp_plugin.tape.values import generator_at
from recomp_plugin.tracing.scratch import Scratch

_DIFFERED = "its kernel gave other bits when it was run again"


def generator_digest(device: Device, hazards: ObservedHazards) -> int | None:
    """Across code that draws nothing, this changes only if another thread draws.

    Such a draw can come between the reading of a state and the operator that is replayed from it.
    """
    if hazards.shares_generator or threading.active_count() == 1:
        return None
    generator = device.generator()
    if generator is None:
        return None
    with no_dispatch_modes():
        return fingerprint(generator.get_state().untyped_storage())


def note_other_draws(device: Device, hazards: ObservedHazards, before: int | None) -> None:
    """Call after code that draws nothing, with the digest from before it."""
    if before is not None and generator_digest(device, hazards) not in (None, before):
        hazards.shares_generator = True


class Repeats:
    def __init__(self, tape: Tape) -> None:
        self._device, self._hazards = tape.device, tape.hazards
        self._tried: set[Hashable] = set()
        self._digest: int | None = None
        # What each pure foreign call takes beside its results, where no allocator is counted.
        self.scratch_bytes: dict[Hashable, int] = {}

    def watch_generator(self, may_have_drawn: bool) -> None:
        """Call between operators, saying whether this thread may have drawn since the last call."""
        before, self._digest = self._digest, generator_digest(self._device, self._hazards)
        if not may_have_drawn and None not in (before, self._digest) and before != self._digest:
            self._hazards.shares_generator = True

    def known_reason(self, op: Operator, args: Any, key: Hashable) -> str:
        """Why this call does not repeat, as far as can be said before it runs."""
        if key in self._hazards.unrepeatable_calls:
            return _DIFFERED
        return self._device.why_unrepeatable(bool(args[6])) if op.convolves else ""

    def try_kernel(
        self, op: Operator, args: Any, kwargs: Any, result: Any, key: Hashable, is_counted: bool
    ) -> str:
        """Run a matmul or convolution once more, for each shape: libraries choose their kernels."""
        if not (op.kind is Kind.MATMUL or op.is_pure) or op.writes or key in self._tried:
            return ""
        self._tried.add(key)
        if op.is_pure:
            return self._try_pure(op, args, kwargs, result, key, is_counted)
        is_comparable = op.defines(0, tensors_in(result)[0])
        if not is_comparable or _have_equal_bits(result, op.call(*args, **kwargs)):
            return ""
        self._hazards.unrepeatable_calls.add(key)
        return _DIFFERED

    def _try_pure(
        self, op: Operator, args: Any, kwargs: Any, result: Any, key: Hashable, is_counted: bool
    ) -> str:
        if op.draws(args):  # Only a replay knows where its generator was.
            return ""
        generator = None if under_fake_tensors() else self._device.generator()
        scratch = Scratch(self._device)
        is_modelled = not is_counted and all(t.is_cpu for t in tensors_in(args))
        random = None if generator is None else random_state(generator)
        layer = current.layer
        try:
            current.layer = None
            with restored((), [], random):
                again = (
                    scratch.run(op.func, args, kwargs) if is_modelled else op.call(*args, **kwargs)
                )
        finally:
            current.layer = layer
        self.scratch_bytes[key] = scratch.peak - scratch.level
        pairs = enumerate(zip(tensors_in(result), tensors_in(again), strict=False))
        if all(_have_equal_bits(*pair) for index, pair in pairs if op.defines(index, pair[0])):
            return ""
        self._hazards.unrepeatable_calls.add(key)
        return _DIFFERED

    def races(self, op: Operator, args: Any, kwargs: Any) -> bool:
        """Whether the call draws from a CPU generator while other threads run."""
        generator = generator_for(args, kwargs) if op.draws(args) else None
        self._hazards.draws |= generator is not None
        return bool(generator and generator.device.type == "cpu" and threading.active_count() > 1)

    def try_draw(self, op: Operator, args: Any, kwargs: Any, result: Any, state: Tensor) -> str:
        """Another thread may have drawn between the reading of ``state`` and the call."""
        given = (torch.empty_like(args[0]), *args[1:]) if op.in_place else args
        again = op.call(*given, **kwargs | {"generator": generator_at(state)})
        if _have_equal_bits(result, again):
            return ""
        self._hazards.shares_generator = True
        return SHARED_GENERATOR


def can_try_draw(op: Operator, args: Any) -> bool:
    return op.generator_at >= 0 and (not op.in_place or covers_storage(args[0]))


def _have_equal_bits(*results: Any) -> bool:
    return len({fingerprint(tensors_in(result)[0].untyped_storage()) for result in results}) == 1
