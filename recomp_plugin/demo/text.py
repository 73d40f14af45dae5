"""Training text: one clean form, however the file was saved."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

from recomp_plugin.errors import ConfigError


def load_text(path: str | None, encoding: str | None = None, least_bytes: int = 1) -> bytes:
    """Return the file at ``path``, or Python's language reference, as clean UTF-8.

    The file is UTF-8 unless ``encoding`` names another. Byte-order marks are dropped, line ends
    become ``\\n``, accents are composed and the text ends in one newline. Text that is unreadable
    or under ``least_bytes`` raises ``ConfigError``.
    """
    if path is None:
        source, text = "Python's language reference", pydoc_text()
    else:
        source = f"data.path={path!r}"
        text = _read(Path(path).expanduser(), encoding or "utf-8", source)
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", ""))
    # DOS tools end a file with Ctrl-Z, and a cut-off write pads it with zeros.
    text = unicodedata.normalize("NFC", text).rstrip("\x00\x1a\n\t ")
    if not text.strip():
        raise ConfigError(f"{source} is empty. Give a file with text in it.")
    if "\x00" in text:  # Such files often decode without an error, and would train as noise.
        raise ConfigError(
            f"{source} holds NUL characters, so it is binary, or UTF-16 or UTF-32 text. Save it as "
            "plain UTF-8 text, or name its encoding, as in data.encoding=utf-16-le or utf-16-be."
        )
    data = text.encode("utf-8", errors="replace") + b"\n"
    if len(data) < least_bytes:
        raise ConfigError(
            f"{source} is too short: it holds {len(data)} bytes of text, and one sequence needs "
            f"{least_bytes}. Give a longer file or lower model.seq_len."
        )
    return data


def pydoc_text() -> str:
    """Return the language reference that CPython ships for ``help()``."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise ConfigError(
            "This Python was installed without pydoc_data. Give a text file with data.path=FILE."
        ) from error
    return "\n".join(topics[name] for name in sorted(topics))


def _read(file: Path, encoding: str, source: str) -> str:
    try:
        return file.read_bytes().decode(encoding)
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            why = "does not exist"
        else:
            why = "is a folder" if file.is_dir() else f"cannot be read ({error.strerror})"
        raise ConfigError(f"{source} {why}. Give the path of a text file.") from error
    except LookupError as error:
        raise ConfigError(
            f"data.encoding={encoding!r} is unknown. Name one of Python's text encodings, such as "
            "utf-8, cp1252 or shift_jis."
        ) from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise ConfigError(
            f"{source} is not {encoding} text: line {line} has the byte "
            f"0x{error.object[error.start]:02x} ({error.reason}). Save it as plain UTF-8 text, or "
            "name its encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
        ) from error
