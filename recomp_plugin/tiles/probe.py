"""Find out whether a part can run in tiles, and what that would save.

It is tried in three ways: on a few equal rows, for its operators; on shapes alone at its real size,
for what Python code does from some size on; and on a few real rows, whole and in tiles.
Invariant: these runs leave no mark on the model, its inputs or any generator.
"""

from __future__ import annotations

import itertools
import math
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recomp_plugin._torch.autograd import BackwardPass, function_of, number_of
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import under_fake_tensors, unrecorded
from recomp_plugin._torch.tensors import tensors_in, tree_flatten
from recomp_plugin.errors import ConfigError
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tape.storage import storage_of
from recomp_plugin.tiles.dropout import Draw, Dropouts, with_masks
from recomp_plugin.tiles.part import Part, contents
from recomp_plugin.tiles.path import Departed, Path, watched
from recomp_plugin.tiles.rowwise import RowCheck, Storages, Unsuited
from recomp_plugin.tiles.shapes import blank

# By the bytes of a result's elements: how far tiles may be from the whole, by relative norm.
# Single precision may mean TF32.
_TOLERANCES = {2: 5e-2, 4: 2e-3, 8: 1e-9}
BRANCHES = "takes another path for some rows than for others"


@dataclass
class Verdict:
    # What rules out tiles, if anything does; and the most rows for which that has been tried.
    reason: str = ""
    rows: int = 0
    # For one row: the FLOPs, and the bytes that backward needs beside the part's inputs.
    flops: float = 0.0
    saved_bytes: float = 0.0
    draws: list[Draw] = field(default_factory=list)
    # For each tensor that it returns, whether its rows come as one dimension.
    is_flat: list[bool] = field(default_factory=list)
    # And whether it has a gradient.
    has_gradient: list[bool] = field(default_factory=list)
    # For each tensor that it is given, whether plain training saves it, and so forbids writing it.
    is_saved: list[bool] = field(default_factory=list)
    # The indices of its trained weights, in the order in which their gradients arrive.
    order: list[int] = field(default_factory=list)
    # What a tile does without gradients, and with them. None in a dry run.
    paths: tuple[Path, Path] | None = None


def probe(part: Part, tensors: Sequence[Tensor], kernels: KnownKernels) -> Verdict:
    verdict = Verdict(rows=part.rows)
    run = partial(_fill_in, verdict, part, tensors, kernels)
    if current.layer is None:
        run()
    else:
        current.layer.unobserved(run)
    return verdict


def _fill_in(
    verdict: Verdict, part: Part, tensors: Sequence[Tensor], kernels: KnownKernels
) -> None:
    try:
        with _unseen():
            few = _primes(part, [2] * len(part.lead))
            check = _check(part, tensors, few, kernels, verdict)
            if verdict.saved_bytes and not under_fake_tensors():
                # A foreign kernel would read past the end of a tensor that is only a shape.
                if not check.has_foreign:
                    with torch.no_grad():
                        large = _check(part, tensors, _primes(part, part.lead), kernels)
                    if large.constants - check.constants:
                        raise Unsuited("depends on the number of rows")
                    check.operators |= large.operators
                _confirm(part, tensors, few, verdict, check)
    except Unsuited as error:
        verdict.reason = str(error)
    except Departed:
        verdict.reason = BRANCHES
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Whatever the model's own code raises.
        verdict.reason = "does not run on another number of rows"


@contextmanager
def _unseen() -> Iterator[None]:
    layer, states = current.layer, _python_generators()
    projection, current.layer, current.projection = current.projection, None, None
    try:
        with unrecorded(), torch.inference_mode(False), torch.enable_grad():
            yield
        if pickle.dumps(_python_generators()) != pickle.dumps(states):
            raise Unsuited("draws random numbers in Python")
    finally:
        current.layer, current.projection = layer, projection
        random.setstate(states[0])
        np.random.set_state(states[1])


