"""Text from files, made safe to show, and code to paste."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_LINE = 79


def printable(text: str, keep: str = "") -> str:
    """With control characters, and marks that turn the direction of text, spelt out."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def listed(items: Sequence[str], most: int | None) -> str:
    shown = items[:most]
    return ", ".join(shown) + f" and {len(items) - len(shown):,} more" * (len(items) > len(shown))


def generator_to_paste(imports: Iterable[str], arguments: Sequence[str]) -> str:
    """The call is on one line if that fits, or else has a line for each argument."""
    call = f"train = TensorGenerator({', '.join(arguments)})"
    if len(call) > _LINE:
        call = "\n".join(["train = TensorGenerator(", *(f"    {each}," for each in arguments), ")"])
    return f"from tensorgen import {', '.join(sorted({*imports, 'TensorGenerator'}))}\n\n{call}"


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Sorts `2` before `10`."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], text
