"""The executor that records and rebuilds in C++, with no Python per operator.

Python hands the extension everything as data: each operator's facts, each layer's program, and the
rebuild program. Invariant: a layer runs here only if nothing in it is known to need the Python
engine, and a layer that turns out to need it loses memory for one step, never exactness.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from recomp_plugin import errors
from recomp_plugin._torch.autograd import (
    ENGINE_CODE,
    after_backward,
    innermost_hooks,
    pop_hooks,
    push_hooks,
    saved_input_of,
)
from recomp_plugin._torch.compiler import never_compile
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modes import count_dispatch_modes, show_to_modes
from recomp_plugin._torch.operators import find, split_arguments
from recomp_plugin._torch.settings import SETTINGS, read_settings, restored
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.config import NATIVE
from recomp_plugin.engines.calibration import (
    COLD,
    on_own_thread,
    plain_call_seconds,
    seconds_per_call,
)
from recomp_plugin.engines.executor import LayerCall
from recomp_plugin.engines.python import PythonEngine, protect_open_tapes
from recomp_plugin.planning.placement import KEEP, RECOMPUTE
from recomp_plugin.planning.program import CHECKPOINTED, Action, LayerProgram
from recomp_plugin.planning.rebuild import rebuild_program
from recomp_plugin.planning.step_plan import StepResult
from recomp_plugin.tape.foreign_code import ForeignCodeGuard
from recomp_plugin.tape.hooks import Hooks
from recomp_plugin.tape.operators import Operator, operator
from recomp_plugin.tape.placements.packed import PackedMask
from recomp_plugin.tape.storage import fingerprint
from recomp_plugin.tape.tape import ObservedHazards, Tape
from recomp_plugin.tape.verifying_recorder import why_verify

# The placements that the extension knows, by its ``Placement`` numbers. No action is 0.
_PLACEMENTS = {RECOMPUTE: 1, PackedMask.placement: 2, KEEP: 3}
_USERS_MODE = "it runs under a dispatch mode"
# Recording an operator and calling it again, in plain calls of an operator from Python.
_REPLAY_COST = 2


class NativeEngine:
    name = NATIVE

    def __init__(self, extension: ModuleType, fallback: PythonEngine) -> None:
        self._extension = extension
        self._fallback = fallback
        self._observing_seconds, self._hook_seconds = _set_up(extension)
        self.host_seconds = _REPLAY_COST * plain_call_seconds()

    def run_layer(self, call: LayerCall, tape: Tape, result: StepResult) -> Any:
        start, name, program = time.perf_counter(), call.key[0], call.program
        translated = program.translations.get(NATIVE) or self._translate(program)
        reason = call.python_only or (translated if type(translated) is str else "")
        if tape.hazards.hidden_writes or tape.hazards.overwritten:
            reason = reason or why_verify(tape.hazards, name, program)
        if reason or count_dispatch_modes():
            result.python_calls[call.key] = reason or _USERS_MODE
            return self._fallback.run_layer(call, tape, result)

        extension = self._extension
        if not tape.in_forward:
            tape.begin_forward()
        if tape.native is None:
            device, hazards = tape.device.torch_device, tape.hazards
            tape.native = extension.Tape(device, tape.offloads)
            tape.native.ask(
                hazards.kernels.has_operator,
                hazards.convolutions.agree,
                partial(_draw_length, hazards),
                tape.borrowed.is_weight,
            )
            for identity in hazards.unrepeatable:
                tape.native.keep_off_path(identity)
            for reference in tape.exposed.values():
                if (storage := reference()) is not None:
                    tape.native.note_exposure(storage)
        # Layers that ran on the Python engine must hear of this one's writes.
        on_write = tape.before_native_write if tape.anchors or tape.values else None
        recorder = extension.Recorder(tape.native, translated, name, call.chained, on_write)
        layer, outer = _NativeLayer(), current.layer
        layer.tape, layer.recorder, layer.extension = tape, recorder, extension
        try:
            layer.below = innermost_hooks(True)
            if program is CHECKPOINTED:
                layer.hooks = Hooks(extension.pack, extension.unpack, layer.below, is_on=False)
                layer.hooks.close()
            else:
                push_hooks(extension.pack, extension.unpack)
            current.layer = layer
            if (borrowed := tape.borrowed).number != call.key[1]:
                borrowed.begin_pass(call.key[1])
            recorder.start(
                borrowed.round, borrowed.first_node, (call.args, call.kwargs), call.buffers
            )
            called = time.perf_counter()
            output = call.forward(*call.args, **call.kwargs)
            start += time.perf_counter() - called
            if program.offers_output:
                recorder.hand_on([output] if type(output) is Tensor else tensors_in(output))
            departed, lost, shares_generator, obstacle = layer.end(outer)
        except BaseException:  # An interrupt may have cut the ending itself short.
            layer.end(outer)
            raise
        result.departed |= departed
        result.outgrown |= lost
        tape.hazards.shares_generator |= shares_generator
        result.native_calls[call.key] = not departed
        if obstacle:
            result.obstacles[name] = obstacle
        tape.work.recording_seconds += time.perf_counter() - start
        return output

    def _translate(self, program: LayerProgram) -> Any:
        """The program as the extension takes it, or the reason why it cannot."""
        actions = [*program.actions, program.default]
        unknown = {action.placement.name for action in actions if action} - {
            placement.name for placement in _PLACEMENTS
        }
        if unknown:
            translated = f"only the Python engine has the placement '{unknown.pop()}'"
        else:
            *own, default = map(_encode, actions)
            path: Any = program.path
            translated = self._extension.Program([op.identity for op in path], own, default)
        program.translations[NATIVE] = translated
        return translated

    def run_without_gradients(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if count_dispatch_modes():
            return self._fallback.run_without_gradients(forward, args, kwargs)
        guard = self._extension.WriteGuard(protect_open_tapes)
        try:
            guard.start()
            return forward(*args, **kwargs)
        finally:
            guard.stop()

    def added_seconds(self, tape: Tape) -> tuple[float, float]:
        recording, rebuilding = self._fallback.added_seconds(tape)
        if tape.native is None:
            return recording, rebuilding
        operators, saves, own_recording, own_rebuilding = tape.native.work()
        unseen = operators * self._observing_seconds + saves * self._hook_seconds
        return recording + own_recording + unseen, rebuilding + own_rebuilding


class _NativeLayer(ForeignCodeGuard):
    """Passes on to the extension's recorder what the patches notice."""

    recorder: Any
    extension: ModuleType
    # The saved-tensor hooks that were there before the extension's.
    below: Any = None

    @cached_property
    def hooks(self) -> Hooks:  # type: ignore[override]
        """Few layers ever switch them, so this is made when one does."""
        return Hooks(self.extension.pack, self.extension.unpack, self.below, is_on=True)

    def set_function_depth(self, depth: int) -> None:
        self.function_depth = depth
        self.recorder.set_function_depth(depth)

    def expect_writable_saves(self) -> None:
        self.recorder.expect_writable_saves()

    def is_in_known_kernel(self) -> bool:
        return bool(self.recorder.is_in_known_kernel())

    def unobserved(self, run: Callable[[], Any]) -> None:
        self.extension.unobserved(run)

    @never_compile
    def expose(self, memory: Tensor | UntypedStorage) -> None:
        self.extension.unobserved(partial(super().expose, memory))

    def hold_while_saving(self, stack: ExitStack, count: int) -> None:
        super().hold_while_saving(stack, count)
        self.recorder.call_after_saves(count, self.end_saving)

    def end(self, outer: Any) -> tuple[bool, bool, bool, str]:
        current.layer = outer
        outcome: tuple[bool, bool, bool, str] = self.recorder.stop()
        if self._saving is not None:
            self.end_saving()
        if "hooks" in vars(self):
            self.hooks.close()
        elif (innermost := innermost_hooks(True)) and innermost[0] is self.extension.pack:
            pop_hooks()
        return outcome


