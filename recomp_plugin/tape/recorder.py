"""Run one layer under a program: note recipes for dropped values and hand them to autograd.

This is the hot path. A program only says which operators to note; exactness never depends on it,
so a layer that leaves its program loses memory or time at worst.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from recomp_plugin.planning.program import NARROW, REPLAY, SNAPSHOT_SHIFT, Program
from recomp_plugin.tape import ambient, foreign, narrow
from recomp_plugin.tape.functions import Listener, current
from recomp_plugin.tape.hooks import Hooks
from recomp_plugin.tape.internals import C, never_compile
from recomp_plugin.tape.operators import OPERATORS, Operator, is_weight, operator, tensors_in
from recomp_plugin.tape.packer import Packer
from recomp_plugin.tape.storage import (
    covers_storage,
    geometry_of,
    has_own_dispatch,
    is_plain,
    probe,
    storage_of,
)
from recomp_plugin.tape.tape import Tape
from recomp_plugin.tape.values import Anchor, Blank, Read, Recipe, Value

_NO_KWARGS: dict[str, Any] = {}
linear: Callable[..., Tensor] = C._nn.linear


class Unreplayable(Exception):
    """This call of an otherwise replayable operator is not."""


class Recorder(Packer):
    """Records one call of one layer."""

    def __init__(self, tape: Tape, name: str, program: Program, chained: bool = False) -> None:
        super().__init__(tape, name, chained)
        self.program = program
        self.position = 0
        # Off the program's path; and off it with operators that the program has never met.
        self.departed = False
        self.lost = False
        self._path, self._actions, self._quiet = program.path, program.actions, program.quiet

    def begin(self) -> Listener | None:
        """Start recording, and return what ``end`` needs."""
        outer, current.listener = current.listener, self
        foreign.guard(self.tape)
        self.tape.watch(True)
        self.hooks = Hooks(self.pack, self.program.hooked[0] or not self._follows_hooks)
        self.start()
        return outer

    def end(self, outer: Listener | None) -> None:
        self.end_saving()
        self.stop()
        self.hooks.close()
        current.listener = outer
        self.tape.forget_dead_values()

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer = self.begin()
        try:
            result = forward(*args, **kwargs)
        finally:
            self.end(outer)
        if self._path and self.position != len(self._path):
            self.departed = True
        if self.program.seals:
            self._seal(result)
        return result

    @never_compile
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # The subclass runs first; its plain operators come back here.
        op = OPERATORS.get(id(func)) or operator(func)
        if not op.only_views:
            if self._quiet[self.position] is not op or op.writes:
                return self._attend(op, args, kwargs or _NO_KWARGS)
            self.position += 1
        return op.call(*args, **kwargs) if kwargs else op.call(*args)

    def _attend(self, op: Operator, args: Any, kwargs: Any) -> Any:
        self.end_saving()
        if op.reshapes:
            self.tape.before_reshape(args[0])
            return op.call(*args, **kwargs)
        position = self.position
        if position < len(self._path) and self._path[position] is op:
            self.position = position + 1
            action = self._actions[position]
            self._switch_hooks(position)
        else:
            action = self._find_way_back(op)
        if action and not op.pin and not self.function_depth:
            return self._record(op, action, args, kwargs)
        if op.writes:
            self._before_operator_writes(op, args, kwargs)
        return op.call(*args, **kwargs)

    def _switch_hooks(self, position: int) -> None:
        hooked = self.program.hooked
        if hooked[position] != hooked[position + 1] and self._follows_hooks:
            self.hooks.want(hooked[position + 1])

    def run_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A matmul that is kept needs no watching, and comes with three views that each cost."""
        position = self.position
        op: Any = self._path[position] if position < len(self._path) else None
        if (
            op is None
            or self._saving is not None
            or self._actions[position]
            or op.base != ("mm" if bias is None else "addmm")
            or type(input) is not Tensor
            or type(weight) is not Parameter
            or C._has_torch_function_unary(bias)
            or C._len_torch_dispatch_stack() != 1
            or C._get_dispatch_stack_at(0) is not self
        ):
            return linear(input, weight, bias)
        C._pop_torch_dispatch_stack(None)
        try:
            return linear(input, weight, bias)
        finally:
            C._push_on_torch_dispatch_stack(self)
            self.position = position + 1
            self._switch_hooks(position)

    def hold_while_saving(self, stack: ExitStack, count: int) -> None:
        super().hold_while_saving(stack, count)
        self._quiet = [None] * len(self._quiet)

    def _find_way_back(self, op: Operator) -> int:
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

    def _before_operator_writes(self, op: Operator, args: Any, kwargs: Any) -> None:
        if op.counts_early:
            for storage, count in Counter(map(storage_of, op.declared(args, kwargs))).items():
                if storage is not None:
                    self.tape.protect_anchors(storage, count)
        self.note_writes(op.written(args, kwargs))

    def _record(self, op: Operator, action: int, args: Any, kwargs: Any) -> Any:
        recipe = None
        if action & REPLAY:
            try:  # noqa: SIM105 (suppress costs a microsecond)
                recipe = self._recipe(op, args, kwargs, action >> SNAPSHOT_SHIFT)
            except Unreplayable:
                pass
        if op.writes:
            self._before_operator_writes(op, args, kwargs)
        result = op.call(*args, **kwargs)
        if recipe is not None:
            if isinstance(result, Tensor):
                self._drop(recipe, 0, result)
                if op.twin is not None:
                    first = recipe.args[0]
                    recipe.reusable = type(first) is Read and can_overwrite(args[0], result)
            else:
                for index, output in enumerate(result if isinstance(result, tuple | list) else ()):
                    if isinstance(output, Tensor):
                        self._drop(recipe, index, output)
        elif action & NARROW and op.draws_mask and self._on_stream():
            self._narrow(op, result if isinstance(result, Tensor) else result[1])
        return result

    def _drop(self, recipe: Recipe, index: int, output: Tensor) -> None:
        try:
            storage = output.untyped_storage()
        except NotImplementedError:  # A factory was asked for a sparse tensor.
            return
        if self.tape.exposed and self.tape.is_exposed(storage):
            return
        value = self.tape.values[id(storage)] = Value(recipe, storage)
        recipe.outputs.append((index, weakref.ref(value)))

    def _narrow(self, op: Operator, mask: Tensor) -> None:
        if is_plain(mask) and mask.numel() and covers_storage(mask):
            args = [Anchor(narrow.pack(mask), None), mask.numel(), mask.dtype]
            recipe = Recipe(self.site, operator(torch.ops.aten._to_copy.default), args, {}, [])
            recipe.call = narrow.unpack
            self._drop(recipe, 0, mask)

    def _recipe(self, op: Operator, args: Any, kwargs: Any, snapshots: int) -> Recipe:
        if (op.conditional or self._stream is not None) and self.why_pinned(op, args, kwargs):
            raise Unreplayable
        given = list(args)
        if op.batch_norm and args[5]:
            # The statistics must advance once, and are not read. Without a weight, their dtype
            # still sets the kernel's precision.
            needed = args[1] is None or op.base == "_native_batch_norm_legit"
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
        for index, item in enumerate(inputs if snapshots else ()):
            if snapshots >> index & 1 and type(item) is Anchor:
                item.snapshot()
        recipe = Recipe(self.site, op, given, kwargs, [i for i in inputs if type(i) is Read])
        trains = op.recurs or (op.convolves and any(t.requires_grad for t in tensors_in(args)))
        if trains and torch.is_grad_enabled():
            recipe.call = op.call_for_training
        if op.random and op.draws(args):
            generator = generator_for(args, kwargs)
            assert generator is not None
            recipe.random = generator, generator.get_state()
        return recipe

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
        if op.random and op.draws(args) and generator_for(args, kwargs) is None:
            return "its generator cannot be rewound"
        return ""

    def _capture(self, items: Any, inputs: list[Any]) -> list[Any]:
        captured = []
        for item in items:
            if isinstance(item, Tensor):
                item = self._input(item)
                inputs.append(item)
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
        elif not (tape.sharded and is_weight(tensor)):
            tape.anchors.setdefault(id(storage), []).append(weakref.ref(anchor))
        return anchor

    def can_change_unseen(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether code outside torch holds this memory; sharing with NumPy makes it fixed-size."""
        return not is_weight(tensor) and (not storage.resizable() or self.tape.is_exposed(storage))

    def _seal(self, result: Any) -> None:
        for tensor in tensors_in(result):
            storage = None if tensor.is_inference() else storage_of(tensor)
            value = None if storage is None else self.tape.dropped(storage)
            if value is not None and storage is not None and value.site is self.site:
                value.seal = tensor._version, probe(tensor, storage)


def can_overwrite(first: Any, result: Tensor) -> bool:
    return (
        isinstance(first, Tensor)
        and geometry_of(first) == geometry_of(result)
        and first.untyped_storage().nbytes() == result.untyped_storage().nbytes()
    )


def generator_for(args: Any, kwargs: Any) -> torch.Generator | None:
    for item in (kwargs.get("generator"), *args):
        if isinstance(item, torch.Generator):
            return item
    first = next(tensors_in(args), None)
    device = kwargs.get("device") or (torch.device("cpu") if first is None else first.device)
    return ambient.default_generator(device)
