"""Paragraphs and tables for a terminal."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Sequence

from tabulate import tabulate

WIDTH = 80


def paragraph(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_on_hyphens=False)


def table(rows: Sequence[Sequence[str]], headers: Sequence[str], alignment: str) -> str:
    """``alignment`` has an ``l`` or an ``r`` for each column. Columns beyond it go right."""
    align = ["left" if side == "l" else "right" for side in alignment.ljust(len(headers), "r")]
    return str(
        tabulate(rows, headers, "simple", colalign=align if rows else None, disable_numparse=True)
    )


def printable(text: str) -> str:
    """``text`` as standard output can take it, even if that cannot encode Greek."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("  ρ", "rho").replace("²", "^2").replace(" → ", " > ")
    return text.encode(encoding, "replace").decode(encoding)
