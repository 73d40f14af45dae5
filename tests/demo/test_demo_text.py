"""Text files as people save them."""

import codecs
import gzip
import random
import struct
import unicodedata

import pytest

from recomp_plugin import ConfigError
from recomp_plugin.demo.text import load_text

TEXTS = {
    "english": "The café is open.\nIt closes at nine.\n\n\tCome early! 🙂\n" * 20,
    "russian": "Кафе открыто.\nЗакрывается в девять.\n" * 20,  # noqa: RUF001
    "chinese": "上海的天气一直很好。我们一起去公园散步。\n" * 20,
}


@pytest.fixture
def saved(tmp_path):
    def save(raw):
        (tmp_path / "text.txt").write_bytes(raw)
        return str(tmp_path / "text.txt")

    return save


def forms(text, encoding):
    for mark in ("", "\ufeff"):
        for line_end in ("\n", "\r\n", "\r"):
            yield (mark + text.replace("\n", line_end)).encode(encoding)


@pytest.mark.parametrize("language", TEXTS)
def test_utf8_reads_as_the_clean_text(saved, language):
    for raw in forms(TEXTS[language], "utf-8"):
        assert load_text(saved(raw)) == load_text(saved(raw), "utf-8") == TEXTS[language].encode()


@pytest.mark.parametrize("language", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wider_unicode_is_refused_until_it_is_named(saved, language, encoding):
    for raw in forms(TEXTS[language], encoding):
        with pytest.raises(ConfigError, match=r"^data\.path=.*UTF-8.*data\.encoding=utf-16"):
            load_text(saved(raw))
        assert load_text(saved(raw), encoding) == TEXTS[language].encode()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_the_name_utf16_reads_either_byte_order_from_its_mark(saved, encoding):
    text = TEXTS["english"]
    assert load_text(saved(f"\ufeff{text}".encode(encoding)), "utf-16") == text.encode()


def test_invisible_differences_vanish(saved):
    text = TEXTS["english"]
    half = text[: len(text) // 2]
    for variant in (
        text.rstrip(),
        text + "\n\n\x1a",
        text + "\x00" * 512,
        unicodedata.normalize("NFD", text),
        f"\ufeff{half}\ufeff{half}",
    ):
        assert load_text(saved(variant.encode())) == text.encode()


def test_utf16_that_decodes_as_something_else_is_refused(saved):
    for written, named in (("utf-16-le", None), ("utf-16-be", None), ("utf-16", "cp1252")):
        with pytest.raises(ConfigError, match=r"NUL characters.*UTF-16.*data\.encoding=utf-16-le"):
            load_text(saved("Plain ASCII.\n".encode(written)), named)


def test_a_file_that_is_cut_short_says_so(saved):
    with pytest.raises(ConfigError, match=r"not utf-16 text: line 80 .*truncated"):
        load_text(saved(TEXTS["english"].encode("utf-16")[:-1]), "utf-16")


def test_a_code_page_is_never_guessed(saved):
    path = saved("First line.\nThe café is open.\n".encode("cp1252"))
    with pytest.raises(ConfigError, match=r"line 2 has the byte 0xe9.*data\.encoding=cp1252"):
        load_text(path)
    assert load_text(path, "cp1252") == "First line.\nThe café is open.\n".encode()
    for name in ("klingon", "base64"):
        with pytest.raises(ConfigError, match=rf"data\.encoding='{name}' is unknown"):
            load_text(path, name)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "is empty"),
        (b" \r\n\t\n", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (codecs.BOM_UTF16_LE, "is not utf-8 text"),
        (b"hello", r"too short: it holds 6 bytes .* needs 65.*model\.seq_len"),
        (random.Random(0).randbytes(4096), "is not utf-8 text"),
        (gzip.compress(random.Random(0).randbytes(500).hex().encode()), "is not utf-8 text"),
        (struct.pack("<100h", *range(100)), "is binary"),
    ],
    ids=["nothing", "blank", "mark", "wide-mark", "short", "random", "gzip", "numbers"],
)
def test_unusable_files_are_refused_by_name(saved, raw, cause):
    with pytest.raises(ConfigError, match=rf"^data\.path=.*{cause}"):
        load_text(saved(raw), least_bytes=65)


def test_missing_files_and_folders_are_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match=r"data\.path=.*nowhere\.txt' does not exist"):
        load_text(str(tmp_path / "nowhere.txt"))
    with pytest.raises(ConfigError, match=r"data\.path=.* is a folder"):
        load_text(str(tmp_path))


def test_the_default_text_is_pythons_reference():
    text = load_text(None)
    assert len(text) > 100_000
    assert b"Assignment statements" in text
