"""Python runs this as it starts, in every process under ``recomp run``.

Invariant: until torch is imported, nothing of the plugin is. The user's own ``sitecustomize`` runs
as it would have, and ``sys.path`` is left as it would have been.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow every interpreter down.
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_SETTINGS = os.environ.get("RECOMP_RUN")


class _AfterImport:
    """A finder that finds nothing itself, and makes a call once a module has been imported."""

    def __init__(self) -> None:
        self.calls: dict[str, Any] = {"torch": self._start}
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.calls or name in self._asking:
            return None
        from importlib.util import find_spec

        try:
            self._asking.add(name)
            spec: Any = find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name and name in self.calls:
                    vars(spec.loader).pop("exec_module", None)
                    self.calls.pop(name)(module)

            spec.loader.exec_module = exec_module
        return spec

    def when_imported(self, name: str, call: Any) -> None:
        self.calls[name] = call

    def _start(self, _: Any) -> None:
        from importlib import import_module, machinery, util

        name = os.path.basename(_PACKAGE)
        if name not in sys.modules:  # This interpreter may have another version of it, or none.
            spec: Any = machinery.PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])
            sys.modules[name] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        import_module(f"{name}.launch.process").start(self.when_imported)


def _say_if_nothing_was_found(pid: int) -> None:
    import json
    from contextlib import suppress

    settings = json.loads(_SETTINGS or "{}")
    if pid == os.getpid() == settings["pid"]:
        with suppress(OSError):
            os.unlink(settings["pending"])
            print(settings["nothing"], file=sys.stderr, flush=True)


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
if _SETTINGS:
    sys.meta_path.insert(0, _AfterImport())
    if f'"pid": {os.getpid()},' in _SETTINGS:
        atexit.register(_say_if_nothing_was_found, os.getpid())
    if "torch" in sys.modules:  # A .pth file has imported it.
        sys.meta_path[0].calls.pop("torch")(None)  # type: ignore[attr-defined]

# If the user has none, this raises the error that ``site`` takes for just that.
del sys.modules[__name__]
__import__(__name__)
