"""Run a layer's rebuild program, a stage for each autograd node that asks.

The program comes from ``planning.rebuild``, for the calls that the layer really recorded. If
backward asks in another order than was expected, a new one is taken for what remains.

Invariant: a value loses its data only if its recipe is still there, and is overwritten only if it
has one reader left. So no program can make a rebuild wrong.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from recomp_plugin.errors import replay_differs
from recomp_plugin.planning.rebuild import Replay, rebuild_program
from recomp_plugin.tape.storage import fingerprint, view_storage
from recomp_plugin.tape.values import LayerRecord, Recipe, Value

Run = Callable[[Recipe, bool], Any]
# Under ``retain_graph`` recipes stay, and rebuilt values are listed here for the caller to clear.
Retained = list[weakref.ref[Value]] | None

_ORDER = attrgetter("order")


class _Stage(NamedTuple):
    request: Sequence[int]
    replays: Sequence[Replay]
    # What the program's numbers stand for.
    recipes: Sequence[weakref.ref[Recipe]]
    values: Sequence[weakref.ref[Value]]


def rebuild(target: Value, node: int, retained: Retained, run: Run) -> None:
    """Give ``target``, and the other dropped values that ``node`` saved, their data."""
    layer = target.layer
    stage = layer.stages.pop() if layer.stages else None
    if stage is None or not any(stage.values[number]() is target for number in stage.request):
        layer.stages = _program(layer, _requests(layer, target, node))[::-1]
        stage = layer.stages.pop() if target.data is None else None
    if stage is not None:
        _run_stage(stage, retained is None, retained, run)


def _rebuild_alone(target: Value, retained: Retained, run: Run) -> None:
    """Rebuild one value and nothing else of its layer, as the input of a ``sqrt`` layer is."""
    target.layer.stages = []
    for stage in _program(target.layer, [[target]]):
        _run_stage(stage, False, retained, run)
    if retained is None:
        target.recipe = None


def _requests(layer: LayerRecord, target: Value, node: int) -> list[list[Value]]:
    """Backward runs nodes from the highest number down. What it may never ask for comes last."""
    by_node: dict[int, list[Value]] = {node: [target]}
    unlikely = []
    for reference in reversed(layer.saves):
        if (save := reference()) is not None and (value := save.value) is not None:
            is_kept = value.pinned is not None or value.parked is not None
            if save.node > node or is_kept or value.original() is not None:
                unlikely.append(value)
            else:
                by_node.setdefault(save.node, []).append(value)
    return [*by_node.values(), unlikely]


def _program(layer: LayerRecord, requests: list[list[Value]]) -> list[_Stage]:
    """The stages that have anything to run."""
    found: set[Recipe] = set()
    wanted = [value for request in requests for value in request]
    while wanted:
        value = wanted.pop()
        recipe = value.recipe
        is_missing = value.data is None and value.layer is layer and recipe not in found
        if recipe is not None and is_missing and (value.digest is None or not _adopt(value)):
            found.add(recipe)
            wanted += [read.value for read in recipe.reads]
    recipes = sorted(found, key=_ORDER)

    numbers: dict[Value, int] = {}

    def number(values: Iterable[Value]) -> tuple[int, ...]:
        return tuple([numbers.setdefault(value, len(numbers)) for value in values])

    calls = []
    for recipe in recipes:
        reads = number([read.value for read in recipe.reads])
        calls.append((reads, number(_missing_outputs(recipe).values()), recipe.can_overwrite))
    asked = tuple(map(number, requests))
    tables = list(map(weakref.ref, recipes)), list(map(weakref.ref, numbers))
    stages = zip(asked, rebuild_program(tuple(calls), asked), strict=True)
    return [_Stage(request, replays, *tables) for request, replays in stages if replays]


def _adopt(value: Value) -> bool:
    """Use a value that outlived its layer, when its fingerprint shows it to be unchanged."""
    storage = value.original()
    if storage is None or storage.device.type == "meta" or fingerprint(storage) != value.digest:
        return False
    value.data, value.recipe = view_storage(storage, (torch.uint8, (0,), (1,), 0)), None
    return True


def _run_stage(stage: _Stage, is_final: bool, retained: Retained, run: Run) -> None:
    """In a final stage each value lets go of its recipe, and that frees the recipe's inputs."""
    for call, overwrites, frees in stage.replays:
        _replay(stage.recipes[call](), overwrites, is_final, retained, run)
        for number in () if is_final else frees:
            _free(stage.values[number]())


def _free(value: Value | None) -> None:
    if value is not None and value.recipe is not None:
        value.data = None


def _replay(
    recipe: Recipe | None, overwrites: bool, is_final: bool, retained: Retained, run: Run
) -> None:
    if recipe is None or not (outputs := _missing_outputs(recipe)):
        return  # Autograd has let go of all that needed it.
    while missing := [read.value for read in recipe.reads if read.value.data is None]:
        _rebuild_alone(missing[0], retained, run)
    if overwrites:
        # While the original lives, the data may be the original, and more readers may come.
        first = recipe.reads[0].value
        is_alone = first.readers == 1 and not (first.saved or first.is_shared)
        overwrites = is_final and is_alone and first.original() is None
    results = run(recipe, overwrites)
    for index, value in outputs.items():
        data = results[index]
        if value.digest is not None and fingerprint(data.untyped_storage()) != value.digest:
            raise replay_differs(recipe.layer.name, recipe.name)
        value.data = data
        if is_final:
            value.recipe = None
        elif retained is not None:
            retained.append(weakref.ref(value))


def _missing_outputs(recipe: Recipe) -> dict[int, Value]:
    return {i: v for i, output in recipe.outputs if (v := output()) is not None and v.data is None}


def clear_retained(retained: list[weakref.ref[Value]]) -> None:
    for reference in retained:
        if (value := reference()) is not None:
            value.layer.stages = []
            _free(value)
    retained.clear()
