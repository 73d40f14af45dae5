"""Reach into a running call of ``torch.utils.checkpoint.checkpoint``, however it was imported.

Nobody can tell beforehand what a closure will run. So a checkpoint starts as usual, and is *lifted*
when a layer turns up in it: its saved-tensor hooks come off until it ends. What it had saved by
then is still recomputed by torch, which stops at the last of those tensors. A reentrant checkpoint
has no graph to keep, so it is first turned into one that is not reentrant.

Dynamo does not trace into ``checkpoint``, so it meets none of this.
Invariant: a checkpoint that no owner claims and no layer runs in behaves as it does unpatched.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch.utils import checkpoint as module

from recomp_plugin._torch.autograd import innermost_hooks, next_node_number, pop_hooks, push_hooks
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import why_not_record

Function = Callable[..., Any]

GENERATOR = "_checkpoint_without_reentrant_generator"
# From torch 2.14, this takes the function's arguments as one tuple. Before, they follow 5 options.
_PACKS_ARGUMENTS = hasattr(module, f"{GENERATOR}_impl")
CALLED_GENERATOR = GENERATOR + "_impl" * _PACKS_ARGUMENTS


class Region:
    """One running checkpoint that is not reentrant."""

    def __init__(self, generator: Any) -> None:
        # The autograd nodes that are made within it.
        self.first_node = self.end_node = next_node_number()
        self.is_lifted = False
        next(generator)
        self._generator, self.hooks = generator, innermost_hooks(True)

    @property
    def is_innermost(self) -> bool:
        """Not if somebody has put other hooks over its own, such as ``save_on_cpu``'s."""
        top = innermost_hooks(True)
        is_own = top is not None and top[0] is self.hooks[0]
        return is_own and getattr(top[0], "__module__", "") == module.__name__

    def lift(self) -> None:
        pop_hooks()
        self._give_way()

    def _give_way(self) -> None:
        self.is_lifted, names = True, self._generator.gi_frame.f_locals
        names["new_frame"].early_stop = True
        if isinstance(context := names["forward_context"], module._CachingTorchDispatchMode):
            context.policy_fn = _save_nothing

    def close(self) -> None:
        self.end_node, self._generator = next_node_number(), None
        if self.is_lifted:  # Torch pops them.
            push_hooks(*self.hooks)
        self.hooks = None


def _save_nothing(*_: Any, **__: Any) -> Any:
    return module.CheckpointPolicy.PREFER_RECOMPUTE


class Owner(Protocol):
    """Whoever has taken over a model's checkpointing."""

    def note_region(self, region: Region, function: Any, args: Sequence[Any]) -> None: ...

    def claims_reentrant(self, function: Any, args: Sequence[Any]) -> bool: ...

    def run_reentrant(self, run: Callable[[], Any], args: Sequence[Any]) -> Any: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.regions: list[Region] = []


_thread = _Thread()
# By their ids.
owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


def _owners() -> list[Owner]:
    """Listed in one go, since another thread may attach meanwhile."""
    return [owner for reference in owners.valuerefs() if (owner := reference()) is not None]


def lift_regions() -> bool:
    """Lift the checkpoints around the caller, if nothing else would stop it being recorded."""
    popped = []
    for region in reversed(_thread.regions):
        if not region.is_lifted and region.is_innermost:
            pop_hooks()
            popped.append(region)
    is_free = not why_not_record()
    for region in reversed(popped):
        if is_free:
            region._give_way()
        else:
            push_hooks(*region.hooks)
    return is_free and bool(popped)


def in_lifted_region() -> bool:
    return any(map(attrgetter("is_lifted"), _thread.regions))


def may_lift() -> bool:
    """Whether a checkpoint that began here could be lifted, with those around it."""
    return not why_not_record() or any(region.is_innermost for region in _thread.regions)


def non_reentrant(original: Function) -> Function:
    """``checkpoint`` runs its function while this generator is at its one ``yield``."""

    def generator(function: Any, /, *args: Any, **kwargs: Any) -> Generator[None, None, None]:
        inner = original(function, *args, **kwargs)
        if not torch.is_grad_enabled():
            yield from inner
            return
        region, regions = Region(inner), _thread.regions
        try:
            try:
                regions.append(region)
                for owner in _owners():
                    owner.note_region(region, function, args[0] if _PACKS_ARGUMENTS else args[5:])
                yield
            finally:
                regions.remove(region)
                region.close()
        except BaseException as error:
            inner.throw(error)
        next(inner, None)

    return generator


def reentrant(original: Function) -> Any:
    def apply(cls: Any, /, *given: Any) -> Any:
        if cls is not module.CheckpointFunction:
            return super(module.CheckpointFunction, cls).apply(*given)
        if torch.is_grad_enabled():
            function, preserves, *args = given
            options: Any = {"use_reentrant": False, "preserve_rng_state": preserves}
            run = partial(module.checkpoint, function, *args, **options)
            if current.is_dry_run:
                return run()
            for owner in _owners():
                if owner.claims_reentrant(function, args):
                    return owner.run_reentrant(run, args)
        return original(*given)

    return classmethod(apply)
