"""Find the models that a loop trains, and attach to them under one budget.

A model trains if an optimizer has any of its parameters, which leaves out teachers, references and
moving averages. Where none has, as with updates by hand or on copies, the one being called does.
"""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from recomp_plugin._torch.autograd import current_pass
from recomp_plugin._torch.modes import ALREADY_CHECKPOINTS, under_fake_tensors, why_not_record
from recomp_plugin._torch.modules import (
    FABRIC_CHILD,
    WRAPPER_CHILDREN,
    children_of,
    has_class,
    is_initialised,
)
from recomp_plugin.config import Options
from recomp_plugin.integrations.accelerate import attach_with
from recomp_plugin.model.models import Models
from recomp_plugin.model.wrapper import Owner, owners_within
from recomp_plugin.parallel.notices import announce

_IN_A_FUNCTION = (
    "If the function that is being compiled runs the model, no peak is measured or planned for, "
    "and any budget recomputes all of each layer. Compile the model itself to avoid that."
)
# What ``attach_loop`` has attached. Its models keep it alive, and nothing else may.
_OWN: weakref.WeakSet[Owner] = weakref.WeakSet()
_MODELS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def attach_loop(
    called: nn.Module | None,
    optimizers: Sequence[Optimizer],
    optimized: Collection[int],
    options: Options,
) -> bool:
    """``called`` is about to run, and ``optimized`` are ids of parameters. Return whether the
    search is over."""
    is_unreal = under_fake_tensors() or why_not_record() not in ("", ALREADY_CHECKPOINTS)
    if is_unreal or current_pass() != -1 or (called is None and not optimized):
        return False
    if optimized and _parameters_of(_MODELS).issuperset(optimized):
        return True  # Only an optimizer has been replaced, as some loops do at every step.
    # Nothing leads from a module to those around it, or from a parameter to its module.
    modules, hosts = census()
    models = trained_models(modules, called, optimized)
    if not models or any(parameter.is_meta for m in models for parameter in m.parameters()):
        return False
    if any(owner not in _OWN for model in models for owner in owners_within(model)):
        return True  # A trainer's callback has attached.
    if _OWN and set(_MODELS) == set(models):
        return True
    held = _parameters_of(models)
    own = [each for each in optimizers if not held.isdisjoint(_stepped_by(each))]
    host = next((each for each in hosts if _has_prepared(each, models[0])), None)
    with torch.inference_mode(False):
        attach_with(options, models if len(models) > 1 else models[0], host, own)
    _OWN.update(owner for model in models for owner in owners_within(model))
    _MODELS.update(models)
    if called is None:
        announce(lambda: _IN_A_FUNCTION)
    return True


def detach_loop() -> None:
    _MODELS.clear()
    while _OWN:
        _OWN.pop().remove()


def trained_models(
    modules: Sequence[nn.Module], called: nn.Module | None, optimized: Collection[int]
) -> list[nn.Module]:
    """Of all the ``modules`` that exist, the outermost that train; first, that of ``called``."""
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in children_of(module).values():
            parents.setdefault(id(child), []).append(module)
    around, waiting = {}, [] if called is None else [called]
    while waiting:
        if id(module := waiting.pop()) not in around:
            around[id(module)] = module
            waiting += parents.get(id(module), ())
    roots = [module for module in modules if id(module) not in parents]
    if not any(id(p) in optimized for m in (*roots, *around.values()) for p in m.parameters()):
        optimized = {id(p) for m in around.values() for p in m.parameters() if p.requires_grad}
    running = _running() | {id(called)}

    def trained(module: nn.Module) -> set[int]:
        return {id(parameter) for parameter in module.parameters() if id(parameter) in optimized}

    def rank(module: nn.Module) -> tuple[int, bool, int]:
        """What holds the model and is not running may be a moving average, or a compiled twin."""
        is_running, size = id(module) in running, len(list(module.modules()))
        return len(trained(module)), is_running, size if is_running else -size

    first = sorted(around.values(), key=rank)[-1:]
    # The order must be the same on every rank, which that of the census is not.
    others = sorted(roots, key=lambda m: (-len(trained(m)), -len(list(m.modules())), name_of(m)))
    models: list[nn.Module] = []
    covered: set[int] = set()
    for module in (*first, *others):
        if trained(module) - covered:
            covered |= trained(module)
            models.append(module)
    return [model for model in models if not isinstance(model, ScriptModule)] or models[:1]


def name_of(model: nn.Module) -> str:
    """Its class, within any wrappers."""
    if isinstance(model, Models):
        return " and ".join(map(name_of, model.values()))
    children = children_of(model)
    inner = [
        child for name, child in children.items() if name in WRAPPER_CHILDREN and child is not None
    ]
    is_wrapper = inner and (len(children) == 1 or FABRIC_CHILD in children)
    return name_of(inner[0]) if is_wrapper else type(model).__name__


def census() -> tuple[list[nn.Module], list[Any]]:
    """Every module that the script has made, and every ``Accelerator``."""
    gc.collect()
    objects = gc.get_objects()
    # By type, since ``isinstance`` would wake up proxies and lazy imports.
    kinds = {id(kind): kind for kind in map(type, objects)}
    module_kinds = {key for key, kind in kinds.items() if issubclass(kind, nn.Module)}
    host_kinds = {key for key, kind in kinds.items() if "prepare_model" in dir(kind)}
    modules = [each for each in objects if id(type(each)) in module_kinds]
    hosts = [each for each in objects if id(type(each)) in host_kinds]
    return (
        [each for each in modules if is_initialised(each) and not isinstance(each, Models)],
        [each for each in hosts if has_class(each, "Accelerator")],
    )


def _running() -> set[int]:
    """The ids of the modules whose methods have led here."""
    found, frame = set(), inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            found.add(id(frame.f_locals.get("self")))
    return found


def _parameters_of(models: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for model in models for parameter in model.parameters()}


def _stepped_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _has_prepared(accelerator: Any, model: nn.Module) -> bool:
    """Only then is it known that all of its ranks train the model in step."""
    prepared = set(map(id, getattr(accelerator, "_models", ())))
    return not prepared.isdisjoint(map(id, model.modules()))
