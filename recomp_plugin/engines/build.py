"""Compile the native engine against the installed torch, once per machine and version of torch.

Invariant: the cache holds a whole library or none. One process builds, under a lock that dies with
it, and the compiler dies with it too. So a killed build neither blocks nor poisons a later one.
"""

from __future__ import annotations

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
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from recomp_plugin.errors import ConfigError

SOURCES = Path(__file__).with_name("csrc")
_MODULE, _CHECKSUM = "recomp_native", "sha256"
# Without NDEBUG, RecordFunction has another layout than in torch's own build.
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden")
# Runs the compiler, and kills its whole process group once the parent's end of stdin closes.
_TETHER = 'exec 3<&0; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & "$@" </dev/null'

_tethers: set[int] = set()
_loaded: list[ModuleType] = []
_builds: dict[tuple[Path, str], Future[ModuleType]] = {}


def library_path() -> Path:
    """Where the library for these sources, this torch and this Python is kept."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or caches / "torch_extensions").absolute()
    folder = root / "recomp_plugin" / f"torch-{torch.__version__}-{_digest()}"
    return folder / f"{_MODULE}{sysconfig.get_config_var('EXT_SUFFIX')}"


@cache
def _digest() -> str:
    build = torch.version.git_version, platform.machine(), platform.libc_ver(), _FLAGS
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    return hashlib.sha256(repr((build, sources)).encode()).hexdigest()[:16]


def extension() -> Future[ModuleType]:
    """The native engine: at once if it has been built, and otherwise from a background build.

    The future fails with a ``ConfigError`` that names the cause and the remedy.
    """
    key = library_path(), os.environ.get("CXX") or "c++"
    if key not in _builds:
        future = _builds[key] = Future()
        if _loaded or _try_to_load(key[0]):
            future.set_result(_loaded[0])
        else:
            threading.Thread(target=_build_into, args=(future, *key), daemon=True).start()
    return _builds[key]


def extension_if_any() -> ModuleType | None:
    """Waits for a build that has begun, and starts none."""
    wait(list(_builds.values()))
    return _loaded[0] if _loaded or _try_to_load(library_path()) else None


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _try_to_load(path: Path) -> bool:
    """Loading a damaged library can kill the process, so it must match its checksum first."""
    try:
        return _checksum(path) == path.with_name(_CHECKSUM).read_bytes() and bool(load(path))
    except (OSError, ImportError):
        return False


def load(path: Path) -> ModuleType:
    if not _loaded:
        spec = importlib.util.spec_from_file_location(_MODULE, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _loaded.append(module)
    return _loaded[0]


def _build_into(future: Future[ModuleType], path: Path, compiler: str) -> None:
    try:
        build(path, compiler)
        future.set_result(_loaded[0])
    except Exception as error:
        future.set_exception(error if isinstance(error, ConfigError) else _failure(repr(error)))


def build(path: Path, compiler: str) -> None:
    """Load the library at ``path``, after compiling it there unless another process has."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("build.lock")):
            if not _try_to_load(path):
                compile_library(path, shlex.split(compiler))
                load(path)
    except OSError as error:
        raise _failure(
            f"its cache, {path.parent}, cannot be written ({error.strerror})",
            "Set TORCH_EXTENSIONS_DIR to a folder that can be",
        ) from error
    except ImportError as error:
        raise _failure(f"the library does not load ({error})") from error


def compile_library(path: Path, compiler: Sequence[str], flags: Sequence[str] = ()) -> None:
    if os.name != "posix":
        raise _failure("it needs Linux or macOS", "Train under WSL")
    if not compiler or shutil.which(compiler[0]) is None:
        raise _failure(f"there is no C++ compiler named '{shlex.join(compiler)}'")
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").is_file():
        raise _failure(f"Python.h is not in {headers}", "Install Python's headers (python3-dev)")
    home, partial, log = (
        Path(torch.__file__).parent,
        path.with_name("partial"),
        path.with_name("build.log"),
    )
    # conda-forge keeps torch's headers and libraries in the environment's own folders.
    roots = [home, *(folder for folder in home.parents if (folder / "conda-meta").is_dir())][:2]
    command = [
        *compiler,
        *_FLAGS,
        *flags,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(word for root in roots for word in ("-isystem", str(root / "include"))),
        *("-isystem", str(headers), str(SOURCES / "module.cpp"), "-o", str(partial)),
        *(f"-L{root / 'lib'}" for root in roots),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    ]
    if status := _run_tethered(command, log):
        lines = log.read_text(errors="replace").splitlines()
        errors = [line.strip()[:200] for line in lines if "error" in line] or [f"status {status}"]
        raise _failure(f"the compiler failed ({errors[0]}; the whole output is in {log})")
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    path.with_name(_CHECKSUM).write_bytes(_checksum(partial))
    partial.replace(path)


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
    _builds.clear()


def _failure(
    cause: str, remedy: str = "Install g++ 10 or later, or name another C++20 compiler in CXX"
) -> ConfigError:
    return ConfigError(
        f"The native engine cannot be built: {cause}. {remedy}, or pass engine='python'."
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_builds)
