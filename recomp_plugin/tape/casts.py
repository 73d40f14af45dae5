"""Notice a cast that repeats an earlier one of its layer, as autocast makes for q, k and v.

The repeat is dropped, and backward is given the first one's memory in its place. That frees its
bytes for no work at all. Invariant: two casts only count as one if nothing was written in between.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from torch import Tensor, UntypedStorage

from recomp_plugin._torch.tensors import version_of
from recomp_plugin.tape.storage import geometry_of, view_storage
from recomp_plugin.tape.values import Anchor, LayerRecord, Read, Recipe, Value


class Casts:
    """Those of the running layer since its last write. ``engines/csrc/casts.h`` is the same."""

    def __init__(self) -> None:
        # How often they have been forgotten.
        self.round = 0
        self._results: dict[Hashable, tuple[weakref.ref[UntypedStorage], Value | Anchor]] = {}

    def forget(self) -> None:
        self.round += 1
        self._results.clear()

    def note(self, source: Tensor, result: Tensor, held: Value | Anchor) -> None:
        """``held`` is how recipes reach ``result``."""
        self._results[_key(source, result)] = weakref.ref(source.untyped_storage()), held

    def recipe_for(self, layer: LayerRecord, source: Tensor, result: Tensor) -> Recipe | None:
        """One that gives the result of the cast that this one repeats, if it does."""
        storage, held = self._results.get(_key(source, result), (None, None))
        if storage is None or storage() is not source.untyped_storage():
            return None

        def share(first: Tensor) -> Tensor:
            if layer.has_functions:  # Their backward may overwrite either of the two.
                return view_storage(first.untyped_storage().clone(), geometry_of(first))
            return first

        if not isinstance(held, Value):
            return Recipe(layer, None, share, [held], {}, [])
        held.is_shared, read = True, Read(held, geometry_of(result))
        return Recipe(layer, None, share, [read], {}, [read])


def _key(source: Tensor, result: Tensor) -> Hashable:
    geometries = geometry_of(source), geometry_of(result)
    return id(source.untyped_storage()), version_of(source), geometries
