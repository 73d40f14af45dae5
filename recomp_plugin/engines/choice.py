"""Choose the engine for planned steps, and the layers that the native one leaves to Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from recomp_plugin.config import NATIVE, Options
from recomp_plugin.engines import build
from recomp_plugin.engines.executor import Engine
from recomp_plugin.engines.native import NativeEngine
from recomp_plugin.engines.python import PythonEngine
from recomp_plugin.errors import ConfigError
from recomp_plugin.planning.step_plan import CallKey, StepResult
from recomp_plugin.report.plan import COMPILER, EngineUse

# How often a trace may confirm a path that the native engine has never managed to follow.
_MOST_DISAGREEMENTS = 2


class Engines:
    def __init__(self, options: Options) -> None:
        """With ``engine="native"`` this waits for the build, and raises if that fails."""
        self._python = PythonEngine()
        self.current: Engine = self._python
        self._build = build.ENGINE.start() if options.builds else None
        self.is_building = self._build is not None
        # By layer, why it has been handed to the Python engine since it was traced.
        self.python_layers: dict[str, str] = {}
        self._native_layers: Sequence[str] = ()
        self._followed: set[CallKey] = set()
        self._departed: set[CallKey] = set()
        self._paths: dict[CallKey, Sequence[Hashable]] = {}
        self._disagreements: Counter[CallKey] = Counter()
        if self._build and options.engine == NATIVE and (error := self._build.exception()):
            raise ConfigError(f"{error} Or pass engine='python'.")

    def change_over(self) -> bool:
        """Call between steps. Returns whether the native engine has just become ready.

        A build that has failed raises its ``ConfigError``, once.
        """
        if self._build is None or not self._build.done():
            return False
        finished, self._build, self.is_building = self._build, None, False
        self.current = NativeEngine(finished.result(), self._python)
        return True

    def use(self, result: StepResult) -> EngineUse:
        """Which engine ran the layers of a planned step; after a traced one, which will."""
        if result.graph_seconds and not (result.native_calls or result.python_calls):
            return EngineUse(COMPILER)
        reasons = {key[0]: reason for key, reason in result.python_calls.items()}
        if result.trace is not None and self.current is not self._python:
            traced = {call.key[0]: call.python_only for call in result.trace.calls}
            reasons = {name: why for name, why in traced.items() if why} | self.python_layers
        if result.trace is None:
            self._native_layers = tuple({key[0]: None for key in result.native_calls})
        return EngineUse(self.current.name, self._native_layers, reasons, self.is_building)

    def learn(self, result: StepResult) -> None:
        """Hand to the Python engine the layers that the native one sees differently."""
        self.python_layers.update(result.obstacles)
        for key, followed in result.native_calls.items():
            (self._followed if followed else self._departed).add(key)
        for call in result.trace.calls if result.trace else ():
            key = call.key
            never_followed = key in self._departed and key not in self._followed
            if never_followed and call.path == self._paths.get(key):
                self._disagreements[key] += 1
                if self._disagreements[key] >= _MOST_DISAGREEMENTS:
                    self.python_layers[key[0]] = "it runs other operators when it is not traced"
            self._paths[key] = call.path
            self._departed.discard(key)
