"""Run one layer under a program: note recipes for dropped values and hand them to autograd.

This is the hot path. A program only says which operators to note; exactness never depends on it,
so a layer that leaves its program loses memory or time at worst.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from recomp_plugin.planning.program import NARROW, REPLAY, SNAPSHOT_SHIFT, Program
from recomp_plugin.tape import ambient, foreign, narrow
from recomp_plugin.tape.hooks import UNPACK, Hooks
from recomp_plugin.tape.internals import C, Mode, never_compile, unrecorded
from recomp_plugin.tape.operators import OPERATORS, Operator, is_weight, operator, tensors_in
from recomp_plugin.tape.rebinding import is_own_output, next_sequence_nr
from recomp_plugin.tape.storage import (
    ORDINARY,
    covers_storage,
    geometry_of,
    has_own_dispatch,
    is_plain,
    probe,
    storage_of,
    view_storage,
)
from recomp_plugin.tape.tape import Dropped, Kept, Tape, Wrapped
from recomp_plugin.tape.values import Anchor, Blank, Read, Recipe, Site, Value

_NO_KWARGS: dict[str, Any] = {}
linear: Callable[..., Tensor] = C._nn.linear


class Unreplayable(Exception):
    """This call of an otherwise replayable operator is not."""


class Recorder(Mode):
    """Records one call of one layer."""

    def __init__(self, tape: Tape, name: str, program: Program, chained: bool = False) -> None:
        """``chained`` lets recipes reach back into the previous layer, for ``sqrt``."""
        self.tape = tape
        self.site = Site(name)
        self.program = program
        self.chained = chained
        self.position = 0
        # Off the program's path; and off it with operators that the program has never met.
        self.departed = False
        self.lost = False
        self.function_depth = 0
        self._path, self._actions, self._quiet = program.path, program.actions, program.quiet
        # Whether hooks are on only where the program drops a saved value.
        self._follows_hooks = True
        self._stream = ambient.current_stream() if torch.cuda.is_initialized() else None

    def begin(self) -> foreign.Listener | None:
        """Start recording, and return what ``end`` needs."""
        outer, foreign.current.listener = foreign.current.listener, self
        foreign.guard(self.tape)
        self.tape.watch(True)
        self.hooks = Hooks(self.pack, self.program.hooked[0] or not self._follows_hooks)
        self.start()
        return outer

    def end(self, outer: foreign.Listener | None) -> None:
        self.stop()
        self.hooks.close()
        foreign.current.listener = outer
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

    def note_writes(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None:
                self.tape.before_write(storage)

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

    def _on_stream(self) -> bool:
        """Work on a side stream is left alone: a rebuild would not be ordered with it."""
        return self._stream is None or self._stream == ambient.current_stream()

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

    def _dropped_here(self, tensor: Tensor, storage: UntypedStorage) -> Value | None:
        value = self.tape.values.get(id(storage))
        if value is None or value.original() is not storage:
            return None
        if value.site is self.site:
            return value
        if self.chained and value.seal and value.seal == (tensor._version, probe(tensor, storage)):
            value.boundary = True
            return value
        # This layer keeps it, so the layer that made it has no need to rebuild it.
        value.pinned = storage
        return None

    def _seal(self, result: Any) -> None:
        for tensor in tensors_in(result):
            storage = None if tensor.is_inference() else storage_of(tensor)
            value = None if storage is None else self.tape.dropped(storage)
            if value is not None and storage is not None and value.site is self.site:
                value.seal = tensor._version, probe(tensor, storage)

    @never_compile
    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) not in ORDINARY:
            return self._pack_subclass(tensor)
        try:
            value = self._dropped_here(tensor, tensor.untyped_storage())
        except RuntimeError:  # It has no storage.
            value = None
        if value is not None and not (is_plain(tensor) and self._on_stream()):
            value = None
        if value is not None and not self.function_depth:
            with C._DisableTorchDispatch():
                return Dropped(tensor, tensor.detach(), value, self.tape)
        # Holding an operator's own output would tie a cycle through its node.
        node = tensor.grad_fn
        if node is not None and (self.function_depth or is_own_output(node, next_sequence_nr())):
            with C._DisableTorchDispatch():
                tensor = tensor.detach()
        return Kept(tensor, self.site, self.tape if self.function_depth else None)

    def _pack_subclass(self, tensor: Tensor) -> Any:
        if type(tensor).__name__ == "DTensor":
            return Wrapped(tensor, self.pack)
        if tensor.grad_fn is not None:
            with unrecorded(), C.DisableTorchFunctionSubclass():
                tensor = tensor.detach()
        return Kept(tensor, self.site, self.tape if self.function_depth else None)

    def pause_hooks(self, paused: bool) -> None:
        self.hooks.pause(paused)

    def _hook_everything(self) -> None:
        self._follows_hooks = False
        self.hooks.want(True)

    def run_function(self, function: Any, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A custom function may write all that it is given, and nothing it makes is replayed."""
        tensors = list(tensors_in((args, kwargs)))
        self.note_hidden_writes([t for t in tensors if not is_weight(t)])
        self._hook_everything()
        self.function_depth += 1
        try:
            if function.__module__.startswith("torch.") or not any(map(_has_identity, tensors)):
                return apply(*args, **kwargs)
            return self._apply_keeping_identities(function, apply, args, kwargs)
        finally:
            self.function_depth -= 1

    def _apply_keeping_identities(
        self, function: Any, apply: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Through any hook, backward would get a parameter without its attributes or ``grad``."""
        if not self.hooks.are_innermost:
            return apply(*args, **kwargs)
        self.pause_hooks(True)
        try:
            result = apply(*args, **kwargs)
        finally:
            self.pause_hooks(False)
        nodes: set[Any] = {tensor.grad_fn for tensor in tensors_in(result)}
        for node in nodes:
            if node is not None and isinstance(node, function._backward_cls):
                for saved in node._raw_saved_tensors:
                    if saved.data is not None and not _has_identity(saved.data):
                        saved.register_hooks(self.pack, UNPACK)
        return result

    @never_compile
    def expose(self, memory: Tensor | UntypedStorage) -> None:
        if isinstance(memory, UntypedStorage):
            with unrecorded():
                memory = view_storage(memory, (torch.uint8, (0,), (1,), 0))
        storage = None if is_weight(memory) else storage_of(memory)
        if storage is not None:
            self.note_hidden_writes([memory])
            if not self.function_depth:
                self.tape.exposed[id(storage)] = weakref.ref(storage)

    @never_compile
    def note_hidden_writes(self, tensors: list[Tensor]) -> None:
        with unrecorded(), torch.no_grad():
            self.note_writes(tensors)


def _has_identity(tensor: Tensor) -> bool:
    if has_own_dispatch(type(tensor)):
        return False
    return isinstance(tensor, Parameter) or (type(tensor) is Tensor and bool(vars(tensor)))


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
