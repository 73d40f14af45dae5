"""Run one layer under a program: note recipes for dropped values and hand them to autograd.

This is the reference. ``engines/csrc/recorder.h`` does the same with no Python per operator.

Invariant: a result is dropped only if its recipe will give the same bits, whatever the program
says. A program can only ask; so a layer that leaves it loses memory or time at worst.
"""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin._torch.autograd import innermost_hooks
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import LayerListener, current
from recomp_plugin._torch.modes import Mode
from recomp_plugin._torch.settings import SETTINGS, random_state, read_settings
from recomp_plugin._torch.tensors import has_own_dispatch, is_weight, tensors_in, version_of
from recomp_plugin.devices import device_for
from recomp_plugin.planning.placement import KEEP, RECOMPUTE
from recomp_plugin.planning.program import CHECKPOINTED, Action, LayerProgram
from recomp_plugin.tape.borrowed import is_worth_copying
from recomp_plugin.tape.convolutions import FELL_BACK, FailureWatch
from recomp_plugin.tape.draws import offset_now, offset_of
from recomp_plugin.tape.hooks import Hooks
from recomp_plugin.tape.operators import OPERATORS, Operator, operator
from recomp_plugin.tape.packer import Packer
from recomp_plugin.tape.placements import STORED_FORMS
from recomp_plugin.tape.storage import (
    address_of,
    covers_storage,
    geometry_of,
    is_plain,
    probe,
    storage_of,
)
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Anchor, Blank, LayerRecord, Read, Recipe, Value

_UNPACK = methodcaller("unpack")
_NO_KWARGS: dict[str, Any] = {}
SHARED_GENERATOR = "another thread draws from its generator"


class Unreplayable(Exception):
    """This call of an otherwise replayable operator is not."""


