"""Decide, as a step comes to its first layer, whether it needs tiles.

A first step has no trace to go by, and one without tiles might not fit. So one layer of each
kind is run on fake tensors, with tiles and without.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recomp_plugin._torch.modes import unrecorded
from recomp_plugin._torch.modules import Named
from recomp_plugin._torch.tensors import tensors_in, tree_map_only
from recomp_plugin._torch.zero import whole_shape
from recomp_plugin.config import Options
from recomp_plugin.devices import CPU, Device
from recomp_plugin.devices.imagined import IMAGINED_CUDA
from recomp_plugin.errors import ConfigError
from recomp_plugin.model.takeover import bypass_checkpointing
from recomp_plugin.planning.cache import touch
from recomp_plugin.planning.planner import Planner, Prediction
from recomp_plugin.planning.timeline import MemoryLimits
from recomp_plugin.planning.trace import Trace
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tape.storage import is_plain
from recomp_plugin.tiles.part import is_leaf
from recomp_plugin.tiles.tiling import LEAST_ROWS, Tiling
from recomp_plugin.tracing.dry_run import dry_run

_FORMS, _SHAPES, _KINDS = 16, 16, 4
# For a layer that cannot run on fake tensors, in multiples of its input: above what a gated MLP
# takes, whole and in tiles.
_WHOLE, _TILED = 60, 20
# With room for so many of its inputs, a layer is not even tried.
_AMPLE = 2000


def allows_tiles(options: Options) -> bool:
    rules = options.rules
    return not options.exact and rules.can_drop_everything and not rules.has_segments


def with_tiles(run: Callable[[Any], Trace]) -> tuple[Trace, bool]:
    """``run`` is a dry run that takes a ``tiling``. Also returns whether inputs must be copied,
    which shows as an error in backward."""
    with suppress(ConfigError):
        return run(partial(Tiling, copies_inputs=False)), False
    return run(Tiling), True


class LayerCall(NamedTuple):
    args: Any
    kwargs: Any
    device: Device
    autocast: torch.dtype | None
    trains: bool = True

    @property
    def first(self) -> Tensor:
        return next(iter(tensors_in((self.args, self.kwargs))), torch.empty(0))


class _Estimate(NamedTuple):
    shape: tuple[int, ...]
    # What the layers add at their lowest-memory setting.
    whole: float
    tiled: float


class Need:
    def __init__(
        self, model: nn.Module, layers: Named, options: Options, kernels: KnownKernels
    ) -> None:
        self._options = replace(options, offload=None, offload_limit=None)
        self._is_possible = bool(layers) and allows_tiles(replace(options, exact=False))
        self.tiling = Tiling(model, layers, kernels) if layers and allows_tiles(options) else None
        self._layers = [module for _, module in layers]
        # How many other layers' tensors are in memory during the last one's backward.
        self._others = 1 if options.offloads else max(0, len(layers) - 1)
        self._estimates: OrderedDict[Hashable, list[_Estimate]] = OrderedDict()
        # The forms of steps that have turned out not to fit without tiles.
        self._misjudged: set[Hashable] = set()
        # The first layer call of the last traced step, with no data.
        self._example: LayerCall | None = None
        self._knows_writes = False

    def are_needed(self, form: Hashable, call: LayerCall, room: float) -> bool:
        """For a step that no trace covers, or an evaluation. Its layers may add ``room`` bytes."""
        if form in self._misjudged:
            return True
        if room > (_AMPLE + self._others) * call.first.nbytes:
            return False
        self._estimates.setdefault(form, [])
        known, shape = touch(self._estimates, form, _FORMS), tuple(call.first.shape)
        for old in known:  # Sizes grow at least in step with the shape, and at most as its square.
            ratios = [new / max(1, size) for new, size in zip(shape, old.shape, strict=True)]
            up, down = (math.prod(pick(1.0, r) for r in ratios) for pick in (max, min))
            if old.whole * up**2 * down <= room:
                return False
            if old.whole * up * down**2 > room and old.tiled < math.inf:
                return old.tiled < old.whole
        whole = self._added(call, tiles=False)
        tiled = self._added(call, tiles=True) if whole > room else math.inf
        known[:] = [*known[1 - _SHAPES :], _Estimate(shape, whole, tiled)]
        return tiled < whole

    def prepare(self, call: LayerCall) -> None:
        """A step is about to use tiles."""
        if not self._knows_writes:
            self._knows_writes = True
            self._added(call, tiles=True)

    def note_example(self, call: LayerCall) -> None:
        def blank(item: Any) -> Any:
            if isinstance(item, Tensor) and is_plain(item):
                return torch.empty(item.size(), dtype=item.dtype, device="meta")
            return item if isinstance(item, int | float | str) else None

        if not (self._is_possible and (self.tiling or self._options.has_budget)):
            return
        with unrecorded():
            args, kwargs = tree_map_only(object, blank, (call.args, call.kwargs), is_leaf)
        self._example = call._replace(args=args, kwargs=kwargs)

    def saving(self) -> float:
        """The bytes by which tiles would lower the layers' peak in the last traced step."""
        if (call := self._example) is None or math.prod(call.first.shape[:-1]) < LEAST_ROWS:
            return 0.0
        return max(0.0, self._added(call, tiles=False) - self._added(call, tiles=True))

    def kept_without(self) -> int:
        """What the last traced step would have kept beyond what it did with tiles."""
        if self.tiling is None or (call := self._example) is None:
            return 0
        kept = [0, 0]
        for layer in self._kinds():
            with suppress(ConfigError):
                run = partial(self._trace, layer, call)
                leans = map(self._lean, (run(None), with_tiles(run)[0]))
                kept = [max(old, lean.kept_bytes) for old, lean in zip(kept, leans, strict=True)]
        return math.ceil(self.tiling.saved_outside) + (self._others + 1) * max(0, kept[0] - kept[1])

    def would_help(self, form: Hashable, ran: Prediction) -> bool:
        """A step that ``ran`` without tiles has not fitted. If so, others like it get them."""
        if self.tiling is None or ran.head_peak >= ran.bare_peak or not self.saving():
            return False
        self._misjudged.add(form)
        return True

    def _added(self, call: LayerCall, tiles: bool) -> float:
        """Each kind of layer is tried on the first one's arguments, which may not suit it."""
        found, copies = [], False
        for layer in self._kinds():
            with suppress(ConfigError):
                run = partial(self._trace, layer, call)
                trace, needs_copies = with_tiles(run) if tiles else (run(None), False)
                found.append(self._added_by(trace, call))
                copies |= needs_copies
        if tiles and call.trains and found and self.tiling is not None:
            self.tiling.copies_inputs, self._knows_writes = copies, True
        multiple = self._others * call.trains + (_TILED if tiles else _WHOLE)
        return max(found, default=multiple * call.first.nbytes)

    def _kinds(self) -> list[nn.Module]:
        return list({_kind(layer): layer for layer in reversed(self._layers)}.values())[-_KINDS:]

    def _lean(self, trace: Trace) -> Prediction:
        planner = Planner(trace, self._options)
        return planner.learning(planner.costs, MemoryLimits())

    def _trace(self, layer: nn.Module, call: LayerCall, tiling: Any) -> Trace:
        return dry_run(
            layer,
            [("", layer)],
            call.args,
            call.kwargs,
            _with_gradient,
            autocast=call.autocast,
            is_estimate=True,
            device=IMAGINED_CUDA if call.device.is_asynchronous else CPU,
            replayable=self._options.vouched,
            tiling=tiling,
        )

    def _added_by(self, trace: Trace, call: LayerCall) -> float:
        lean = self._lean(trace)
        if not call.trains:  # Dropping everything, forward takes as much as with no gradients.
            return float(lean.profile.activations[lean.profile.times <= trace.last_layer_end].max())
        return lean.bare_peak + self._others * (call.first.nbytes + lean.kept_bytes)


def _kind(layer: nn.Module) -> Hashable:
    return type(layer), *map(whole_shape, layer.parameters())


def _with_gradient(twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """As in a layer further on, the input needs a gradient and the output's takes memory."""
    bypass_checkpointing(twin)
    first = tensors_in((args, kwargs))[0]
    first.requires_grad_(first.is_floating_point())
    return [2 * output for output in tensors_in(twin(*args, **kwargs)) if output.requires_grad]
