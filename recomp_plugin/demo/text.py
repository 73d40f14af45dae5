"""Training text: one clean form, however the file was saved."""

from __future__ import annotations

import codecs
import re
import unicodedata
from pathlib import Path

from recomp_plugin.errors import ConfigError

# UTF-32 first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# Control characters, less those that text and logs do hold: backspace, whitespace and escape.
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
# Random bytes are 10% such characters, and UTF-16 read byte by byte is 5% (Chinese) to 50%.
_MOST_CONTROL = 0.01
_SAMPLE = 1 << 16


def load_text(path: str | None, encoding: str | None = None, least_bytes: int = 1) -> bytes:
    """Return the file at ``path``, or Python's language reference, as clean UTF-8.

    Byte-order marks are dropped, line ends become ``\\n``, accents are composed and the text ends
    in one newline. Text that is unreadable or under ``least_bytes`` raises ``ConfigError``.
    """
    if path is None:
        source, text = "Python's language reference", pydoc_text()
    else:
        source = f"data.path={path!r}"
        text = _decode(_read(path, source), encoding, source)
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", ""))
    # DOS tools end a file with Ctrl-Z, and a cut-off write pads it with zeros.
    text = unicodedata.normalize("NFC", text).rstrip("\x00\x1a\n\t ")
    if not text.strip():
        raise ConfigError(f"{source} is empty. Give a file with text in it.")
    if not _is_text(text[:_SAMPLE]):
        raise _binary(source)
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


def _read(path: str, source: str) -> bytes:
    file = Path(path).expanduser()
    try:
        return file.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            why = "does not exist"
        else:
            why = "is a folder" if file.is_dir() else f"cannot be read ({error.strerror})"
        raise ConfigError(f"{source} {why}. Give the path of a text file.") from error


def _decode(raw: bytes, encoding: str | None, source: str) -> str:
    # A mark is the file's own word, so it outranks the option.
    marked = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    encoding = marked or encoding or _detect(raw[:_SAMPLE], source)
    try:
        return raw.decode(encoding)
    except LookupError as error:
        raise ConfigError(
            f"data.encoding={encoding!r} is unknown. Name one of Python's text encodings, such as "
            "utf-8, cp1252 or shift_jis."
        ) from error
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, errors="replace").count("\n") + 1
        remedy = (
            "The file is damaged or cut short; save it again as UTF-8."
            if marked
            else "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252."
        )
        raise ConfigError(
            f"{source} is not {encoding} text: line {line} has the byte "
            f"0x{raw[error.start]:02x}. {remedy}"
        ) from error


def _detect(sample: bytes, source: str) -> str:
    """Tell the Unicode encodings apart. Code pages look alike, so none is ever guessed."""
    if _is_text(sample.decode("latin-1").rstrip("\x00\x1a")):
        return "utf-8"
    scores = {}
    for encoding in _WIDE:
        try:
            # Incremental, because the sample may end in the middle of a character.
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
        except UnicodeDecodeError:
            continue
        # Every script has spaces or line ends, and the wrong byte order turns them into
        # characters that no text uses.
        breaks = sum(text.count(character) for character in " \n\r")
        if (breaks or text.isascii()) and _is_text(text):
            scores[encoding] = breaks
    if not scores:
        raise _binary(source)
    return max(scores, key=scores.__getitem__)


def _is_text(text: str) -> bool:
    return len(_CONTROL.findall(text)) <= _MOST_CONTROL * len(text)


def _binary(source: str) -> ConfigError:
    return ConfigError(
        f"{source} is binary, not text. Give a plain text file (unpack an archive, export a "
        "document), or set data.encoding if it is text after all."
    )