def _python_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _primes(part: Part, least: Sequence[int]) -> list[int]:
    """Leading dimensions that share no factor with any other."""
    # A router may have one more class than it has experts.
    lead, taken = [], {size + more for size in part.sizes() for more in (0, 1)} | {2}
    for size, start in zip(part.lead, least, strict=True):
        primes = (
            n for n in itertools.count(start) if all(n % d for d in range(2, math.isqrt(n) + 1))
        )
        lead.append(next(p for p in primes if all(t % p for t in taken)) if size > 1 else 1)
        taken.add(lead[-1])
    return lead


def _sample(part: Part, tensors: Sequence[Tensor], picks: Tensor, lead: Sequence[int]) -> list[Any]:
    """The call's tensors with the rows that ``picks`` names; a single one is spread."""
    found = []
    for tensor, has_rows in zip(tensors, part.has_rows, strict=True):
        row, tensor = tensor.shape[len(lead) :], tensor.detach()
        if has_rows:
            picked = tensor.reshape(part.rows, *row).index_select(0, picks.to(tensor.device))
            tensor = picked.expand(math.prod(lead), *row).view(*lead, *row)
        found.append(tensor)
    return found


def _check(
    part: Part,
    tensors: Sequence[Tensor],
    lead: list[int],
    kernels: KnownKernels,
    verdict: Verdict | None = None,
) -> RowCheck:
    """With no ``verdict`` to fill in, it runs on shapes alone."""
    rows, draws = math.prod(lead), []
    picks = torch.zeros(1 if verdict is None else rows, dtype=torch.long)
    given = _sample(part, tensors, picks, lead)
    for index, tensor in enumerate(given):
        if not tensor.is_floating_point():
            given[index] = tensor.contiguous()
        elif verdict is not None:
            given[index] = tensor.clone().requires_grad_()
        else:
            given[index] = blank(tensor.shape, tensor.dtype, tensor.device)
    trained = [weight.detach().requires_grad_() for weight in part.trained]
    leaves = [tensor for tensor in (*given, *trained) if tensor.requires_grad]
    for leaf in leaves:
        leaf.register_hook(partial(_leaked, part.name))
    module, run = part.bound(trained)
    check = RowCheck(lead, kernels, only_shapes=verdict is None)

    def drop(tensor: Tensor, p: float, inplace: bool) -> Tensor:
        is_in_order = verdict is None or tensor.is_contiguous()
        if list(tensor.shape[: len(lead)]) != lead or check.routes or not is_in_order:
            raise check.refuse("has dropout on rows in another order")
        draws.append(Draw(tuple(tensor.shape[len(lead) :]), tensor.dtype, p, inplace))
        return tensor if inplace else tensor.clone()

    def save(tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage and tensor not in seen and tensor in check.made and check.has_rows(tensor):
            saved.append(storage.nbytes())
        seen.add([tensor])

    seen, saved = Storages(), [0]
    before, dropouts = contents(module), Dropouts(drop)
    try:
        check.start()
        with torch.autograd.graph.saved_tensors_hooks(save, partial(_leaked, part.name)), dropouts:
            result = run(given)
    except Exception:
        if not check.reason:
            raise
    finally:
        check.stop()
    if check.reason:
        raise Unsuited(check.reason)
    after = contents(module)
    if len(before) != len(after) or not all(map(_is_same, before, after)):
        raise Unsuited("changes its own attributes")
    if dropouts.has_hooks:
        raise Unsuited("puts a hook on a tensor")
    outputs = tensors_in(result)
    check.has_foreign |= _check_graph(outputs, leaves, kernels)
    if verdict is not None:
        if len(check.made) > len(Storages(output for output in outputs if output in check.made)):
            raise Unsuited("keeps a tensor that it does not return")
        verdict.is_flat = [_is_flat(output, lead) for output in outputs]
        verdict.has_gradient = [output.requires_grad for output in outputs]
        verdict.order = _arrivals(outputs, trained)
        verdict.is_saved = [tensor in seen for tensor in given]
        others = [leaf for leaf in tree_flatten(result)[0] if not isinstance(leaf, Tensor | None)]
        if others or not outputs:
            raise Unsuited("returns more than tensors")
        size = max(0, sum(saved) - sum(output.nbytes for output in outputs if output in seen))
        verdict.saved_bytes, verdict.flops, verdict.draws = size / rows, check.flops / rows, draws
    return check


def _check_graph(outputs: list[Tensor], leaves: list[Tensor], kernels: KnownKernels) -> bool:
    """Return whether it has a custom function."""
    own, found = set(map(id, leaves)), False
    for node in BackwardPass(outputs, False, False).nodes():
        if hasattr(node, "variable") and id(node.variable) not in own:
            raise Unsuited("reaches a weight other than through its own attributes")
        if (function := function_of(node)) is not None:
            found = True
            if not kernels.has_function(function):
                raise Unsuited(f"calls {function.__name__}, which is not known to be pure")
    return found


def _arrivals(outputs: list[Tensor], weights: list[Tensor]) -> list[int]:
    """Nodes run from the newest back, and a gradient arrives when the last that gives one has."""
    times: dict[int, tuple[int, int]] = {}
    for node in BackwardPass(outputs, False, False).nodes():
        for edge, (child, _) in enumerate(node.next_functions):
            if (weight := getattr(child, "variable", None)) is not None:
                time = -number_of(node), edge
                times[id(weight)] = max(time, times.get(id(weight), time))
    return sorted(range(len(weights)), key=lambda index: times.get(id(weights[index]), (0, 0)))


def _leaked(name: str, _: Any) -> Tensor:
    raise ConfigError(
        f"'{name}' was tried on a few rows, to see whether it can run in tiles, and has left a "
        "tensor of that trial in your loss. Have it return such a tensor or keep it in an "
        "attribute of its own, or leave out exact=False."
    )


def _is_same(before: Any, after: Any) -> bool:
    return before is after or (isinstance(before, int | float | str) and before == after)


def _is_flat(output: Tensor, lead: list[int]) -> bool:
    is_flat = list(output.shape[: len(lead)]) != lead
    if not output.is_contiguous() or (is_flat and output.shape[:1] != (math.prod(lead),)):
        raise Unsuited("returns something other than rows")
    return is_flat


def _confirm(
    part: Part, tensors: Sequence[Tensor], lead: list[int], verdict: Verdict, check: RowCheck
) -> None:
    picks = torch.linspace(0, part.rows - 1, math.prod(lead), dtype=torch.float64).long()
    _, run = part.bound()

    def results(picked: Tensor, shape: Sequence[int], trains: bool = False) -> tuple[Any, Path]:
        given = _sample(part, tensors, picked, shape)
        given = [
            t.clone().requires_grad_() if trains and t.is_floating_point() else t for t in given
        ]
        shapes = ((*shape, *draw.shape) for draw in verdict.draws)
        masks = [torch.ones(each, dtype=torch.bool, device=part.device) for each in shapes]
        unsaved = torch.autograd.graph.saved_tensors_hooks(id, partial(_leaked, part.name))
        with torch.set_grad_enabled(trains), unsaved:
            result, path = watched(partial(with_masks, partial(run, given), masks), allowed)
        return [output.reshape(len(picked), -1) for output in tensors_in(result)], path

    allowed = check.operators | {"mul", "mul_"}
    # Every second row, so that no row keeps its neighbours.
    halves, ones = (picks[::2], picks[1::2]), [1] * (len(lead) - 1)
    (first, path), (second, _) = (results(half, [*ones, len(half)]) for half in halves)
    verdict.paths = path, results(halves[0], [*ones, len(halves[0])], trains=True)[1]
    for whole, *pieces in zip(results(picks, lead)[0], first, second, strict=True):
        tolerance = _TOLERANCES.get(whole.itemsize, 0.0) * whole.is_floating_point()
        wide = torch.promote_types(whole.dtype, torch.float32)
        wanted, got = torch.cat([whole[::2], whole[1::2]]).to(wide), torch.cat(pieces).to(wide)
        if (wanted - got).norm() > tolerance * wanted.norm():
            raise Unsuited("gives other values for a row when it comes with other rows")