def _encode(action: Action | None) -> tuple[int, int]:
    if action is None:
        return 0, 0
    return _PLACEMENTS[action.placement], action.copies & (1 << 64) - 1


def _draw_length(hazards: ObservedHazards, generator: Any, op: Operator, arguments: Any) -> int:
    """-1 if the result must be kept. ``arguments`` has those that go by keyword too."""
    if hazards.shares_generator:
        return -1
    return hazards.draw_lengths.of(generator, op, *split_arguments(op.func, arguments))


def _describe(name: str, overload: str) -> Operator | None:
    func = find(name, overload)
    return None if func is None else operator(func)


def _settings_now(is_cpu: bool, is_heavy: bool) -> Callable[[Callable[[], None]], None]:
    """A function that runs a call under the settings that hold now."""
    settings = SETTINGS[is_cpu, is_heavy]
    wanted = read_settings(settings)

    def run(call: Callable[[], None]) -> None:
        with restored(settings, wanted):
            call()

    return run


def _show_to_modes(op: Operator, results: list[Tensor | None], call: Callable[[], None]) -> None:
    show_to_modes(op.func, results[0] if len(results) == 1 else tuple(results), call)


@cache
def _set_up(extension: ModuleType) -> tuple[float, float]:
    """Give the extension what it asks of Python, all of it off the hot path.

    Returns the seconds that torch takes to show it one call and to pass it one saved tensor.
    """
    extension.connect(
        SimpleNamespace(
            describe=_describe,
            rebuild_program=rebuild_program,
            Parameter=torch.nn.Parameter,
            protect_open_tapes=protect_open_tapes,
            fingerprint=fingerprint,
            settings_now=_settings_now,
            show_to_modes=_show_to_modes,
            after_backward=after_backward,
            engine_code=ENGINE_CODE,
            out_of_memory=lambda layer: torch.OutOfMemoryError(errors.engine_changed(layer)),
            anchor_changed=errors.anchor_changed,
            replay_differs=errors.replay_differs,
            saved_tensor_changed=errors.saved_tensor_changed,
        )
    )
    return on_own_thread(partial(_calibrate, extension))


def _calibrate(extension: ModuleType) -> tuple[float, float]:
    tape = extension.Tape(torch.device("cpu"), False)
    recorder = extension.Recorder(tape, extension.Program([], [], (0, 0)), "", False, None)
    plain = seconds_per_call(torch.neg)
    try:
        recorder.start(0, 0, (), ())
        observed = seconds_per_call(torch.neg)
    finally:
        recorder.stop()
    # A step times this part for itself.
    calls, _, own, _ = tape.work()
    observed -= own / max(1, calls)

    def save_and_read(tensor: Tensor) -> None:
        saved_input_of(tensor.sin().grad_fn)

    unhooked = seconds_per_call(save_and_read)
    with torch.autograd.graph.saved_tensors_hooks(extension.pack, extension.unpack):
        hooked = seconds_per_call(save_and_read)
    return COLD * max(0.0, observed - plain), COLD * max(0.0, hooked - unhooked)
