"""Have the compiler save what the plan asks for, in the graphs that hold a model's layers.

Dynamo and the backend run as ever. Only the list of saved tensors is replaced, and a guard ties the
result to that choice, so dynamo keeps one graph for each choice and picks among them itself.
Invariant: no graph break is added, and none of the model's Python runs twice.
"""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from types import CodeType
from typing import Any, Protocol

from torch import fx
from torch.utils.checkpoint import checkpoint

from recomp_plugin._torch import compiler, partitioner, patches
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modules import COMPILED_CHILD
from recomp_plugin.compiled.joint import Joint
from recomp_plugin.compiled.menu import Menu, menus
from recomp_plugin.compiled.variants import Family, Part, Variant
from recomp_plugin.config import Options
from recomp_plugin.devices import Device
from recomp_plugin.parallel.notices import Notices

# The FLOPs of a matmul that take as long as moving a byte: on an H100, and on a few cores.
FLOPS_PER_BYTE = {True: 250, False: 16}
# With no budget, a first step is compiled as the policy asks if that keeps under this share of the
# free memory. That spares it a second compile.
_AMPLE = 0.5
# To the cut, a size that depends on the data.
_UNKNOWN_SIZE = 4096
# A layer that only hands on views of its input makes no more autograd nodes than this.
_FEW_NODES = 3
_NO_HOOK = (
    "This version of torch, or this backend of torch.compile, does not let the plugin choose what "
    "compiled layers save. {} Compile with the default backend, or leave the layers uncompiled."
)
_MARKS = map("model {}".format, itertools.count())
_BY_MARK: weakref.WeakValueDictionary[str, Compiler] = weakref.WeakValueDictionary()


class Runner(Protocol):
    """See ``step/session.py``."""

    def next_share(self, site: str) -> float | None: ...

    def run_graph(self, variant: Variant, args: Any) -> Any: ...


