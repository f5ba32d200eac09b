"""Numbers of bytes, as people write and read them."""

from __future__ import annotations

import numbers
import re

from tensorgen.errors import ConfigError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(name: str, value: object) -> int:
    """Bytes from an int, or from text: "512MiB" counts in 1,024s and "512MB" in 1,000s."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(float(number) * (1024 if binary else 1000) ** power)
    raise ConfigError(f'{name} must be a whole number of bytes, or text such as "512MiB", not {value!r}.')


def format_size(size: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB", "TiB":
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:,.0f} {unit}" if size >= 100 else f"{size:.3g} {unit}"
