"""Compile the native engine and the memory counter, once per machine and version of torch.

Invariant: the cache holds a whole library or none. One process builds, under a lock that dies with
it, and the compiler dies with it too. So a killed build neither blocks nor poisons a later one.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

import torch
from filelock import FileLock

from recomp_plugin.errors import ConfigError

T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
_CHECKSUM = "sha256"
# Without NDEBUG, RecordFunction has another layout than in torch's own build.
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden")
# Runs the compiler, and kills its whole process group once the parent's end of stdin closes.
_TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & "$@" </dev/null'

_tethers: set[int] = set()


@dataclass
class Library(Generic[T]):
    """``source`` is compiled, and may include the other files in its folder."""

    title: str
    file_name: str
    source: Path
    # What the compiler needs beyond torch's own folders.
    arguments: Callable[[], Sequence[str]]
    opener: Callable[[Path], T]
    loaded: T | None = None
    builds: dict[tuple[Path, str], Future[T]] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        """Where it is kept for these sources, this torch and this Python."""
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions")
        folder = f"torch-{torch.__version__}-{self._digest}"
        return root.absolute() / "recomp_plugin" / folder / self.file_name

    @cached_property
    def _digest(self) -> str:
        build = torch.version.git_version, platform.machine(), platform.libc_ver(), _FLAGS
        sources = [path.read_bytes() for path in sorted(self.source.parent.iterdir())]
        return hashlib.sha256(repr((build, sources)).encode()).hexdigest()[:16]

    def start(self) -> Future[T]:
        """The library: at once if it has been built, and otherwise from a background build.

        The future fails with a ``ConfigError`` that names the cause and the remedy.
        """
        key = self.path, os.environ.get("CXX") or "c++"
        if key not in self.builds:
            future = self.builds[key] = Future()
            if (loaded := self._load(key[0])) is not None:
                future.set_result(loaded)
            else:
                threading.Thread(target=self._build_into, args=(future, *key), daemon=True).start()
        return self.builds[key]

    def if_any(self) -> T | None:
        """Waits for a build that has begun, and starts none."""
        wait(list(self.builds.values()))
        return self.loaded or self._load(self.path)

    def _load(self, path: Path) -> T | None:
        """Loading a damaged library can kill the process, so it must match its checksum first."""
        with suppress(OSError, ImportError):
            if self.loaded is None and _checksum(path) == path.with_name(_CHECKSUM).read_bytes():
                self.loaded = self.opener(path)
        return self.loaded

    def _build_into(self, future: Future[T], path: Path, compiler: str) -> None:
        try:
            future.set_result(self._build(path, compiler))
        except Exception as error:
            cause = error if isinstance(error, _Failure) else _Failure(repr(error))
            future.set_exception(ConfigError(f"{self.title} cannot be built: {cause}."))

    def _build(self, path: Path, compiler: str) -> T:
        """Load the library at ``path``, after compiling it there unless another process has."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name("build.lock")):
                if (loaded := self._load(path)) is not None:
                    return loaded
                self.compile(path, shlex.split(compiler))
        except OSError as error:
            raise _Failure(
                f"its cache, {path.parent}, cannot be written ({error.strerror})",
                "Set TORCH_EXTENSIONS_DIR to a folder that can be",
            ) from error
        try:
            self.loaded = self.opener(path)
        except (OSError, ImportError) as error:
            raise _Failure(f"the library does not load ({error})") from error
        return self.loaded

    def compile(self, path: Path, compiler: Sequence[str], flags: Sequence[str] = ()) -> None:
        if os.name != "posix":
            raise _Failure("it needs Linux or macOS", "Train under WSL")
        if not compiler or shutil.which(compiler[0]) is None:
            raise _Failure(f"there is no C++ compiler named '{shlex.join(compiler)}'")
        partial, log = path.with_name("partial"), path.with_name("build.log")
        command = [
            *compiler,
            *_FLAGS,
            *flags,
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(word for root in _roots() for word in ("-isystem", str(root / "include"))),
            *(str(self.source), "-o", str(partial)),
            *(f"-L{root / 'lib'}" for root in _roots()),
            "-lc10",
            *self.arguments(),
            *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
        ]
        if status := _run_tethered(command, log):
            lines = log.read_text(errors="replace").splitlines()
            errors = [line.strip()[:200] for line in lines if "error" in line]
            cause = errors[0] if errors else f"status {status}"
            raise _Failure(f"the compiler failed ({cause}; the whole output is in {log})")
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        path.with_name(_CHECKSUM).write_bytes(_checksum(partial))
        partial.replace(path)


class _Failure(Exception):
    def __init__(
        self, cause: str, remedy: str = "Install g++ 10 or later, or name a C++20 compiler in CXX"
    ) -> None:
        super().__init__(f"{cause}. {remedy}")


def _roots() -> list[Path]:
    """conda-forge keeps torch's headers and libraries in the environment's own folders."""
    home = Path(torch.__file__).parent
    return [home, *(folder for folder in home.parents if (folder / "conda-meta").is_dir())][:2]


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _engine_arguments() -> list[str]:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").is_file():
        raise _Failure(f"Python.h is not in {headers}", "Install Python's headers (python3-dev)")
    return ["-isystem", str(headers), "-ltorch_cpu", "-ltorch_python"]


def _counter_arguments() -> list[str]:
    """CUDA's own wheels lack some headers, which Triton's and the toolkit have."""
    if torch.version.cuda is None:
        return []
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    triton = Path(torch.__file__).parents[1] / "triton" / "backends" / "nvidia"
    conda = _roots()[-1] / "targets" / f"{platform.machine()}-linux"
    for home in (triton, conda, toolkit):
        if (home / "include" / "cuda_runtime_api.h").is_file():
            return ["-DWITH_CUDA", "-isystem", str(home / "include"), "-lc10_cuda"]
    raise _Failure("CUDA's headers were not found", "Install triton, or set CUDA_HOME")


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.name.partition(".")[0], path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


ENGINE = Library(
    "The native engine",
    f"recomp_native{sysconfig.get_config_var('EXT_SUFFIX')}",
    _PACKAGE / "engines" / "csrc" / "module.cpp",
    _engine_arguments,
    _import,
)
COUNTER = Library[ctypes.CDLL](
    "The memory counter",
    "recomp_counter.so",
    _PACKAGE / "devices" / "csrc" / "counter.cpp",
    _counter_arguments,
    lambda path: ctypes.PyDLL(str(path)),
)


def _run_tethered(command: Sequence[str], log: Path) -> int:
    reading, writing = os.pipe()
    _tethers.add(writing)
    try:
        with log.open("wb") as output:
            return subprocess.call(
                ["/bin/sh", "-c", _TETHER, "sh", *command],
                stdin=reading,
                stdout=output,
                stderr=output,
                env=os.environ | {"TMPDIR": str(log.parent)},
                start_new_session=True,
            )
    finally:
        _tethers.discard(writing)
        os.close(writing)
        os.close(reading)


def _forget_parents_builds() -> None:
    """A forked child, such as a data loader's worker, has no building thread to wait for."""
    while _tethers:
        os.close(_tethers.pop())
    ENGINE.builds.clear()
    COUNTER.builds.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_builds)
