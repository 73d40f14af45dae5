"""Become the user's command, in an environment through which every rank attaches the plugin.

Invariant: the command takes this process over, so it gets signals and input, and gives its exit
status, with nobody in between.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from recomp_plugin.config import HOST, Options
from recomp_plugin.errors import ConfigError

# startup/sitecustomize.py reads this too.
VARIABLE = "RECOMP_RUN"
_STARTUP = Path(__file__).resolve().parent / "startup"
_NOTHING = (
    "recomp run: found no model in training on this machine, so nothing was attached and the "
    "options had no effect."
)
_NOT_REACHED = "It cannot reach a Python that is given -E, -I, -S or a PYTHONPATH of its own."
_POLL_SECONDS = 0.05


def run(command: Sequence[str], keywords: Mapping[str, Any]) -> NoReturn:
    """``keywords`` are those of ``Options``, as JSON can hold them."""
    offload = Options.from_keywords(keywords).offload
    if offload is not None and offload != HOST:  # The command may change its directory.
        keywords = {**keywords, "offload": _folder(os.path.expanduser(offload))}
    _check(command)
    settle()  # For a ``recomp run`` around this one.
    # Whoever attaches removes this file, and whoever finds it there at the end says so.
    descriptor, pending = tempfile.mkstemp(prefix="recomp-run-")
    os.close(descriptor)
    settings = {"options": keywords, "pending": pending, "pid": os.getpid(), "nothing": _NOTHING}
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        VARIABLE: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(paths),
    }
    try:
        if os.name != "posix":  # There, exec returns to the shell at once.
            signal.signal(signal.SIGINT, lambda *_: None)
            status = subprocess.call(command, env=environment)
            _say_if_pending(pending)
            sys.exit(status)
        _leave_witness(pending)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them as it starts.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        os.unlink(pending)
        raise ConfigError(
            f"{command[0]!r} cannot be run: {error.strerror}. Put its interpreter before it, as "
            "in 'python train.py' or 'bash train.sh'."
        ) from None


def given_options() -> dict[str, Any]:
    """In a process that the command has started, the keywords that ``run`` was given."""
    return dict(_SETTINGS.get("options", {}))


def settle() -> None:
    """In such a process: a model has been found."""
    with suppress(KeyError, OSError):
        os.unlink(_SETTINGS["pending"])


def _folder(path: str) -> str:
    if not (os.path.isdir(path) and os.access(path, os.W_OK)):
        raise ConfigError(f"--offload takes 'host' or a folder that can be written, not {path!r}.")
    return os.path.abspath(path)


def _check(command: Sequence[str]) -> None:
    if not command:
        raise ConfigError("No command was given. Put it last, as in: recomp run -- python train.py")
    if shutil.which(name := command[0]) is not None:
        return
    if os.path.isfile(name):
        remedy = "Put its interpreter before it, as in 'python train.py' or 'bash train.sh'."
    elif "=" in name or len(name.split()) > 1:
        remedy = "No shell reads it, so give it unquoted, and set variables before 'recomp'."
    else:
        remedy = "Check its spelling and PATH."
    raise ConfigError(f"The command {name!r} was not found, or is not executable. {remedy}")


def _leave_witness(pending: str) -> None:
    """A command that is not Python, or is out of reach, cannot say that nothing was found. So a
    process stays behind until something has been, or the command has ended."""
    import psutil

    command = psutil.Process()
    if child := os.fork():
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        return
    try:
        # It is neither the command's child nor in its group, and holds only standard error.
        os.setsid()
        if not os.fork():
            os.closerange(0, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            with suppress(psutil.Error):
                while os.path.exists(pending) and command.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(_POLL_SECONDS)
            _say_if_pending(pending)
    finally:
        os._exit(0)


def _say_if_pending(pending: str) -> None:
    with suppress(OSError):
        os.unlink(pending)
        print(_NOTHING, _NOT_REACHED, file=sys.stderr, flush=True)


# Read at once, since a script may clear its environment.
_SETTINGS: dict[str, Any] = json.loads(os.environ.get(VARIABLE) or "{}")
