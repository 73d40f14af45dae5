"""Wait for a loop's first call of a model that trains, and attach just before it.

Invariant: module calls are only watched from the start, or from the making of an optimizer, until
a model has been attached. Once the script has attached by itself, nothing more is done.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from recomp_plugin._torch.patching import Attributes
from recomp_plugin.config import Options
from recomp_plugin.launch import command
from recomp_plugin.step.listeners import attach_listeners

_SCRIPT_WINS = "recomp run: the script attaches the plugin by itself, so its own options hold."


class RunOptions(Options):
    """Those of the command line, which their class tells apart from a script's own."""


class Watch:
    def __init__(self) -> None:
        self.options = RunOptions(**command.given_options())
        self.has_ended = self._is_on = False
        # Not a global hook, which comes after a module has looked up its ``forward``.
        self._calls = Attributes(("torch.nn:Module", "__call__", self._watching_calls))
        self._groups = Attributes(("torch.optim:Optimizer", "add_param_group", self._noting))
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # By id, and by whether gradients and training were on, the modules that did not train.
        self._passed: weakref.WeakValueDictionary[Any, nn.Module] = weakref.WeakValueDictionary()

    def start(self) -> None:
        attach_listeners.append(self._before_attach)
        self._groups.install()
        self._switch(on=True)

    def _switch(self, on: bool) -> None:
        self._is_on = on
        self._passed.clear()
        (self._calls.install if on else self._calls.uninstall)()

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def add_param_group(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if not (self.has_ended or torch.compiler.is_compiling()):
                self._optimizers.add(optimizer)
                self._switch(on=True)
            return original(optimizer, *args, **kwargs)

        return add_param_group

    def _watching_calls(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._is_on:
                self._consider(module)
            return original(module, *args, **kwargs)

        return __call__

    def follow_compiler(self) -> None:
        """No call of a model is seen where a compiled function takes in all of it."""
        from recomp_plugin._torch.compiler import before_compiling, never_compile

        never_compile(Watch._consider)
        never_compile(self._watching_calls(print), callees=False)
        before_compiling(lambda: self._attach(None) if self._is_on else None)

    def _consider(self, module: nn.Module) -> None:
        key = id(module), torch.is_grad_enabled(), getattr(module, "training", False)
        if get_worker_info() is not None:
            self._switch(on=False)
        elif key not in self._passed:
            self._passed[key] = module
            if self._may_train(module):
                self._attach(module)

    def _optimized(self) -> set[int]:
        """The ids of the parameters that optimizers train."""
        found: set[int] = set()
        for optimizer in list(self._optimizers):
            groups = getattr(optimizer, "param_groups", ())
            given = [parameter for group in groups for parameter in group["params"]]
            # A GAN freezes each of its models while the other takes its turn.
            found.update(map(id, [each for each in given if each.requires_grad] or given))
        return found

    def _may_train(self, module: nn.Module) -> bool:
        if torch.is_grad_enabled():
            if module.training and any(each.requires_grad for each in module.parameters()):
                return True
        elif torch.distributed.is_available() and torch.distributed.is_initialized():
            return False  # One rank may evaluate alone, and ranks must attach together.
        return not self._optimized().isdisjoint(map(id, module.parameters()))

    def _attach(self, called: nn.Module | None) -> None:
        from recomp_plugin.launch.loops import attach_loop

        self._is_on = waits = False
        try:
            waits = not attach_loop(called, list(self._optimizers), self._optimized(), self.options)
        finally:
            self._is_on = waits
            if not waits:
                self._switch(on=False)

    def _before_attach(self, model: nn.Module, options: Options) -> list[nn.Module]:
        from recomp_plugin.launch.loops import census, detach_loop, name_of
        from recomp_plugin.parallel.agreement import is_rank_zero
        from recomp_plugin.parallel.notices import Reports, announce

        command.settle()
        if self.has_ended:
            return []
        self._switch(on=False)
        detach_loop()
        # The command's own output may be data.
        Reports.go_to_stderr = isinstance(options, RunOptions)
        if isinstance(options, RunOptions):
            announce(lambda: f"recomp run: attached to {name_of(model)}.")
            is_on_host = all(parameter.is_cpu for parameter in model.parameters())
            return census()[0] if is_on_host and options.size("memory_budget") else []
        self.has_ended = True
        self._groups.uninstall()
        if is_rank_zero():
            print(_SCRIPT_WINS, file=sys.stderr, flush=True)
        return []


WATCH = Watch()
