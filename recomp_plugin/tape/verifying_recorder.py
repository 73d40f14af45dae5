"""A slower, more careful recorder, used only where a model has shown a need for it."""

from __future__ import annotations

from torch import Tensor, UntypedStorage

from recomp_plugin._torch.tensors import is_weight
from recomp_plugin.planning.program import LayerProgram
from recomp_plugin.tape.recorder import Recorder
from recomp_plugin.tape.storage import fingerprint, storage_of
from recomp_plugin.tape.tape import ObservedHazards
from recomp_plugin.tape.values import Anchor, Read, Recipe, Value


def why_verify(hazards: ObservedHazards, name: str, program: LayerProgram) -> str:
    """Why a layer of a planned step needs a ``VerifyingRecorder``; empty if it does not."""
    if hazards.hidden_writes:
        return "the model writes tensors behind the dispatcher, so every value is fingerprinted"
    if name in hazards.overwritten and not program.path:
        return "code outside the layers overwrites what it reads"
    return ""


class VerifyingRecorder(Recorder):
    """Fingerprints values after the learning step too, and copies anchors that are at risk."""

    def _drop(self, recipe: Recipe, index: int, output: Tensor) -> None:
        super()._drop(recipe, index, output)
        storage = storage_of(output) if self.tape.hazards.hidden_writes else None
        value = None if storage is None else self.tape.dropped(storage)
        op = recipe.operator
        if storage is not None and value is not None and (op is None or op.defines(index, output)):
            value.digest = fingerprint(storage)

    def _dropped_here(self, tensor: Tensor, storage: UntypedStorage) -> Value | None:
        value = self.tape.dropped(storage)
        if value is not None and value.digest is not None and value.digest != fingerprint(storage):
            self.tape.before_write(storage)
        return super()._dropped_here(tensor, storage)

    def _input(self, tensor: Tensor) -> Read | Anchor:
        item = super()._input(tensor)
        if type(item) is Anchor and item.version is not None and not is_weight(tensor):
            # A program with a path says itself which anchors to copy.
            if self.layer.name in self.tape.hazards.overwritten and not self.program.path:
                item.snapshot()
            elif self.tape.hazards.hidden_writes:
                item.digest = fingerprint(tensor.untyped_storage())
        return item
