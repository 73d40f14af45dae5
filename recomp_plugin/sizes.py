"""Memory sizes as people type and read them."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass

from recomp_plugin.errors import ConfigError

MIB = 2**20

_FORMS = (
    "Give a size with a unit ('20GiB', '20 gb', '1.5G', '512MiB'), a share of the device "
    "('80%'), or a number of bytes from 1024 up (2e10)."
)
_AUTO = " memory_budget='auto' takes what the device has free."
_SIZE = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(%|bytes?|b|[kmgt]i?b?)?")
# Nobody means so few bytes: a bare 20 or 0.8 is a forgotten unit.
_LEAST_BARE_NUMBER = 1024


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of the device's memory."""

    amount: float
    is_share: bool = False

    def resolve(self, capacity: int) -> int:
        """Return the bytes that this size means on a device of ``capacity`` bytes."""
        return round(self.amount * capacity if self.is_share else self.amount)


def parse_size(value: object, option: str) -> Size:
    """Read ``value``; ``GiB`` is a power of 1024, while ``GB`` and ``G`` are powers of 1000."""

    def refuse(why: str) -> ConfigError:
        is_apt = option == "memory_budget" or value == "auto"
        return ConfigError(f"{option}={value!r} {why}. {_FORMS}{_AUTO * is_apt}")

    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise refuse("is not a size")
    match = _SIZE.fullmatch(re.sub(r"(?<=\d)_(?=\d)", "", str(value)).strip().lower())
    if match is None or not math.isfinite(float(match[1])):
        raise refuse("is not a size")
    number, unit = float(match[1]), match[2]
    if number <= 0:
        raise refuse("is not above zero")
    if unit == "%":
        if number > 100:
            raise refuse("is more than the whole device")
        return Size(number / 100, is_share=True)
    if unit is None and number < _LEAST_BARE_NUMBER:
        raise refuse("is ambiguous without a unit")
    if unit and unit[0] != "b":
        number *= (1024 if "i" in unit else 1000) ** ("kmgt".index(unit[0]) + 1)
    if number < 1:
        raise refuse("is less than one byte")
    return Size(number)


def format_bytes(count: float) -> str:
    """Write ``count`` in the largest binary unit that it fills, as ``parse_size`` reads it."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(count) >= 1024**power:
            return f"{count / 1024**power:.{2 if power > 2 else 1}f} {unit}"
    return f"{round(count)} B"
