"""Trace one step of a model on fake tensors: no weight is read and no activation is allocated."""

from __future__ import annotations

import gc
import itertools
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from recomp_plugin._torch import checkpoints, patches
from recomp_plugin._torch.autograd import BackwardPass, unpatched_backward
from recomp_plugin._torch.fake import LOGGER, NEEDS_DATA
from recomp_plugin._torch.listeners import current
from recomp_plugin._torch.modules import Named, uncached_weights
from recomp_plugin._torch.tensors import tensors_in
from recomp_plugin.devices import CPU, Device
from recomp_plugin.errors import ConfigError
from recomp_plugin.planning.program import KEEP_ALL
from recomp_plugin.planning.trace import Trace
from recomp_plugin.tape.borrowed import weights_of
from recomp_plugin.tape.known_kernels import KnownKernels
from recomp_plugin.tape.tape import ObservedHazards, Tape
from recomp_plugin.tracing.as_cuda import OnDevice
from recomp_plugin.tracing.fake import ShapeMode, ShapeTracer
from recomp_plugin.tracing.signature import signature_of
from recomp_plugin.tracing.tracer import Tracer
from recomp_plugin.tracing.twin import Twin

# Runs a forward of the model that it is given, on the arguments that it is given.
Forward = Callable[..., Any]


class LossWatch(Protocol):
    """See ``loss_head/watch.py``."""

    tracer: Tracer | None

    def start(self) -> None: ...

    def enter_layer(self) -> None: ...

    def leave_layer(self) -> None: ...

    def end_forward(self) -> None: ...

    def close(self) -> None: ...


class Tiling(Protocol):
    """See ``tiles/tiling.py``."""

    def start(self) -> None: ...

    def run_layer(
        self, layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any: ...

    def enter_in(self, trace: Trace) -> None: ...


def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def dry_run(
    model: nn.Module,
    layers: Sequence[tuple[str, nn.Module]],
    args: Any,
    kwargs: Any,
    forward: Forward = call,
    *,
    autocast: torch.dtype | None = None,
    is_estimate: bool = False,
    loss: LossWatch | None = None,
    device: Device = CPU,
    replayable: Sequence[str | type] = (),
    tiling: Callable[[nn.Module, Named, KnownKernels], Tiling] | None = None,
) -> Trace:
    """Trace ``forward(model, *args, **kwargs)`` and a backward from its loss or its outputs.

    ``device`` is the CPU, or an imagined one.
    """

    def run() -> Trace:
        mode = ShapeMode(is_estimate)
        twin = Twin(model, mode.stand_in)
        tape = Tape(device, hazards=ObservedHazards(kernels=KnownKernels(replayable)))
        step = _DryStep(twin(model), tape, loss)
        tape.hazards.weights.update(weights_of(twin(model)))
        named = [(name or type(module).__name__, twin(module)) for name, module in layers]
        tiles = None if tiling is None else tiling(twin(model), named, tape.hazards.kernels)
        for name, module in named:
            step.wrap(name, module, tiles)
        fake_args, fake_kwargs = twin((tuple(args), dict(kwargs)))
        if tiles is not None:
            tiles.start()
        with mode:
            trace = step.run(forward, fake_args, fake_kwargs, autocast)
        if tiles is not None:
            tiles.enter_in(trace)
        return trace

    # A new thread has none of the caller's modes, hooks, profiler or compiler.
    with _undisturbed(), uncached_weights(), ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(run).result()
        except NEEDS_DATA as error:
            raise ConfigError(
                f"{type(model).__name__} cannot be traced without data: its course depends on "
                f"values, at {error.func}. Attach to it, and read the plan after one real step."
            ) from error
        except ConfigError:
            raise
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), "")
            raise ConfigError(
                f"{type(model).__name__} failed on fake tensors with {type(error).__name__}: "
                f"{cause.rstrip('.')}. Check that a real step runs on inputs of these shapes."
            ) from error


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Scalars are really drawn, as for LayerDrop. The collector would only walk the trace."""
    states, collects = (random.getstate(), np.random.get_state()), gc.isenabled()
    gc.disable()
    was_quiet, LOGGER.disabled = LOGGER.disabled, True
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        LOGGER.disabled = was_quiet
        if collects:
            gc.enable()


@contextmanager
def _as_dry_run(holder: object) -> Iterator[None]:
    try:
        patches.AUTOCAST_DEVICE.hold(holder)
        patches.CHECKPOINTS.hold(holder)
        current.is_dry_run = True
        yield
    finally:
        current.is_dry_run = False
        patches.CHECKPOINTS.release(holder)
        patches.AUTOCAST_DEVICE.release(holder)


class _DryStep:
    def __init__(self, model: nn.Module, tape: Tape, loss: LossWatch | None) -> None:
        self._model, self._loss = model, loss
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._tracer = ShapeTracer(tape, {id(t.untyped_storage()) for t in tensors})
        self._counts: Counter[str] = Counter()

    def wrap(self, name: str, module: nn.Module, tiles: Tiling | None) -> None:
        forward = module.forward
        if tiles is not None:
            forward = partial(tiles.run_layer, module, forward)

        def traced(*args: Any, **kwargs: Any) -> Any:
            if self._tracer.layer is not None or not torch.is_grad_enabled():
                if self._tracer.layer is None and self._loss is not None:
                    self._loss.leave_layer()  # A teacher's logits may follow.
                return forward(*args, **kwargs)
            checkpoints.lift_regions()
            signature, key = signature_of(args, kwargs), (name, self._counts[name])
            self._counts[name] += 1
            recorder = self._tracer.recorder(key, signature, KEEP_ALL)
            recorder.tape.borrowed.begin_layer(key[1], (args, kwargs))
            if self._loss is None:
                return recorder.run(forward, args, kwargs)
            self._loss.enter_layer()
            output = recorder.run(forward, args, kwargs)
            self._loss.leave_layer()
            return output

        vars(module)["forward"] = traced

    def run(self, forward: Forward, args: Any, kwargs: Any, autocast: torch.dtype | None) -> Trace:
        tracer, loss = self._tracer, self._loss
        try:
            tracer.begin_forward()
            if loss is not None:
                loss.tracer = tracer
                loss.start()
            casts = torch.autocast("cpu", autocast, enabled=autocast is not None)
            with casts, OnDevice(tracer.tape.device is not CPU), _as_dry_run(self):
                result = forward(self._model, *args, **kwargs)
                if loss is not None:  # The sum that stands in for a loss is none of the model's.
                    loss.end_forward()
                root = _loss_of(result)
                del result
            tracer.end_forward()
            with tracer.backward(BackwardPass([root], False, True)):
                leaves = (*self._model.parameters(), *tensors_in((args, kwargs)))
                unpatched_backward(root, [leaf for leaf in leaves if leaf.requires_grad])
            return tracer.finish()
        finally:
            if loss is not None:
                loss.close()
            tracer.close()
            tracer.tape.close()


def _loss_of(result: Any) -> Tensor:
    """The model's own loss if it has one, or else the sum of all that it returns."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if not outputs:
        raise ConfigError(
            "The model returns nothing that requires a gradient, so it has no backward to plan. "
            "Unfreeze the parameters that are trained."
        )
    own = own_loss(result)
    return sum((t.sum() for t in outputs[1:]), outputs[0].sum()) if own is None else own


def own_loss(result: Any) -> Tensor | None:
    """What ``result`` calls its loss, or else its first scalar that requires a gradient."""
    named = result.get("loss") if hasattr(result, "keys") else getattr(result, "loss", None)
    candidates = tensors_in((named, result))
    return next((t for t in candidates if t.requires_grad and not t.dim()), None)