class Recorder(Packer, Mode):
    """Records one call of one layer."""

    # The operator whose kernel is running.
    _running: Operator | None = None

    def __init__(
        self, tape: Tape, layer: LayerRecord, program: LayerProgram, chained: bool = False
    ) -> None:
        super().__init__(tape, layer, chained)
        self.program = program
        self.position = 0
        # Off the program's path; and off it with operators that the program has never met.
        self.departed = False
        self.lost = False
        # Whether hooks are on only where the program drops a saved value.
        self._follows_hooks = not tape.offloads
        self._path, self._actions, self._quiet = program.path, program.actions, program.quiet
        self._work = tape.work
        self.uses_hooks = program is not CHECKPOINTED
        self._kept_off_path = tape.hazards.unrepeatable
        # The anchors of the recipe that is being made which are to be copied, and their tensors.
        self._borrowed: list[tuple[Anchor, Tensor]] = []

    def begin(self) -> None:
        if not self.tape.in_forward:
            self.tape.begin_forward()
        self.hooks = Hooks(self.pack, _UNPACK, innermost_hooks(True), is_on=False)
        self._follows_hooks &= not self.tape.borrowed.unaliased
        if self.uses_hooks:
            self.hooks.want(self.program.hooked[0] or not self._follows_hooks)
        else:
            self.hooks.close()
        current.layer = self
        self.start()

    def end(self, outer: LayerListener | None) -> None:
        """``outer`` is who was listening before ``begin``, which may have been cut short."""
        current.layer = outer
        self.stop()
        self.end_saving()
        if "hooks" in vars(self):
            self.hooks.close()
        self.tape.casts.forget()
        self.tape.forget_dead_values()

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer = current.layer
        try:
            self.begin()
            result = forward(*args, **kwargs)
            self.end(outer)
        except BaseException:  # An interrupt may have cut the ending itself short.
            self.end(outer)
            raise
        if self._path and self.position != len(self._path):
            self.departed = True
        if self.program.offers_output:
            self._hand_on(result)
        return result

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # The subclass runs first; its plain operators come back here.
        self._work.operators += 1
        op = OPERATORS.get(id(func)) or operator(func)
        if op.only_views:
            return op.call(*args, **kwargs) if kwargs else op.call(*args)
        if op.foreign:
            op = self.tape.hazards.kernels.facts(op)
        outer = self._running
        try:
            self._running = op
            if self.stream is not None and not self._on_stream():
                self.tape.note_side_stream((args, kwargs))
                self.tape.note_side_stream(result := self._attend(op, args, kwargs or _NO_KWARGS))
            elif self._quiet[self.position] is not op or op.writes or self.function_depth:
                result = self._attend(op, args, kwargs or _NO_KWARGS)
            else:
                self.position += 1
                result = op.call(*args, **kwargs) if kwargs else op.call(*args)
            if not (op.reshapes or (op.writes and not (op.batch_norm or op.foreign))):
                self.tape.borrowed.own.update(map(address_of, tensors_in(result)))
            return result
        finally:
            self._running = outer

    def is_on_path(self, op: Operator) -> bool:
        """Paths leave out foreign code, whose insides the two engines see differently."""
        return not (op.foreign or self.function_depth)

    def _attend(self, op: Operator, args: Any, kwargs: Any) -> Any:
        self.end_saving()
        if op.reshapes:
            self.tape.before_reshape(args[0])
        elif self.is_on_path(op) and (action := self._advance(op)) and not op.pin:
            return self._record(op, action, args, kwargs)
        elif op.writes:
            self._before_operator_writes(op, args, kwargs)
        return op.call(*args, **kwargs)

    def is_in_known_kernel(self) -> bool:
        return self._running is not None and not self._running.foreign

    def _advance(self, op: Operator) -> Action | None:
        position, hooked = self.position, self.program.hooked
        if position >= len(self._path) or self._path[position] is not op:
            action = self._find_way_back(op)
            return None if op.identity in self._kept_off_path else action
        self.position = position + 1
        if hooked[position] != hooked[position + 1] and self._follows_hooks:
            self.hooks.want(hooked[position + 1])
        is_doubtful = self.departed and op.identity in self._kept_off_path
        return None if is_doubtful else self._actions[position]

    def _find_way_back(self, op: Operator) -> Action | None:
        if not self._path:
            return self.program.default
        self.departed = True
        self._hook_everything()
        position = self.program.rejoin(op, self.position)
        if position is None:
            self.lost = True
            return self.program.default
        self.position = position + 1
        return self._actions[position]

    def _hook_everything(self) -> None:
        self._follows_hooks = False
        self.hooks.want(True)

    def set_function_depth(self, depth: int) -> None:
        self._hook_everything()
        self.function_depth, self.layer.has_functions = depth, True

    def _before_operator_writes(self, op: Operator, args: Any, kwargs: Any) -> None:
        if op.counts_early:
            for storage, count in Counter(map(storage_of, op.declared(args, kwargs))).items():
                if storage is not None:
                    self.tape.protect_anchors(storage, count)
        self.note_writes(op.written(args, kwargs))

    def _record(self, op: Operator, action: Action, args: Any, kwargs: Any) -> Any:
        start, recipe = time.perf_counter(), None
        if action.placement is RECOMPUTE:
            try:  # noqa: SIM105 (suppress costs a microsecond)
                recipe = self._recipe(op, args, kwargs, action.copies)
            except Unreplayable:
                pass
        if op.writes:
            self._before_operator_writes(op, args, kwargs)
        called = time.perf_counter()
        result = op.call(*args, **kwargs)
        start += time.perf_counter() - called
        if op.casts and (recipe is not None or action.placement is KEEP):
            self._finish_cast(recipe, op, args, kwargs, result)
        elif recipe is not None:
            self._finish_recipe(recipe, op, args, result)
        elif action.placement in STORED_FORMS and self._on_stream():
            self._store(op, action, tensors_in(result)[-1])
        self._borrowed.clear()
        self._work.recording_seconds += time.perf_counter() - start
        return result

    def _finish_cast(
        self, recipe: Recipe | None, op: Operator, args: Any, kwargs: Any, result: Tensor
    ) -> None:
        """With no ``recipe``, the result is kept, for later casts to share."""
        source, casts = args[0], self.tape.casts
        is_comparable = self.can_be_shared(op, args, kwargs, result)
        if recipe and is_comparable and (shared := casts.recipe_for(self.layer, source, result)):
            self._drop(shared, 0, result)
            if (value := self.tape.dropped(result.untyped_storage())) is not None:
                value.is_shared = True
            return
        if recipe is not None:
            self._finish_recipe(recipe, op, args, result)
        if is_comparable:
            held = self._input(result)
            casts.note(source, result, held.value if isinstance(held, Read) else held)

    def can_be_shared(self, op: Operator, args: Any, kwargs: Any, result: Tensor) -> bool:
        """Whether the result of a cast is known from its source's storage and version."""
        source = args[0]
        return (
            all(is_plain(tensor) and not tensor.is_inference() for tensor in (source, result))
            and not self.why_pinned(op, args, kwargs)
            and source.untyped_storage().resizable()
            and not self.tape.is_exposed(source.untyped_storage())
        )

    def _finish_recipe(self, recipe: Recipe, op: Operator, args: Any, result: Any) -> None:
        if recipe.failures is not None and not recipe.failures.saw_none():
            return
        if recipe.random and recipe.draw_end not in (None, offset_now(recipe.random[0])):
            self.tape.hazards.shares_generator = True
            return
        if borrowed := [pair for pair in self._borrowed if pair[0].version is not None]:
            if not is_worth_copying([tensor for _, tensor in borrowed], result):
                return
            for anchor, tensor in borrowed:
                anchor.tensor, anchor.version = self.tape.borrowed.copy_of(tensor), None
        for index, output in enumerate(result if isinstance(result, tuple | list) else (result,)):
            if isinstance(output, Tensor):
                self._drop(recipe, index, output)
                recipe.settings = recipe.settings or SETTINGS[output.is_cpu, op.heavy]
        recipe.wanted_settings = read_settings(recipe.settings)
        if recipe.random and is_plain(first := tensors_in(result)[0]):
            recipe.probed = probe(first, first.untyped_storage())
        if recipe.reads and recipe.args[0] is recipe.reads[0]:
            twin_fits = op.twin is not None and can_overwrite(args[0], result)
            recipe.can_overwrite = op.in_place or twin_fits

    def _drop(self, recipe: Recipe, index: int, output: Tensor) -> None:
        try:
            storage = output.untyped_storage()
        except NotImplementedError:  # A factory was asked for a sparse tensor.
            return
        if self.tape.exposed and self.tape.is_exposed(storage):
            return
        value = self.tape.values[id(storage)] = Value(recipe, storage)
        recipe.outputs.append((index, weakref.ref(value)))

    def _store(self, op: Operator, action: Action, tensor: Tensor) -> None:
        form = STORED_FORMS[action.placement]
        if is_plain(tensor) and form.offer(op, tensor):
            self._drop(
                Recipe(self.layer, None, form.restore, [*form.store(tensor)], {}, []), 0, tensor
            )

    def _recipe(self, op: Operator, args: Any, kwargs: Any, copies: int) -> Recipe:
        if (op.conditional or self.stream is not None) and self.why_pinned(op, args, kwargs):
            raise Unreplayable
        given, self._borrowed = list(args), []
        if op.batch_norm and args[5]:
            # The statistics must advance once, and are not read.
            needed = args[1] is None or op.needs_statistics
            given[3:5] = [
                Blank(geometry_of(t), t.device) if needed and t is not None else None
                for t in args[3:5]
            ]
        if op.in_place:
            if not is_plain(args[0]):
                raise Unreplayable
            if op.fills and covers_storage(args[0]):
                given[0] = Blank(geometry_of(args[0]), args[0].device)
            elif self._dropped_here(args[0], args[0].untyped_storage()) is None:
                raise Unreplayable  # The target would have to be copied, which frees nothing.
        inputs: list[Any] = []
        given = self._capture(given, inputs)
        if kwargs:
            kwargs = dict(zip(kwargs, self._capture(kwargs.values(), inputs), strict=True))
        for index, item in enumerate(inputs if copies else ()):
            if copies >> index & 1 and type(item) is Anchor:
                item.snapshot()
        trains = op.recurs or (op.convolves and any(t.requires_grad for t in tensors_in(args)))
        call = op.call_for_training if trains and torch.is_grad_enabled() else op.replay
        recipe = Recipe(self.layer, op, call, given, kwargs, [i for i in inputs if type(i) is Read])
        if op.random and op.draws(args):
            generator = generator_for(args, kwargs)
            assert generator is not None
            length = self.draw_length(generator, op, args, kwargs)
            recipe.random = random_state(generator)
            recipe.draw_end = None if length is None else offset_of(recipe.random) + length
        if op.convolves and args[0].is_cuda:
            recipe.failures = FailureWatch(device_for(args[0].device), args[6])
        return recipe

    def draw_length(self, generator: Any, op: Operator, args: Any, kwargs: Any) -> int | None:
        if offset_now(generator) is None or op.is_pure:
            return None
        return self.tape.hazards.draw_lengths.of(generator, op, args, kwargs)

    def why_pinned(self, op: Operator, args: Any, kwargs: Any) -> str:
        """Reasons against replaying that depend on the call, its tensors aside."""
        if not self._on_stream():
            return "runs on a side stream"
        if op.transfers:
            devices = {t.device for t in tensors_in(args)} | {
                kwargs.get("device") or args[0].device
            }
            if len(devices) > 1:
                return "copies between devices"
        if op.ordered_on_cpu and not (args[0].is_cpu or _is_deterministic()):
            return "on a GPU it repeats only under deterministic algorithms"
        if op.convolves and args[0].is_cuda and not self.tape.hazards.convolutions.agree(op, args):
            return FELL_BACK
        if op.random and op.draws(args):
            if generator_for(args, kwargs) is None:
                return "its generator cannot be rewound"
            if self.tape.hazards.shares_generator:
                return SHARED_GENERATOR
        return ""

    def _capture(self, items: Any, inputs: list[Any]) -> list[Any]:
        captured = []
        for item in items:
            if isinstance(item, Tensor):
                tensor, item = item, self._input(item)
                inputs.append(item)
                if type(item) is Anchor and self.tape.borrowed.includes(tensor):
                    self._borrowed.append((item, tensor))
            elif type(item) is list:
                item = self._capture(item, inputs)
            captured.append(item)
        return captured

    def _input(self, tensor: Tensor) -> Read | Anchor:
        if not is_plain(tensor) or tensor.is_inference():
            raise Unreplayable
        tape, storage = self.tape, tensor.untyped_storage()
        value = self._dropped_here(tensor, storage)
        if value is not None:
            return Read(value, geometry_of(tensor))
        anchor = Anchor(tensor, storage)
        if (tape.exposed or not storage.resizable()) and self.can_change_unseen(tensor, storage):
            anchor.snapshot()
        elif not (tape.regathers_weights and is_weight(tensor)):
            tape.anchors.setdefault(id(storage), []).append(weakref.ref(anchor))
            if tape.offloads:
                tape.note_held(storage, anchor)
        return anchor

    def can_change_unseen(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether code outside torch holds this memory; sharing with NumPy makes it fixed-size."""
        is_shared = not (storage.resizable() or address_of(tensor) in self.tape.borrowed.lone)
        return not is_weight(tensor) and (is_shared or self.tape.is_exposed(storage))

    def _hand_on(self, result: Any) -> None:
        for tensor in tensors_in(result):
            storage = None if tensor.is_inference() else storage_of(tensor)
            value = None if storage is None else self.tape.dropped(storage)
            if value is not None and storage is not None and value.layer is self.layer:
                value.handed_on = version_of(tensor), probe(tensor, storage)


def _is_deterministic() -> bool:
    is_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not is_lenient


def can_overwrite(first: Any, result: Tensor) -> bool:
    return (
        isinstance(first, Tensor)
        and first.device == result.device
        and geometry_of(first) == geometry_of(result)
        and first.untyped_storage().nbytes() == result.untyped_storage().nbytes()
    )


def generator_for(args: Any, kwargs: Any) -> torch.Generator | None:
    for item in (kwargs.get("generator"), *args):
        if isinstance(item, torch.Generator):
            return item
    first = next(iter(tensors_in(args)), None)
    device = kwargs.get("device") or (torch.device("cpu") if first is None else first.device)
    return device_for(device).generator()