class Compiler:
    def __init__(
        self,
        runner: Runner,
        options: Options,
        notices: Notices,
        device: Callable[[], Device],
        layers: Sequence[str],
    ) -> None:
        self.runner, self._options, self._notices = weakref.ref(runner), options, notices
        self._device, self._layers = device, layers
        # Code that dynamo traces can only name this object through a constant.
        self.mark = next(_MARKS)
        _BY_MARK[self.mark] = self
        # The layer that is running under the compiler, if that was entered at the layer.
        self.layer: str | None = None
        # Whether any graph has taken layers in from outside them, and whether several at once.
        self.has_inlined = self.has_several = self.is_in_use = False
        self.graphs = 0
        self._parts: dict[int, Part] = {}
        self._families: dict[tuple[int, ...], Family] = {}
        self._frames: dict[type, Callable[..., Any]] = {}
        # The classes of layer that dynamo no longer compiles.
        self._given_up: set[type] = set()
        self.remove = weakref.finalize(self, _remove, self.mark)

    def listen(self) -> None:
        self.is_in_use = True
        try:
            patches.BACKEND_CALL.hold(self.mark)
        except AttributeError:
            self._notices.warn("no hook", _NO_HOOK.format("They run uncompiled."))

    def enter(self, wrapper: Any, callback: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Let dynamo, which was stopped at ``wrapper``, go on with the module's own forward."""
        kind, before = type(wrapper.module), (current.compiler, self.layer)
        if kind not in self._frames:
            self._frames[kind] = compiler.with_own_code(_frame, f"{kind.__name__}_forward")
            self.listen()
        try:
            current.compiler = self
            self.layer = self.layer or (wrapper.name if wrapper.is_layer else None)
            compiler.set_callback(callback)
            return self._frames[kind](wrapper.original, args, kwargs)
        finally:
            compiler.set_callback(None)
            current.compiler, self.layer = before

    def compile(
        self,
        graph: fx.GraphModule,
        inputs: Any,
        backend: Callable[[], Any],
        layers: int,
        code: CodeType,
    ) -> Any:
        runner = self.runner()
        if runner is None or not self._options.rules.recomputes:
            return backend()
        name = code.co_name.removeprefix("torch_dynamo_resume_in_")
        site = f", {name}:{code.co_firstlineno}" * (code.co_filename != __file__)
        share, symbols = runner.next_share(site), partitioner.symbols_of(graph)
        given = partitioner.Inputs(graph, inputs)
        job = _Job(self, share, given, self.layer is not None, layers > 1 and bool(symbols))
        function = self._run_backend(job, graph, inputs, backend)
        if not job.family.parts and not partitioner.needs_backward(graph):
            return function
        if not job.family.parts:
            held = "A budget is held coarsely: a layer that is compiled alone is recomputed whole."
            if (job.is_one_layer or layers == 1) and not given.are_written:
                function = partial(checkpoint, function, use_reentrant=False)
            self._notices.warn("no hook", _NO_HOOK.format(held))
        family = self._families.setdefault(job.family.key, job.family)
        picks = family.picks(share)
        if picks not in family.compiled and (family.compiled or len(self._families) == 1):
            partitioner.allow_another_graph()
        family.compiled.add(picks)
        self.graphs += 1
        self.has_inlined |= layers > 0 and self.layer is None
        self.has_several |= layers > 1 and self.layer is None
        if self._options.offloads or not self._options.exact:
            self.name_the_better_way()
        picks_of, mark = cache(family.picks), self.mark
        partitioner.guard_on(lambda: _is_wanted(mark, site, picks_of, picks))
        return partial(_run, mark, Variant(family, site, picks, function, symbols))

    def _run_backend(
        self, job: _Job, graph: fx.GraphModule, inputs: Any, backend: Callable[[], Any]
    ) -> Any:
        with suppress(AttributeError):
            patches.PARTITIONER.hold(job)
        try:
            current.partition = job
            with partitioner.always_asked():
                return partitioner.with_partitioner(backend(), graph, inputs)
        finally:
            current.partition = None
            patches.PARTITIONER.release(job)

    def part_for(self, joint: Joint, saved: Sequence[fx.Node]) -> Part:
        """Later variants take the first one's menus, whatever lengths they are compiled at."""
        if joint.key not in self._parts:
            device, options, own = self._device(), self._options, joint.choice_of(saved)
            rate, sizes = FLOPS_PER_BYTE[device.is_asynchronous], joint.shapes.at({}, _UNKNOWN_SIZE)
            found = menus(joint.flow, sizes, own, joint.checkpointed, options, rate)
            if joint.shapes.needs_data:  # No variant's memory can be foretold, so there is one.
                picks = [-1 if options.has_budget else menu.preferred for menu in found]
                only = (m.entries[at]._replace(bytes=0) for m, at in zip(found, picks, strict=True))
                found = [Menu([entry], 0) for entry in only]
            room = 0 if options.has_budget else _AMPLE * device.memory().free / len(self._layers)
            first = tuple(
                preferred if entries[preferred].bytes < room else len(entries) - 1
                for entries, preferred in found
            )
            self._parts[joint.key] = Part(joint.key, joint.flow, joint.shapes, own, found, first)
        return self._parts[joint.key]

    def name_the_better_way(self) -> None:
        if self.has_several:
            path = re.sub(r"\.(\d+)", r"[\1]", f"model.{self._layers[0]}".rpartition(".")[0])
            path = path.replace(f".{COMPILED_CHILD}", "")
            self._notices.warn(
                "compiled whole",
                "The model is compiled as a whole, so offload and tiles cannot reach its layers, "
                "and a loss within the graph keeps its logits. To get those savings, compile with "
                f"`for layer in {path}: layer.compile()` instead.",
            )

    def steps_aside(self, wrapper: Any, has_tiles: bool) -> bool:
        """Whether a module that was compiled is to run as eager code, and be recorded."""
        if has_tiles:
            self._notices.warn(
                "uncompiled tiles",
                "The step only fits in tiles (exact=False), so its layers run uncompiled. Raise "
                "the budget, or add offload, to have them compiled.",
            )
        elif type(wrapper.module) not in self._given_up:
            return False
        compiler.count_as_compiled()
        return True

    def note_no_graph(self, wrapper: Any, nodes: int) -> None:
        """A compiled layer has made so many autograd nodes, and run no graph of ours."""
        kind = type(wrapper.module)
        if nodes > _FEW_NODES and self._options.rules.recomputes:
            self._given_up.add(kind)
            self._notices.warn(
                "given up",
                f"torch.compile has left '{wrapper.name}' uncompiled, as it does after too many "
                f"recompiles. So that the plugin can reach them, all layers of {kind.__name__} "
                "now run uncompiled. TORCH_LOGS=recompiles shows the cause, such as use_cache.",
            )


class _Job:
    """Answers the partitioner while one variant is compiled."""

    def __init__(
        self,
        owner: Compiler,
        share: float | None,
        given: partitioner.Inputs,
        is_one_layer: bool,
        is_coarse: bool,
    ) -> None:
        self._owner, self._share, self._given = owner, share, given
        self.is_one_layer = is_one_layer
        self.family = Family([], is_coarse)

    def choose(
        self, module: fx.GraphModule, saved: list[fx.Node], sizes: list[fx.Node], outputs: int
    ) -> bool:
        changing = self._given.changing(module.graph, saved)
        joint, family = Joint(module, outputs, changing, self.is_one_layer), self.family
        part = self._owner.part_for(joint, [*saved, *sizes])
        family.parts.append(part)
        choice = part.choice(family.by_part(family.picks(self._share))[-1])
        if choice == part.own:
            return False
        saved[:], needed = joint.saved_by(choice, set(saved))
        sizes += [node for node in needed if node not in sizes]
        return joint.tag_draws(choice)


@compiler.constant_while_tracing
def begin_layer(mark: str) -> bool:
    """Dynamo calls this as it comes to a layer within a larger graph."""
    owner = _BY_MARK.get(mark)
    if owner is None or not partitioner.begin_layer(owner):
        return False
    owner.listen()
    return True


def _frame(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What dynamo compiles in place of ``forward``."""
    return forward(*args, **kwargs)


def _runner_of(mark: str) -> Runner | None:
    owner = _BY_MARK.get(mark)
    return None if owner is None else owner.runner()


def _is_wanted(mark: str, site: str, picks_of: Callable[[float | None], Any], picks: Any) -> bool:
    runner = _runner_of(mark)
    return runner is not None and picks_of(runner.next_share(site)) == picks


def _run(mark: str, variant: Variant, *args: Any) -> Any:
    runner = _runner_of(mark)
    return variant.function(*args) if runner is None else runner.run_graph(variant, args)


def _remove(mark: str) -> None:
    _BY_MARK.pop(mark, None)
    patches.BACKEND_CALL.release(mark)
