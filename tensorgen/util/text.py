"""Text from files, made safe to show."""

from __future__ import annotations

import re
from collections.abc import Sequence


def printable(text: str, keep: str = "") -> str:
    """The text with control characters, and marks that turn the direction of text, spelt out."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


def counted(count: int, thing: str) -> str:
    """A number with its noun, as in "1 file" and "2,000 files"."""
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def listed(items: Sequence[str], most: int | None) -> str:
    """The first `most` items with commas between, and how many more there are."""
    shown = items[:most]
    text = ", ".join(shown)
    return text if len(shown) == len(items) else f"{text} and {len(items) - len(shown):,} more"


def quoted_list(values: Sequence[object], most: int = 6) -> str:
    """The first `most` values as Python writes them, with dots for any others."""
    return ", ".join(map(repr, values[:most])) + (", ..." if len(values) > most else "")


def natural_key(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2` before `10`."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], text
