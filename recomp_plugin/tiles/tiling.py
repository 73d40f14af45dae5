"""Put a step's largest row-wise modules in tiles.

Each module is asked as it is called, and its submodules only if it cannot be tiled itself.
Invariant: stand-ins are on a module only while a forward that uses tiles is running.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from recomp_plugin._torch import compiler
from recomp_plugin._torch.autograd import innermost_hooks
from recomp_plugin._torch.modules import Named, has_hooks, is_callable
from recomp_plugin._torch.zero import is_partitioned, whole_shape
from recomp_plugin.model.layers import vocabulary_of
from recomp_plugin.model.stand_in import StandIn
from recomp_plugin.planning.cache import touch
from recomp_plugin.planning.placement import TILES
from recomp_plugin.planning.trace import Trace
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tiles.function import TiledCall
from recomp_plugin.tiles.part import Part, bare
from recomp_plugin.tiles.path import Departed
from recomp_plugin.tiles.probe import BRANCHES, Verdict, probe

LEAST_ROWS = 2 * TILES
_MOST_VERDICTS = 512
# A verdict is tried again once a traced step has this many times as many rows.
_GROWTH = 1.25
_HOOKED = "has a submodule with hooks, which must see the whole tensor"
_GATHERED = "is gathered by ZeRO-3 in pieces. Name an MLP's class under leaf_module in the config"


class Tiling:
    def __init__(
        self, model: nn.Module, layers: Named, kernels: KnownKernels, copies_inputs: bool = True
    ) -> None:
        """``copies_inputs`` that plain training would not save, since a layer may write to them."""
        self._kernels, self.copies_inputs = kernels, copies_inputs
        self._names = {module: name for name, module in model.named_modules()}
        self._names.update((module, name) for name, module in layers)
        inside = {module for _, layer in layers for module in layer.modules()}
        vocabulary = vocabulary_of(model, layers)
        # Logits are the loss head's.
        self._outside = [
            module
            for module in model.modules()
            if inside.isdisjoint(module.modules())
            and not any(vocabulary in whole_shape(p) for p in module.parameters())
        ]
        self._verdicts: OrderedDict[Hashable, Verdict] = OrderedDict()
        self._stand_ins: list[StandIn] = []
        self._is_traced = self._in_part = self._in_layer = False
        self._thread = 0
        # The saved-tensor hooks that the running layer began with.
        self._hooks: Any = None
        # By module: the rows of those that were tiled, and why others were not.
        self._tiled: dict[str, int] = {}
        self._whole: dict[str, str] = {}
        # The bytes that the step's parts outside the layers would have saved without tiles.
        self.saved_outside = 0.0

    def begin_step(self, is_traced: bool) -> None:
        self._is_traced, self._tiled, self._whole, self.saved_outside = is_traced, {}, {}, 0.0

    def start(self) -> None:
        """A forward begins, or goes on."""
        self._stand_ins = self._stand_ins or self._stand_in(self._outside)

    def stop(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().remove()

    def enter_in(self, trace: Trace) -> None:
        trace.tiles, trace.untiled = dict(self._tiled), dict(self._whole)

    def _stand_in(self, modules: Iterable[nn.Module]) -> list[StandIn]:
        self._thread = threading.get_ident()
        return [
            StandIn(module, "forward", partial(self._around, module))
            for module in modules
            if is_callable(module)
        ]

    def run_layer(
        self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        stand_ins: list[StandIn] = []
        try:
            self._hooks, self._in_layer = innermost_hooks(True), True
            stand_ins = self._stand_in(module for module in layer.modules() if module is not layer)
            return self._around(layer, forward, *args, **kwargs)
        finally:
            self._hooks, self._in_layer = None, False
            while stand_ins:
                stand_ins.pop().remove()

    def _around(
        self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        is_own = self._thread == threading.get_ident() and not self._in_part
        if not is_own or torch.compiler.is_compiling() or self._is_checkpointed():
            return forward(*args, **kwargs)
        name = self._names.get(module) or type(module).__name__
        # If the tiles take another path, a setting may have changed, so the part is tried again.
        for is_again in (False, True):
            found = Part.of(name, module, bare(forward), args, kwargs)
            if found is None or found[0].rows < LEAST_ROWS:
                break
            part, tensors = found
            try:
                self._in_part = True
                if (verdict := self._judge(module, part, tensors, is_again)) is None:
                    break
                return self._run(part, tensors, verdict)
            except Departed:
                if is_again:
                    self._verdicts[part.form].reason = self._whole[name] = BRANCHES
            finally:
                self._in_part = False
        return forward(*args, **kwargs)

    def _run(self, part: Part, tensors: list[Tensor], verdict: Verdict) -> Any:
        if self.copies_inputs and torch.is_grad_enabled():
            pairs = zip(tensors, verdict.is_saved, strict=True)
            tensors = [tensor if is_saved else tensor.clone() for tensor, is_saved in pairs]
        part.freeze()
        result = TiledCall(part, verdict)(tensors)
        self._tiled[part.name] = part.rows
        self.saved_outside += verdict.saved_bytes * part.rows * (not self._in_layer)
        return result

    def _is_checkpointed(self) -> bool:
        """By the model, whose second run would not have tiles."""
        hooks = innermost_hooks(True)
        is_other = hooks is not None and (self._hooks is None or hooks[0] is not self._hooks[0])
        return is_other and getattr(hooks[0], "__module__", "") == checkpoint.__module__

    def _judge(
        self, module: nn.Module, part: Part, tensors: list[Tensor], afresh: bool
    ) -> Verdict | None:
        """None if it runs whole."""
        inner = list(module.modules())[1:]
        if any(map(has_hooks, inner)):
            is_zero = any(map(is_partitioned, module.parameters()))
            self._whole[part.name] = _GATHERED if is_zero else _HOOKED
            return None
        if compiler.compiled_among([module, *inner]) or any(map(_is_scripted, inner)):
            return None
        verdict = None if afresh else self._verdicts.get(part.form)
        is_outgrown = verdict is not None and part.rows > _GROWTH * verdict.rows
        if verdict is None or (is_outgrown and self._is_traced and not verdict.reason):
            self._verdicts[part.form] = probe(part, tensors, self._kernels)
        verdict = touch(self._verdicts, part.form, _MOST_VERDICTS)
        if verdict.reason:
            self._whole[part.name] = verdict.reason
            return None
        # Against what it saves stand its input's gradient, and a second one for each weight.
        weights = sum(4 * weight.numel() for weight in part.trained)
        is_worth_it = verdict.saved_bytes * part.rows >= max(tensors[0].nbytes, weights)
        return verdict if is_worth_it else None


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)
