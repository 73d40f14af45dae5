"""Run a part forward and backward a tile at a time, keeping only its inputs.

To the engines, forward is one pure operator, whose result can be dropped like any other.
Invariant: autograd gets each weight's gradient once and in plain training's order, summed over the
tiles in single precision.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from recomp_plugin._torch.autograd import unpatched_grad
from recomp_plugin._torch.modes import no_dispatch_modes, own_modes, under_fake_tensors
from recomp_plugin._torch.tensors import is_batched, tensors_in, tree_flatten, tree_unflatten
from recomp_plugin.devices import device_for
from recomp_plugin.errors import cannot_rebuild
from recomp_plugin.planning.placement import tile_rows
from recomp_plugin.tape.pure_calls import run_as_operator
from recomp_plugin.tiles.dropout import with_masks
from recomp_plugin.tiles.part import Part
from recomp_plugin.tiles.path import Departed, Path, watched
from recomp_plugin.tiles.probe import Verdict
from recomp_plugin.tracing.tracer import Tracer

Gradients = Sequence[Tensor | None]


class TiledCall:
    """Its tensors are the part's, and then a mask for each dropout."""

    def __init__(self, part: Part, verdict: Verdict) -> None:
        self.part, self.verdict = part, verdict
        self.flops = verdict.flops * part.rows
        self._count = len(part.has_rows)
        self.has_rows = [*part.has_rows, *[True] * len(verdict.draws)]
        # Which of the things that the part returns are tensors, and how they are nested.
        self._result: tuple[list[bool], Any] | None = None
        # What the first tile did in forward.
        self._first: Path | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        """Raises ``Departed``, having changed nothing, if a tile takes another path."""
        part, draws = self.part, self.verdict.draws
        generator = device_for(part.device).generator() if draws and self.verdict.paths else None
        with no_dispatch_modes():
            state = None if generator is None else generator.get_state()
        masks = [draw.mask(part.lead, part.device) for draw in draws]
        # ZeRO fills its buckets as gradients arrive, so a rank with tiles must keep plain
        # training's order. Backward comes to these views from the last to the first.
        weights = list(part.trained)
        for index in reversed(self.verdict.order):
            weights[index] = weights[index].view_as(weights[index])
        outputs = iter(Tiles.apply(self, *tensors, *masks, *weights))
        if self._result is None:
            with no_dispatch_modes():
                if generator is not None and state is not None:
                    generator.set_state(state)
            raise Departed
        are_tensors, layout = self._result
        return tree_unflatten([next(outputs) if each else None for each in are_tensors], layout)

    def _tiles(self) -> list[slice]:
        rows, step = self.part.rows, tile_rows(self.part.rows)
        tiles = [slice(start, min(rows, start + step)) for start in range(0, rows, step)]
        # The second shows all that a dry run needs to know.
        return tiles[:2] if under_fake_tensors() else tiles

    def _cut(self, tensors: Sequence[Tensor], rows: slice) -> list[Tensor]:
        rank, ones = len(self.part.lead), [1] * (len(self.part.lead) - 1)
        return [
            t.view(-1, *t.shape[rank:])[rows].view(*ones, -1, *t.shape[rank:]) if own else t
            for t, own in zip(tensors, self.has_rows, strict=True)
        ]

    def _run(self, run: Callable[..., Any], tensors: Sequence[Tensor], rows: slice) -> Any:
        """Every tile is watched the first time. Later the first stands for all, since only what
        they share can have changed."""
        call = partial(with_masks, partial(run, tensors[: self._count]), tensors[self._count :])
        if (paths := self.verdict.paths) is None or (self._result is not None and rows.start):
            return call()
        without_graph, with_graph = paths
        if self._result is None:
            result, path = watched(call, without_graph.operators)
            if (path.operators, path.constants) != (
                without_graph.operators,
                without_graph.constants,
            ):
                raise Departed
            self._first = self._first or path
            return result
        assert self._first is not None
        with suppress(Departed):
            result, path = watched(call)
            is_comparable = without_graph.products == with_graph.products
            has_products = path.products == self._first.products or not is_comparable
            if has_products and path.constants in (without_graph.constants, with_graph.constants):
                return result
        cause = "it ran in tiles, and a setting that it reads has changed since its forward"
        raise cannot_rebuild(self.part.name, cause)

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """With no results if a tile has departed: an exception would end the recorder's layer."""
        part = self.part
        outputs: list[Tensor] = []
        _, run = part.bound()
        for rows in self._tiles():
            try:
                leaves, layout = tree_flatten(self._run(run, self._cut(tensors, rows), rows))
            except Departed:
                return []
            pieces, result = tensors_in(leaves), ([leaf is not None for leaf in leaves], layout)
            if not outputs:
                for piece, is_flat in zip(pieces, self.verdict.is_flat, strict=True):
                    lead = (part.rows,) if is_flat else part.lead
                    outputs.append(piece.new_empty(*lead, *piece.shape[len(lead) :]))
            for index, output in enumerate(outputs):
                output.view(part.rows, -1)[rows] = pieces[index].reshape(rows.stop - rows.start, -1)
            del leaves, pieces
        self._result = result
        return outputs

    def backward(
        self, tensors: Sequence[Tensor], gradients: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        """For the tensors, and then the weights."""
        part, count = self.part, len(tensors)
        pairs = zip(part.trained, wanted[count:], strict=True)
        weights = [weight.detach().requires_grad_(is_wanted) for weight, is_wanted in pairs]
        _, run = part.bound(weights)
        gradients = [None if g is None else g.reshape(part.rows, -1) for g in gradients]
        sums: list[Tensor | None] = [None] * len(wanted)
        for rows in self._tiles():
            cut = zip(self._cut(tensors, rows), wanted, strict=False)
            given = [tensor.detach().requires_grad_(is_wanted) for tensor, is_wanted in cut]
            parts = [None if gradient is None else gradient[rows] for gradient in gradients]
            found = self._differentiate(partial(self._run, run, given, rows), given, weights, parts)
            for index in (index for index, piece in enumerate(found) if piece is not None):
                whole = tensors[index] if index < count and self.has_rows[index] else None
                sums[index] = _add(sums[index], found[index], whole, rows, part.rows)
                found[index] = None
        for index, target in enumerate((*tensors, *weights)):
            if (total := sums[index]) is not None:
                sums[index] = total.to(target.dtype)
        return sums

    def whole_backward(self, tensors: Sequence[Tensor], gradients: Gradients) -> Gradients:
        """For a backward that builds a graph, or runs under ``vmap``."""
        builds_graph = torch.is_grad_enabled()
        with torch.enable_grad():  # Views, so that no path beyond this part is followed.
            given, weights = ([t.view_as(t) for t in each] for each in (tensors, self.part.trained))
        _, run = self.part.bound(weights)
        call = partial(with_masks, partial(run, given[: self._count]), given[self._count :])
        return self._differentiate(call, given, weights, gradients, builds_graph)

    def _differentiate(
        self,
        run: Callable[[], Any],
        given: list[Tensor],
        weights: list[Tensor],
        gradients: Gradients,
        builds_graph: bool = False,
    ) -> list[Any]:
        with torch.enable_grad():
            pairs = zip(tensors_in(run()), gradients, strict=True)
        reached = [(t, g.reshape(t.shape)) for t, g in pairs if g is not None and t.requires_grad]
        targets = [tensor for tensor in (*given, *weights) if tensor.requires_grad]
        found = iter(unpatched_grad(reached, targets, builds_graph) if reached else ())
        return [next(found, None) if t.requires_grad else None for t in (*given, *weights)]


def _add(
    total: Tensor | None, piece: Tensor, whole: Tensor | None, rows: slice, count: int
) -> Tensor:
    """``whole`` is the tensor of ``count`` rows whose gradient it is, if it has rows."""
    if whole is not None:
        total = whole.new_zeros(whole.shape) if total is None else total
        total.view(count, -1)[rows] = piece.reshape(rows.stop - rows.start, -1)
        return total
    if total is None:
        return piece.to(torch.promote_types(piece.dtype, torch.float32), copy=True)
    return total.add_(piece)


def _as_traced(run: Callable[[], Any], tensors: list[Tensor], flops: float, again: float) -> Any:
    """A trace gets one entry for all of the tiles."""
    if any(isinstance(mode, Tracer) for mode in own_modes()):
        return run_as_operator(Tiles.__name__, run, tensors, flops, again)
    return run()


class Tiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: TiledCall, *given: Tensor) -> tuple[Tensor, ...]:
        tensors = given[: len(call.has_rows)]
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        outputs = _as_traced(partial(call.forward, tensors), list(given), call.flops, 0.0)
        pairs = zip(outputs, call.verdict.has_gradient, strict=False)
        ctx.mark_non_differentiable(*(output for output, has_one in pairs if not has_one))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled() or any(map(is_batched, tensors_in(gradients))):
            return None, *call.whole_backward(tensors, gradients)
        run = partial(call.backward, tensors, gradients, ctx.needs_input_grad[1:])
        flops = call.flops * (2 if any(ctx.needs_input_grad[1 + len(tensors) :]) else 1)
        return None, *_as_traced(run, tensors_in((tensors, gradients)), flops, call.flops)
